"""A worker process: torch's loop, given sockets for queues and pool memory to collate into."""

import ctypes
import functools
import os
import queue
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shmd_client import native, process
from shmd_client.link import link as links
from shmd_client.loader import batches, gathering
from shmd_client.loader.batches import Arena
from shmd_client.loader.dataset_transfer import Wrapped
from shmd_client.loader.framing import FramedSocket, Unbuffered
from shmd_client.torch_glue import patches
from shmd_client.torch_glue import private as torch_private
from shmd_client.torch_glue.tensors import tensor_over

# How long a worker that is stuck in the dataset's code outlives the main process.
_ORPHAN_SECONDS = 2.0


def main(end: socket.socket, done: socket.socket, call: Wrapped) -> None:
    """`call` is torch's loop and its arguments, with `...` for each queue and for the event."""
    end.set_inheritable(False)
    process.close_in_children(end)
    threading.Thread(target=_watch, args=(done,), name="shmd-watch", daemon=True).start()
    loop, args = call.value
    arena = Arena(call.carrier.link)
    _collate_into(arena)
    pack = functools.partial(batches.pack, carrier=call.carrier, loky=call.loky, arena=arena)
    ends = _Ends(end, done, pack)
    loop(*(ends if value is ... else value for value in args))


class _Ends(Unbuffered):
    """Both of the worker's queues, and the event that tells it to stop."""

    def __init__(self, end: socket.socket, done: socket.socket, pack: Callable[..., bytes]) -> None:
        self._socket, self._pack = FramedSocket(end), pack
        self._done, self._either = select.poll(), select.poll()
        self._done.register(done, select.POLLIN)
        self._either.register(done, select.POLLIN)
        self._either.register(end, select.POLLIN)

    def is_set(self) -> bool:
        return bool(self._done.poll(0))

    def get(self, timeout: float) -> Any:
        while not self._socket.received:
            if not self._either.poll(1000 * timeout):
                raise queue.Empty
            if self.is_set():
                return None
            if not self._socket.read():
                raise SystemExit(0)
        _, task = batches.unpack(self._socket.received.popleft())
        if isinstance(task, torch_private.ExceptionWrapper):
            task.reraise()
        return task

    def put(self, result: tuple[Any, Any]) -> None:
        if self.is_set():
            return
        key, batch = result
        try:
            message = self._pack(key, batch)
        except Exception:
            failure = torch_private.ExceptionWrapper(where="while a DataLoader worker sent a batch")
            message = self._pack(key, failure)
        self._socket.send(message)


def _watch(done: socket.socket) -> None:
    """Ends this worker once the main process has gone, even if the dataset's code is stuck."""
    poll = select.poll()
    poll.register(done, select.POLLIN)
    poll.poll()
    # Told to stop. torch sends SIGTERM to a worker that is slow to, and that is no crash.
    links.say_goodbye()
    poll.modify(done, select.POLLHUP)
    poll.poll()
    time.sleep(_ORPHAN_SECONDS)
    os._exit(0)


def _collate_into(arena: Arena) -> None:
    """Makes `default_collate`, and code modelled on it, write into the arena, process-wide."""
    thread = threading.local()

    def new_shared(nbytes: int) -> torch.UntypedStorage:
        storage = arena.storage(nbytes)
        # torch's own shared memory starts as zeros, and a collate_fn that pads may count on it.
        if nbytes and not getattr(thread, "overwrites", False):
            ctypes.memset(storage.data_ptr(), 0, nbytes)
        return storage

    def stack(samples: Sequence[torch.Tensor], **options: Any) -> Any:
        first = samples[0]
        if _can_stream(samples):
            storage = arena.storage(len(samples) * first.nbytes)
            start, nbytes = storage.data_ptr(), first.nbytes
            for row, sample in enumerate(samples):
                native.core.copy_past_cache(start + row * nbytes, sample.data_ptr(), nbytes)
            return tensor_over(storage, first.dtype, (len(samples), *first.shape))
        thread.overwrites = type(first) is torch.Tensor
        try:
            return torch_private.collate_tensor_fn(samples, **options)
        finally:
            thread.overwrites = False

    torch_private.replace_new_shared(new_shared)
    fetch = functools.partial(gathering.fetch, arena.storage)
    patches.around("torch.utils.data._utils.fetch._MapDatasetFetcher.fetch", fetch)
    # A function that the user has registered for tensors stays.
    by_type = patches.in_place("torch.utils.data._utils.collate.default_collate_fn_map")
    if by_type[torch.Tensor] is torch_private.collate_tensor_fn:
        by_type[torch.Tensor] = stack


def _can_stream(samples: Sequence[torch.Tensor]) -> bool:
    first = samples[0]
    if not batches.is_plain(first) or not gathering.is_large(len(samples), first.nbytes):
        return False
    dtype, shape = first.dtype, first.shape
    return all(
        batches.is_plain(sample)
        and sample.dtype == dtype
        and sample.shape == shape
        and sample.is_contiguous()
        for sample in samples
    )
