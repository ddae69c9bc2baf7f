"""Rescues arrays that an object's own pickling puts in one buffer, each over the one before.

Plain pickle copies an array as it meets it. shmd copies them all afterwards, and would take those
for aliases of the last. Only their contents tell the two cases apart, so an object in which that
may have happened is walked again, and each array that is about to be overwritten is copied.
"""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from shmd_client import native
from shmd_client.adapters import tensors
from shmd_client.pickling import spans
from shmd_client.pickling.spans import Span

# By device and addresses, the checksum of what a walk leaves there in the end.
Checksums = dict[tuple[str, int, int], int]


def any_moved(found: Sequence[Span]) -> bool:
    """Whether a storage has been resized since its span was taken, which frees the old bytes."""
    return any(
        not 0 <= span.start - span.owner.data_ptr() <= span.owner.nbytes() - len(span)
        for span in found
        if len(span) and not isinstance(span.owner, np.ndarray)
    )


def contested(found: Sequence[Span], hooks: Sequence[int]) -> Checksums:
    """For spans that overlap, and between which an object's own pickling has run.

    `hooks` has the policy's `hooks_met` at the time of each span.
    """
    when = {span: count for span, count in zip(found, hooks, strict=True) if count}
    if len(set(when.values())) < 2:
        return {}
    regions = spans.regions_of(list(when))
    doubtful = (r.spans for r in regions if len({when[span] for span in r.spans}) > 1)
    distinct = {_key(span): span for group in doubtful for span in group}
    return {key: zlib.crc32(_bytes_of(span).data) for key, span in distinct.items()}


def will_change(span: Span, final: Checksums) -> bool:
    """Whether its bytes are to be overwritten before the walk is over."""
    return _key(span) in final and zlib.crc32(_bytes_of(span).data) != final[_key(span)]


def copy_of(span: Span) -> Span:
    if span.device == "cpu":
        copy = spans.of_array(_bytes_of(span).copy())
    else:
        original = tensors.bytes_of(span.owner, span.start - span.owner.data_ptr(), len(span))
        copy = spans.of_tensor(original.clone())
    return dataclasses.replace(copy, itemsize=span.itemsize)


def _key(span: Span) -> tuple[str, int, int]:
    return span.device, span.start, span.stop


def _bytes_of(span: Span) -> npt.NDArray[np.uint8]:
    if span.device == "cpu":
        return np.frombuffer(native.core.view_bytes(span.start, len(span)), np.uint8)
    tensors.finish_gpu_work([span])
    return tensors.host_bytes(span.owner, span.start - span.owner.data_ptr(), len(span))
