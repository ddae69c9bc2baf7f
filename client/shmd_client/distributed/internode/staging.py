"""Overlaps the windows of a call, so that a node works on one while the network carries others."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from shmd_client.distributed.views import blank

# A generator that moves one window. In every rank it pauses twice, by yielding True.
Stages = Iterator[bool]

# malloc reuses smaller buffers well enough.
_WORTH_KEEPING = 64 << 10


class Staging:
    """Its buffers last as long as the group: page faults on fresh ones cost more than the sums."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []
        # What the window that is running has taken.
        self._taken: list[Tensor] = []

    def overlap(self, windows: Iterable[Stages]) -> None:
        """Each turn starts a window, and takes each earlier one a stage further.

        The newest goes first, so that the network has its next bytes before anything waits for it.
        The order depends only on the number of windows, so it is the same in every rank.
        """
        waiting = ((window, list[Tensor]()) for window in windows)
        active: list[tuple[Stages, list[Tensor]]] = []
        while active := [*itertools.islice(waiting, 1), *active]:
            active = [each for each in active if self._advance(*each)]

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """A window that overlaps no other."""
        self._taken = []
        yield
        self._free += self._taken

    def take(self, nbytes: int) -> Tensor:
        """A buffer for the window that is running, until that ends."""
        if nbytes < _WORTH_KEEPING:
            return blank(nbytes)
        self._free.sort(key=len)
        fitting = [index for index, buffer in enumerate(self._free) if len(buffer) >= nbytes]
        if fitting:
            buffer = self._free.pop(fitting[0])
        else:
            # In place of one that is too small, so that many sizes do not add up.
            del self._free[:1]
            with torch.inference_mode(False):  # or no later call outside that mode could write it
                buffer = blank(nbytes)
        self._taken.append(buffer)
        return buffer[:nbytes]

    def _advance(self, window: Stages, taken: list[Tensor]) -> bool:
        """A window that raises gives nothing back, since gloo may still be using its buffers."""
        self._taken = taken
        unfinished = next(window, False)
        if not unfinished:
            self._free += taken
        return unfinished
