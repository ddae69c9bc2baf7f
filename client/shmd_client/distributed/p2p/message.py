"""A send or a receive, whichever way it travels."""

from collections.abc import Callable, Sequence

import torch

from shmd_client.distributed import calls
from shmd_client.distributed.peers import Member
from shmd_client.distributed.views import view_of
from shmd_client.distributed.work import Work
from shmd_protos.errors import Mismatch, Timeout
from shmd_protos.units import format_duration


class Message(Work):
    """`index` is this rank's place among `members`. `peer` is None in a receive from any rank."""

    # Whatever carries the message sets this. It returns when the message has finished, or raises.
    deliver: Callable[["Message", float], None]
    # In shared memory: the bytes so far, and the number with which the receiver grants a send.
    moved = grant = 0

    def __init__(
        self,
        operation: str,
        tensor: torch.Tensor,
        peer: int | None,
        tag: int,
        members: Sequence[Member],
        index: int,
        timeout: float,
    ) -> None:
        super().__init__(operation, [tensor], timeout)
        self.view = view_of(tensor, operation == "recv")
        # What the two sides must agree on.
        self.description = (self.view.nbytes, calls.DTYPE_CODES[tensor.dtype])
        self.peer, self.tag, self._members, self._me = peer, tag, members, members[index]

    @property
    def whom(self) -> str:
        return "any rank" if self.peer is None else str(self._members[self.peer])

    def compare(self, peer: int, theirs: Sequence[int]) -> Mismatch | None:
        """`theirs` is that peer's description."""
        if tuple(theirs) == self.description:
            return None
        sides = [(self._me, self.description), (self._members[peer], theirs)]
        (sender, given), (receiver, expected) = sides if self.operation == "send" else sides[::-1]
        return Mismatch(
            f"rank {sender.rank} sends {given[0]:,} bytes of {calls.dtype_of(given[1])}, "
            f"and rank {receiver.rank} expects {expected[0]:,} of {calls.dtype_of(expected[1])}"
        )

    def timed_out(self, timeout: float) -> Timeout:
        limit = format_duration(timeout)
        return Timeout(f"{self.operation} reached its timeout of {limit} waiting for {self.whom}")

    def _advance(self, timeout: float) -> None:
        self.deliver(self, timeout)
