"""Every private name of torch that shmd relies on."""

import torch

neg_view = torch._neg_view
