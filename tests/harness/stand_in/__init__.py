"""Stand-ins for NVIDIA's libraries, on which a CUDA build of torch runs with no GPU.

The settings, such as STAND_IN_GPUS and STAND_IN_MIB, are environment variables.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
LIBRARIES = {
    "libcuda.so.1": ["cuda.c", "memory.c", "streams.c", "runtime.c", "nccl.c"],
    "libnvidia-ml.so.1": ["nvml.c"],
}


def build(folder):
    packages = Path(sysconfig.get_path("purelib"))
    # NVIDIA's wheel leaves out one header that its others include, and Triton's has it.
    headers = [packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"]
    for name, sources in LIBRARIES.items():
        command = ["cc", "-std=gnu17", "-O1", "-g", "-Wall", "-Werror", "-Wno-unused-function"]
        command += [f"-isystem{path}" for path in headers]
        command += ["-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,-soname,{name}"]
        command += [*sources, "-o", Path(folder, name), "-ldl", "-lpthread"]
        subprocess.run(command, cwd=SOURCES, check=True, timeout=60)


@contextlib.contextmanager
def folder_for_all(purpose):
    folder = tempfile.mkdtemp(prefix=f"shmd-{purpose}-")
    try:
        os.chmod(folder, 0o777)
        yield folder
    finally:
        shutil.rmtree(folder)


def is_in_use():
    """Whether this process's torch runs on the stand-in."""
    return "STAND_IN_FOLDER" in os.environ


def library():
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.stand_in_pageable_bytes.restype = ctypes.c_size_t
    return cuda
