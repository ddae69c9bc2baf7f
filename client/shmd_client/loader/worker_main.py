"""A worker process: torch's loop, given sockets for queues and pool memory to collate into."""

import enum
import os
import queue
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from shmd_client import process, torch_private
from shmd_client.connection import link as links
from shmd_client.loader import batches
from shmd_client.loader.arena import Arena
from shmd_client.loader.collation import collate_into
from shmd_client.loader.dataset_transfer import Wrapped
from shmd_client.loader.framing import Wire
from shmd_client.memory.mapping import Mapping

# How long a worker that is stuck in the dataset's code outlives the main process.
_ORPHAN_SECONDS = 2.0


class Role(enum.Enum):
    """Marks the arguments of torch's loop that the worker supplies."""

    TASKS = enum.auto()
    RESULTS = enum.auto()
    DONE = enum.auto()


def main(
    end: socket.socket,
    done: socket.socket,
    call: Wrapped[tuple[Mapping, Callable[..., None], list[Any]]],
) -> None:
    end.set_inheritable(False)
    process.close_in_children(end)
    threading.Thread(target=_watch, args=(done,), name="shmd-watch", daemon=True).start()
    carrier, loop, args = call.value
    arena = Arena(carrier.link)
    collate_into(arena)
    ends = _Ends(Wire(end), done, batches.Packer(carrier, arena))
    loop(*(ends if isinstance(value, Role) else value for value in args))


class _Ends:
    """Both of the worker's queues, and the event that tells it to stop."""

    def __init__(self, wire: Wire, done: socket.socket, packer: batches.Packer) -> None:
        self._wire, self._packer = wire, packer
        self._done, self._either = select.poll(), select.poll()
        self._done.register(done, select.POLLIN)
        self._either.register(done, select.POLLIN)
        self._either.register(wire, select.POLLIN)

    def is_set(self) -> bool:
        return bool(self._done.poll(0))

    def get(self, timeout: float) -> Any:
        while not self._wire.received:
            if not self._either.poll(1000 * timeout):
                raise queue.Empty
            if self.is_set():
                return None
            if not self._wire.read():
                raise SystemExit(0)
        _, task = batches.unpack(self._wire.received.popleft())
        if isinstance(task, torch_private.ExceptionWrapper):
            task.reraise()
        return task

    def put(self, result: tuple[Any, Any]) -> None:
        if self.is_set():
            return
        key, batch = result
        try:
            message = self._packer.pack(key, batch)
        except Exception:
            failure = torch_private.ExceptionWrapper(where="while a DataLoader worker sent a batch")
            message = self._packer.pack(key, failure)
        self._wire.send(message)

    def close(self) -> None:
        pass

    def cancel_join_thread(self) -> None:
        pass


def _watch(done: socket.socket) -> None:
    poll = select.poll()
    poll.register(done, select.POLLIN)
    poll.poll()
    # A worker that is slow to finish its batch gets SIGTERM next, and that is no crash.
    links.say_goodbye()
    poll.modify(done, select.POLLHUP)
    poll.poll()
    time.sleep(_ORPHAN_SECONDS)
    os._exit(0)
