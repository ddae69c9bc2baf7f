"""GPU memory, and host memory that is page-locked for a GPU."""

from shmd_client import torch_glue

torch_glue.require()
