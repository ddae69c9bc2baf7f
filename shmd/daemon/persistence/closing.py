"""Closes a segment's descriptors without holding up the caller."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from shmd_protos.framing import close_all

# Freeing small pages takes about 0.1 ms a MiB, in whichever thread closes the last descriptor. That
# may be the server's or the keeper's, and the server waits for a keeper that falls behind.
_SLOW_TO_FREE = 8 << 20

_closer = ThreadPoolExecutor(1, "closer")


def close_soon(descriptors: Sequence[int]) -> None:
    _closer.submit(close_all, descriptors)


def close_segment(descriptors: Sequence[int]) -> None:
    """A second descriptor is a GPU's, which the driver may take any time to close."""
    if len(descriptors) > 1 or any(os.fstat(d).st_size >= _SLOW_TO_FREE for d in descriptors):
        close_soon(descriptors)
    else:
        close_all(descriptors)
