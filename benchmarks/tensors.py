"""What the suites do with the tensors that a contender hands back."""

import mmap
from collections.abc import Iterable, Mapping

import torch


def read_each_page(tensors: Iterable[torch.Tensor]) -> int:
    """The sum of one word of each page. A mapping costs little until it has been read."""
    words = (tensor.detach().reshape(-1).view(torch.int32).numpy() for tensor in tensors)
    return sum(int(array[:: mmap.PAGESIZE // 4].sum()) for array in words)


def check_equal(got: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor]) -> None:
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert got[name].dtype == tensor.dtype and torch.equal(got[name], tensor), name
