"""Stand-ins for NVIDIA's libraries, and for the few lines of the client that need CUDA torch.

Under them a GPU tensor is a CPU tensor over the stand-in's memory, so every operation works.
"""

import ctypes
import os
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent


def build(folder):
    for source, library in (("cuda.c", "libcuda.so.1"), ("nvml.c", "libnvidia-ml.so.1")):
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{library}", "-Wl,-Bsymbolic"]
        command = ["cc", *flags, SOURCES / source, "-o", folder / library, "-ldl", "-lpthread"]
        subprocess.run(command, check=True, timeout=60)


def is_in_use():
    return "STAND_IN_FOLDER" in os.environ


def library():
    """By its path, since a process that was forked has not read LD_LIBRARY_PATH."""
    return ctypes.CDLL(os.path.join(os.environ["STAND_IN_LIBRARIES"], "libcuda.so.1"))


class Graph:
    """Subclasses take the place of torch's two kinds of graph."""

    def capture_begin(self):
        library().stand_in_capture(1)

    def capture_end(self):
        if library().stand_in_capture(0):
            raise RuntimeError("operation failed due to a previous error during capture")


def install(torch_side):
    torch = torch_side.torch

    def storage_at(address, nbytes, ordinal, owner):
        storage = torch_side.owned_storage(address, nbytes, torch.device("cpu"), owner)
        storage.stand_in_ordinal = ordinal
        return storage

    library()
    torch_side.has_cuda = lambda: True
    torch_side.start = lambda: None
    torch_side.current_ordinal = lambda: int(os.environ.get("STAND_IN_CURRENT_DEVICE", 0))
    torch_side.storage_at = storage_at
    torch_side.ordinal_of = lambda storage: getattr(storage, "stand_in_ordinal", None)
    torch.cuda.CUDAGraph = type("CUDAGraph", (Graph,), {})
    if hasattr(torch.accelerator, "Graph"):
        torch.accelerator.Graph = type("Graph", (Graph,), {})
