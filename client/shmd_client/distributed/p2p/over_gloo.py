"""Send and receive in a group that spans nodes, over gloo.

gloo aborts a process whose receive is too small, and fills half of one that is too large. So only a
header of fixed size goes under the caller's tag. It describes the tensor and names two spare tags:
one for the bytes, and one for an answer that describes the receiver's tensor.

Each pending message has a thread, since its peer may be blocked on it while its caller is blocked
on that peer. `_send` and `_receive` run in the caller up to their first `yield`, and then in that
thread. It stays for later messages, because starting one takes as long as a small message does.
"""

import functools
import itertools
import queue
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from shmd_client import native
from shmd_client.distributed import gloo
from shmd_client.distributed.p2p.message import Message
from shmd_client.distributed.views import blank, numbers, view_of
from shmd_client.process.clock import Deadline
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest, Mismatch, PeerDied

# Callers' tags are below this, and the spare ones above.
_TAGS = 1 << 30
_serials = itertools.count()

_Stages = Iterator[Mismatch | None]


class OverGloo:
    """Carries one group's messages."""

    def __init__(self) -> None:
        self._pending: set[Message] = set()
        self._jobs = queue.SimpleQueue[tuple[Message, _Stages] | None]()
        self._threads: list[threading.Thread] = []

    def post(self, backend: Any, message: Message, tensor: Tensor) -> None:
        if not 0 <= (tag := message.tag) < _TAGS:
            raise InvalidRequest(f"in a group that spans nodes a tag is 0 to 2**30 - 1, not {tag}")
        if message.peer == backend.rank():
            raise InvalidRequest("in a group that spans nodes a rank cannot be its own peer")
        dense = blank(tensor.nbytes) if message.view.layout else tensor
        stages = (_send if message.operation == "send" else _receive)(backend, message, dense)
        try:
            next(stages)
        except RuntimeError as error:
            raise _lost(message, error) from error
        message.deliver = functools.partial(_deliver, backend)
        self._pending.add(message)
        self._jobs.put((message, stages))
        while len(self._threads) < len(self._pending):
            thread = threading.Thread(target=self._serve, name="shmd-p2p", daemon=True)
            thread.start()
            self._threads.append(thread)

    def close(self, patience: float) -> None:
        """Ends every thread. One that gloo woke during the interpreter's exit would abort it."""
        deadline = Deadline(patience)
        for message in list(self._pending):
            message.deliver(message, deadline.left)
        for _ in self._threads:
            self._jobs.put(None)
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(1)

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._finish(*job)
            del job  # or an idle thread would keep the tensor

    def _finish(self, message: Message, stages: _Stages) -> None:
        try:
            (mismatch,) = stages
            message.finish(mismatch)
        except Exception as error:
            message.finish(_lost(message, error) if isinstance(error, RuntimeError) else error)
        self._pending.discard(message)


def _send(backend: Any, message: Message, dense: Tensor) -> _Stages:
    peer = message.peer
    assert peer is not None
    if message.view.layout:
        native.core.copy_view(view_of(dense), message.view)
    answer, spare = numbers([0, 0]), _TAGS + 2 + 2 * (next(_serials) % (_TAGS // 2 - 1))
    works = [
        backend.recv([answer], peer, spare + 1),
        backend.send([dense], peer, spare),
        backend.send([numbers([*message.description, spare])], peer, message.tag),
    ]
    yield None
    for work in reversed(works):
        work.wait(gloo.NO_TIMEOUT)
    yield message.compare(peer, answer.tolist())


def _receive(backend: Any, message: Message, dense: Tensor) -> _Stages:
    header = numbers([0, 0, 0])
    if message.peer is None:
        arrival = backend.recv_anysource([header], message.tag)
    else:
        arrival = backend.recv([header], message.peer, message.tag)
    yield None
    arrival.wait(gloo.NO_TIMEOUT)
    message.source = source = torch_private.source_rank(arrival)
    *given, spare = header.tolist()
    mismatch = message.compare(source, given)
    # Unwanted bytes are taken too, so that the send ends and the group stays usable.
    for work in (
        backend.recv([blank(given[0]) if mismatch else dense], source, spare),
        backend.send([numbers(message.description)], source, spare + 1),
    ):
        work.wait(gloo.NO_TIMEOUT)
    if message.view.layout and not mismatch:
        native.core.copy_view(message.view, view_of(dense))
    yield mismatch


def _deliver(backend: Any, message: Message, timeout: float) -> None:
    if not message.sleep(timeout):
        message.finish(message.timed_out(timeout))
        # gloo cannot withdraw one message, so this ends them all.
        others = set(range(backend.size())) - {backend.rank()}
        gloo.abort(backend, others if message.peer is None else [message.peer])


def _lost(message: Message, error: Exception) -> PeerDied:
    return PeerDied(f"{message.operation} cannot finish: {message.whom} has gone ({error})")
