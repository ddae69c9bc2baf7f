"""Ways to send small objects or float32 tensors from one process to another.

Each kind is made in the parent. One child then asks for its `putter`, and another for its `getter`.
"""

import contextlib
import ctypes
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iceoryx2
import torch
import zmq

Put, Get = Callable[[Any], object], Callable[[], Any]
# A producer that may run far ahead with tensors measures allocation as much as the queue.
TENSORS_AHEAD = 8
TENSOR_BYTES = 1 << 20


@dataclass
class Plain:
    """shmd's queue or multiprocessing's."""

    queue: Any

    def putter(self) -> Put:
        return self.queue.put

    def getter(self) -> Get:
        return self.queue.get


@dataclass
class Zmq:
    """PUSH and PULL over a Unix socket. pyzmq makes no copy of a tensor at either end."""

    path: Path
    for_tensors: bool

    def putter(self) -> Put:
        socket = self._socket(zmq.PUSH)
        socket.connect(f"ipc://{self.path}")
        if self.for_tensors:
            return lambda tensor: socket.send(tensor.numpy(), copy=False)
        return lambda item: socket.send(pickle.dumps(item, 5))

    def getter(self) -> Get:
        socket = self._socket(zmq.PULL)
        socket.bind(f"ipc://{self.path}")
        if self.for_tensors:
            return lambda: torch.frombuffer(socket.recv(copy=False).buffer, dtype=torch.float32)
        return lambda: pickle.loads(socket.recv())

    def _socket(self, kind: int) -> zmq.Socket:
        socket = zmq.Context.instance().socket(kind)
        socket.hwm = TENSORS_AHEAD if self.for_tensors else 0
        return socket


@dataclass
class Iceoryx:
    """Publish and subscribe, with no loss. The getter polls, and reads a tensor where it lies."""

    path: Path
    for_tensors: bool

    def putter(self) -> Put:
        longest = TENSOR_BYTES if self.for_tensors else 128
        publisher = self._service().publisher_builder().initial_max_slice_len(longest).create()

        def send(source: bytes | int, size: int) -> None:
            sample = publisher.loan_slice_uninit(size)
            ctypes.memmove(sample.payload_ptr, source, size)
            sample.assume_init().send()

        if self.for_tensors:
            return lambda tensor: send(tensor.data_ptr(), tensor.nbytes)
        return lambda item: send(data := pickle.dumps(item, 5), len(data))

    def getter(self) -> Get:
        subscriber = self._service().subscriber_builder().create()

        def receive() -> memoryview:
            while (sample := subscriber.receive()) is None:
                pass
            self._borrowed = sample  # the view is valid until the next call
            return sample.payload().as_memory_view()

        if self.for_tensors:
            return lambda: torch.frombuffer(receive(), dtype=torch.float32)
        return lambda: pickle.loads(receive())

    def _service(self) -> Any:
        iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
        config = iceoryx2.config.default()
        config.global_cfg.root_path = iceoryx2.Path.new(str(self.path.parent))
        config.global_cfg.prefix = iceoryx2.FileName.new(_iceoryx_prefix(self.path.parent))
        self._node = iceoryx2.NodeBuilder.new().config(config).create(iceoryx2.ServiceType.Ipc)
        return (
            self._node.service_builder(iceoryx2.ServiceName.new(self.path.name))
            .publish_subscribe(iceoryx2.Slice[ctypes.c_uint8])
            .payload_alignment(iceoryx2.Alignment.new(64))
            .max_subscribers(1)
            .subscriber_max_buffer_size(TENSORS_AHEAD if self.for_tensors else 1024)
            .enable_safe_overflow(False)
            .open_or_create()
        )


@contextlib.contextmanager
def removing_iceoryx_files(folder: Path) -> Iterator[None]:
    """A killed process leaves its iceoryx2 files in /dev/shm. Ours are named after `folder`."""
    try:
        yield
    finally:
        for file in Path("/dev/shm").glob(f"{_iceoryx_prefix(folder)}*"):
            file.unlink()


def _iceoryx_prefix(folder: Path) -> str:
    return f"iox2_{folder.name}_"
