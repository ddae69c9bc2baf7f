"""Overlaps the windows of a call, so that a node works on one while the network carries others."""

import itertools
from collections.abc import Iterable, Iterator

import torch

from shmd_client.distributed.views import View, blank, view_of

# A generator that moves one window. It pauses equally often in every rank.
Window = Iterator[None]

# malloc reuses smaller buffers well enough.
_WORTH_KEEPING = 64 << 10


class Staging:
    """Its buffers last as long as the group: page faults on fresh ones cost more than the sums."""

    def __init__(self) -> None:
        self._free: list[View] = []
        # What the window that is running has taken.
        self._taken: list[View] = []

    def overlap(self, windows: Iterable[Window]) -> None:
        """Each turn starts a window, and takes each earlier one a stage further.

        The newest goes first, so that the network has its next bytes before anything waits for it.
        The order depends only on the number of windows, so it is the same in every rank.
        """
        waiting = ((window, list[View]()) for window in windows)
        active: list[tuple[Window, list[View]]] = []
        while active := [*itertools.islice(waiting, 1), *active]:
            active = [each for each in active if self._advance(*each)]

    def take(self, nbytes: int) -> View:
        """A buffer for the window that is running, until that ends."""
        if nbytes < _WORTH_KEEPING:
            return view_of(blank(nbytes))
        self._free.sort(key=lambda buffer: buffer.nbytes)
        if fitting := [i for i, buffer in enumerate(self._free) if buffer.nbytes >= nbytes]:
            self._taken.append(self._free.pop(fitting[0]))
        else:
            # In place of one that is too small, so that many sizes do not add up.
            del self._free[:1]
            with torch.inference_mode(False):  # or no later call outside that mode could write it
                self._taken.append(view_of(blank(nbytes)))
        return self._taken[-1].part(0, nbytes)

    def _advance(self, window: Window, taken: list[View]) -> bool:
        """A window that raises gives nothing back, since gloo may still be using its buffers."""
        self._taken = taken
        if finished := next(window, True):
            self._free += taken
        return not finished


def tensor_of(staged: View) -> torch.Tensor:
    """The bytes of a view that came from `Staging.take`."""
    assert isinstance(staged.owner, torch.Tensor)
    return staged.owner[staged.start : staged.start + staged.nbytes]
