"""Send and receive in a group that spans nodes, over gloo.

gloo aborts a process whose receive is too small, and fills half of one that is too large. So only a
header of fixed size goes under the caller's tag. It describes the tensor and names two spare tags:
one for the bytes, and one for an answer that describes the receiver's tensor.
"""

import contextlib
import datetime
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmd_client import torch_private
from shmd_client.distributed import calls
from shmd_client.distributed.internode.leaders import INSTANT, NO_TIMEOUT, blank
from shmd_client.distributed.rendezvous import Member
from shmd_client.distributed.work import PendingWork, Work
from shmd_protos.errors import InvalidRequest, Mismatch, PeerDied, Timeout

# Callers' tags are below this, and those for bytes and answers above.
_UNUSED_TAG = 1 << 30
_serials = itertools.count()


class _Message:
    def __init__(
        self,
        group: dist.ProcessGroup,
        members: Sequence[Member],
        tensor: Tensor,
        peer: int | None,
        tag: int,
    ) -> None:
        if not 0 <= tag < _UNUSED_TAG:
            raise InvalidRequest(f"in a group that spans nodes a tag is 0 to 2**30 - 1, not {tag}")
        self.gloo: Any = group
        self.members, self.peer = members, peer
        self.dense = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
        self.description = (tensor.nbytes, calls.signature("send", tensor.dtype))

    def compare(
        self, sender: int, given: Sequence[int], receiver: int, expected: Sequence[int]
    ) -> Mismatch | None:
        ranks = self.members[sender].rank, self.members[receiver].rank
        return calls.compare_message(ranks[0], given, ranks[1], expected)

    def translate(self, operation: str, error: RuntimeError) -> Exception:
        peer = "a rank" if self.peer is None else self.members[self.peer]
        if "Timed out" in str(error):
            return Timeout(f"{operation} reached its timeout waiting for {peer}")
        if "onnection" in str(error) or "closure" in str(error):
            return PeerDied(f"{operation} cannot finish: {peer} has gone ({error})")
        return error


class RemoteSend(Work):
    def __init__(
        self,
        gloo: dist.ProcessGroup,
        members: Sequence[Member],
        tensor: Tensor,
        peer: int,
        tag: int,
    ) -> None:
        super().__init__([tensor])
        self._done = False
        self._peer = peer
        self._message = message = _Message(gloo, members, tensor, peer, tag)
        spare = _UNUSED_TAG + 2 + 2 * (next(_serials) % (_UNUSED_TAG // 2 - 1))
        self._answer = _numbers(0, 0)
        try:
            self._steps = [
                gloo.recv([self._answer], peer, spare + 1),
                gloo.send([message.dense], peer, spare),
                gloo.send([_numbers(*message.description, spare)], peer, tag),
            ]
        except RuntimeError as error:
            raise message.translate("send", error) from error

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if not self._done:
            message = self._message
            try:
                # gloo lets each be waited for only once.
                while self._steps:
                    self._steps.pop().wait(timeout or datetime.timedelta(0))
                answer = self._answer.tolist()
                self._error = message.compare(
                    message.gloo.rank(), message.description, self._peer, answer
                )
            except RuntimeError as error:
                self._error = message.translate("send", error)
            self._done = True
        if self._error:
            raise self._error
        return True

    def get_future(self) -> "torch.futures.Future[Any]":
        raise InvalidRequest("a send in a group that spans nodes has no future: call wait()")


class RemoteReceive(PendingWork):
    def __init__(
        self,
        gloo: dist.ProcessGroup,
        members: Sequence[Member],
        tensor: Tensor,
        peer: int | None,
        tag: int,
        timeout: float,
    ) -> None:
        super().__init__("recv", [tensor])
        self._message = _Message(gloo, members, tensor, peer, tag)
        self._timeout = timeout
        header = _numbers(0, 0, 0)
        try:
            arrival = self._listen(header, tag)
        except RuntimeError as error:
            raise self._message.translate("recv", error) from error
        # Not in wait(): the sender may be blocked on us while our caller is blocked on it.
        self._thread = threading.Thread(
            target=self._take, args=(arrival, header), name="shmd-recv", daemon=True
        )
        self._thread.start()

    def _listen(self, buffer: Tensor, tag: int) -> Any:
        gloo, peer = self._message.gloo, self._message.peer
        return (
            gloo.recv_anysource([buffer], tag) if peer is None else gloo.recv([buffer], peer, tag)
        )

    def _take(self, arrival: Any, header: Tensor) -> None:
        message, tensor = self._message, self._tensors[0]
        try:
            arrival.wait(NO_TIMEOUT)
            self.source = source = torch_private.source_rank(arrival)
            *given, spare = header.tolist()
            mismatch = message.compare(source, given, message.gloo.rank(), message.description)
            # Unwanted bytes are taken too, so that the send ends and the group stays usable.
            for step in (
                message.gloo.recv([blank(given[0]) if mismatch else message.dense], source, spare),
                message.gloo.send([_numbers(*message.description)], source, spare + 1),
            ):
                step.wait(NO_TIMEOUT)
            if not mismatch and message.dense is not tensor:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(message.dense)
            self.finish(mismatch)
        except RuntimeError as error:
            self.finish(message.translate("recv", error))
        except BaseException as error:
            self.finish(error)

    def _advance(self, timeout: float) -> None:
        if not self.sleep(self._timeout if timeout == math.inf else timeout):
            self.finish(self._message.translate("recv", RuntimeError("Timed out")))
            # gloo cannot withdraw a receive, but it closes every connection when one times out.
            with contextlib.suppress(RuntimeError):
                self._listen(blank(1), _UNUSED_TAG).wait(INSTANT)
        # So that it is not still inside torch when the interpreter exits.
        self._thread.join(1)


def _numbers(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")
