"""Processes that get the weights of one file, and keep replacing that file."""

import contextlib
import os

import torch
from safetensors.torch import load, save

import shmd
import shmd_client.objects.weights.copies  # noqa: F401

_SIZES = (1, 1000, 70_000, 300_000)


def weights(client, chooser, folder):
    path, held = f"{folder}/model.safetensors", []

    def stored():
        with open(path, "rb") as file:
            return int(load(file.read())["1"])

    while True:
        if chooser.random() < 0.1 or not os.path.exists(path):
            value = float(chooser.randrange(1 << 24))
            # With no name until it is whole, so that a kill leaves at most one file.
            with open(os.open(folder, os.O_TMPFILE | os.O_WRONLY), "wb") as file:
                file.write(save({str(size): torch.full((size,), value) for size in _SIZES}))
                file.flush()
                # Only with a folder's descriptor does Python follow the link. It goes unused.
                with contextlib.suppress(FileExistsError):
                    os.link(f"/proc/self/fd/{file.fileno()}", f"{path}.new", src_dir_fd=0)
            with contextlib.suppress(FileNotFoundError):
                os.replace(f"{path}.new", path)
        before, dtype = stored(), chooser.choice([None, torch.float64])
        try:
            got = client.weights(path, dtype=dtype, keep=chooser.choice([None, 0.2]))
        except shmd.OutOfMemory:
            pass
        except shmd.InvalidRequest as error:
            assert "changed while it was being read" in str(error), error
        else:
            held = [*held[-2:], (value := int(got["1"]), got)]
            assert value == before or stored() != before, "the weights are stale"
        for value, tensors in held:
            assert len(tensors) == len(_SIZES)
            assert all(tensor.eq(value).all() for tensor in tensors.values()), "they are damaged"
        yield
