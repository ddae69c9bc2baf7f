"""Every kernel of every instruction set that can run here, against NumPy and torch."""

import functools
import io
import os
import platform
import shlex
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from shmd_client.distributed import calls
from shmd_client.native import sources
from tests.harness.needs import need_program

FACTORS = [0.5, -3, 2]
FUNCTIONS = {
    calls.PRODUCT: np.multiply,
    calls.MIN: np.minimum,
    calls.MAX: np.maximum,
    calls.BAND: np.bitwise_and,
    calls.BOR: np.bitwise_or,
    calls.BXOR: np.bitwise_xor,
}


def cases():
    """Random bits, so that NaNs, subnormals and overflows are all there."""
    random = np.random.default_rng(0)
    for element, dtype in enumerate(calls.ELEMENTS):
        extra = [calls.PREMUL_SUM] if dtype.is_floating_point else [*FUNCTIONS][3:]
        for op in (calls.SUM, calls.AVG, calls.PRODUCT, calls.MIN, calls.MAX, *extra):
            for count, length in ((1, 3), (2, 128), (3, 1001)):
                raw = random.integers(0, 256, (count, length * dtype.itemsize), np.uint8)
                yield element, op, torch.from_numpy(raw).view(dtype)
        if dtype in (torch.float16, torch.bfloat16):
            every = torch.arange(1 << 16).to(torch.int16)
            for op in (calls.SUM, calls.PRODUCT):
                others = every[torch.from_numpy(random.permutation(1 << 16))]
                yield element, op, torch.stack([every, others]).view(dtype)


def expected(op, rows):
    floating = rows.dtype.is_floating_point
    terms = list((rows.float() if floating and rows.itemsize == 2 else rows).numpy())
    with np.errstate(all="ignore"):
        if op == calls.PREMUL_SUM:
            terms = [term * factor for term, factor in zip(terms, FACTORS, strict=False)]
        total = functools.reduce(FUNCTIONS.get(op, np.add), terms)
        if op == calls.AVG:
            count = len(terms)
            total = total / count if floating else (total - np.fmod(total, count)) // count
    return torch.from_numpy(total).to(rows.dtype)


def check(compiler, runner, folder):
    """Returns the names of the instruction sets."""
    files = [Path(__file__).with_name("combine_driver.c"), sources.FOLDER / "combine.c"]
    flags = ["-std=c11", "-O3", "-Wall", "-Wextra", "-Werror", "-I", sources.FOLDER]
    subprocess.run([*compiler, *flags, *files, "-o", folder / "driver"], check=True, timeout=100)
    given = b"".join(
        struct.pack("4i", element, op, len(rows), rows[0].nbytes)
        + rows.view(torch.uint8).numpy().tobytes()
        for element, op, rows in cases()
    )
    command = [*runner, folder / "driver"]
    output = io.BytesIO(subprocess.check_output(command, input=given, timeout=60))
    names = output.readline().decode().split()
    for _, op, rows in cases():
        right = expected(op, rows)
        for name in names:
            got = torch.frombuffer(bytearray(output.read(right.nbytes)), dtype=rows.dtype)
            same = (got == right) | ((got != got) & (right != right))
            assert same.all(), f"{name}: operation {op} on {len(rows)} of {rows.dtype}"
    return names


def test_the_kernels_for_this_processor(tmp_path):
    flags = shlex.split(f"{os.environ.get('CFLAGS', '')} {os.environ.get('LDFLAGS', '')}")
    names = check([need_program("cc"), *flags], [], tmp_path)
    features = Path("/proc/cpuinfo").read_text().split()
    assert ("avx2" in names) == ("avx2" in features)
    assert ("avx512" in names) == ("avx512vl" in features)


@pytest.mark.skipif(platform.machine() == "aarch64", reason="they have just run natively")
def test_the_neon_kernels_under_emulation(tmp_path):
    compiler = [need_program("aarch64-linux-gnu-gcc"), "-static"]
    assert check(compiler, [need_program("qemu-aarch64")], tmp_path) == ["neon"]
