"""Send and receive in a group that spans nodes, over gloo.

gloo aborts a process whose receive is too small, and fills half of one that is too large. So only a
header of fixed size goes under the caller's tag. It describes the tensor and names two spare tags:
one for the bytes, and one for an answer that describes the receiver's tensor.
"""

import contextlib
import dataclasses
import datetime
import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shmd_client.distributed import calls
from shmd_client.distributed.internode.leaders import INSTANT, NO_TIMEOUT
from shmd_client.distributed.peers import Member
from shmd_client.distributed.views import blank, numbers
from shmd_client.distributed.work import PendingWork
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest, PeerDied, Timeout

# Callers' tags are below this, and those for bytes and answers above.
_UNUSED_TAG = 1 << 30
_serials = itertools.count()


@dataclasses.dataclass
class GlooMessage:
    gloo: Any
    members: Sequence[Member]
    tensor: Tensor
    # None in a receive from any rank.
    peer: int | None
    tag: int
    timeout: float

    def __post_init__(self) -> None:
        tensor, tag = self.tensor, self.tag
        if not 0 <= tag < _UNUSED_TAG:
            raise InvalidRequest(f"in a group that spans nodes a tag is 0 to 2**30 - 1, not {tag}")
        if self.peer == self.gloo.rank():
            raise InvalidRequest("in a group that spans nodes a rank cannot be its own peer")
        self.dense = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
        self.description = (tensor.nbytes, calls.signature("send", tensor.dtype))
        self.me = self.members[self.gloo.rank()]
        self.whom = "a rank" if self.peer is None else self.members[self.peer]

    def timed_out(self, operation: str) -> Timeout:
        return Timeout(f"{operation} reached its timeout waiting for {self.whom}")

    def lost(self, operation: str, error: RuntimeError) -> PeerDied:
        return PeerDied(f"{operation} cannot finish: {self.whom} has gone ({error})")


class GlooSend(PendingWork):
    def __init__(self, message: GlooMessage, peer: int) -> None:
        super().__init__("send", [message.tensor], message.timeout)
        self._message, self._receiver = message, message.members[peer]
        spare = _UNUSED_TAG + 2 + 2 * (next(_serials) % (_UNUSED_TAG // 2 - 1))
        self._answer = numbers([0, 0])
        try:
            self._steps = [
                message.gloo.recv([self._answer], peer, spare + 1),
                message.gloo.send([message.dense], peer, spare),
                message.gloo.send([numbers([*message.description, spare])], peer, message.tag),
            ]
        except RuntimeError as error:
            raise message.lost("send", error) from error

    def get_future(self) -> "torch.futures.Future[Any]":
        raise InvalidRequest("a send in a group that spans nodes has no future: call wait()")

    def _advance(self, timeout: float) -> None:
        self.finish(self._outcome(timeout))

    def _outcome(self, timeout: float) -> Exception | None:
        message, limit = self._message, min(timeout, NO_TIMEOUT.total_seconds())
        # gloo lets each be waited for only once.
        while self._steps:
            deadline = time.monotonic() + limit
            try:
                # One more millisecond, as gloo rounds down to whole ones.
                self._steps.pop().wait(datetime.timedelta(seconds=limit) + INSTANT)
            except RuntimeError as error:
                # gloo raises one type for a timeout and for a lost peer, so the clock decides.
                late = time.monotonic() >= deadline
                return message.timed_out("send") if late else message.lost("send", error)
        expected = self._answer.tolist()
        return calls.compare_message(message.me, message.description, self._receiver, expected)


class GlooReceive(PendingWork):
    def __init__(self, message: GlooMessage) -> None:
        super().__init__("recv", [message.tensor], message.timeout)
        self._message, header = message, numbers([0, 0, 0])
        try:
            arrival = self._listen(header, message.tag)
        except RuntimeError as error:
            raise message.lost("recv", error) from error
        # Not in wait(): the sender may be blocked on us while our caller is blocked on it.
        self._thread = threading.Thread(
            target=self._receive, args=(arrival, header), name="shmd-recv", daemon=True
        )
        self._thread.start()

    def _listen(self, buffer: Tensor, tag: int) -> Any:
        gloo, peer = self._message.gloo, self._message.peer
        return (
            gloo.recv_anysource([buffer], tag) if peer is None else gloo.recv([buffer], peer, tag)
        )

    def _receive(self, arrival: Any, header: Tensor) -> None:
        dense, tensor = self._message.dense, self._message.tensor
        try:
            failure = self._outcome(arrival, header)
            if not failure and dense is not tensor:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(dense)
            self.finish(failure)
        except BaseException as error:
            self.finish(error)

    def _outcome(self, arrival: Any, header: Tensor) -> Exception | None:
        message = self._message
        try:
            arrival.wait(NO_TIMEOUT)
            self.source = source = torch_private.source_rank(arrival)
            *given, spare = header.tolist()
            sender = message.members[source]
            mismatch = calls.compare_message(sender, given, message.me, message.description)
            # Unwanted bytes are taken too, so that the send ends and the group stays usable.
            for step in (
                message.gloo.recv([blank(given[0]) if mismatch else message.dense], source, spare),
                message.gloo.send([numbers(message.description)], source, spare + 1),
            ):
                step.wait(NO_TIMEOUT)
            return mismatch
        except RuntimeError as error:
            return message.lost("recv", error)

    def _advance(self, timeout: float) -> None:
        if not self.sleep(timeout):
            self.finish(self._message.timed_out("recv"))
            # gloo cannot withdraw a receive, but it closes every connection when one times out.
            with contextlib.suppress(RuntimeError):
                self._listen(blank(1), _UNUSED_TAG).wait(INSTANT)
        # So that the thread is not still inside torch when the interpreter exits.
        self._thread.join(1)
