"""The descriptor socket."""

import contextlib
import socket
from collections.abc import Callable
from typing import TypeVar

from shmd_client import native
from shmd_client.process import no_fork
from shmd_client.transport.sockets import Socket
from shmd_protos import errors
from shmd_protos.address import DESCRIPTOR_SOCKET, Address
from shmd_protos.framing import parse_reply, send_packet
from shmd_protos.v1 import descriptors_pb2 as wire

T = TypeVar("T")

# Gets a reply and its descriptors, which are closed when it returns. It must not block.
Use = Callable[[wire.DescriptorReply, list[int]], T]

_EVEN_IF_CLOSED = contextlib.suppress(BrokenPipeError)


class DescriptorConnection(Socket):
    def __init__(self, address: Address) -> None:
        super().__init__(address, DESCRIPTOR_SOCKET, socket.SOCK_SEQPACKET)
        # What the daemon said to this connection's Hello.
        self.welcome = wire.Welcome()

    def exchange(self, request: wire.DescriptorRequest, use: Use[T], deadline: float) -> T:
        self.busy = True
        # A daemon that turns a connection away says why before it closes, so read in any case.
        with _EVEN_IF_CLOSED:
            send_packet(self.raw, request.SerializeToString())
        self.wait_for_input(deadline, stay_awake=True)
        return self.receive(use)

    def receive(self, use: Use[T]) -> T:
        """For a reply that has arrived."""
        descriptors: list[int] = []
        with no_fork:
            try:
                data = native.core.receive(self.raw.fileno(), descriptors)
                if not data:
                    raise ConnectionResetError("the daemon closed the connection")
                reply = parse_reply(wire.DescriptorReply, data)
                self.busy = False
                if reply.code:
                    fields = {field.name: value for field, value in reply.error.ListFields()}
                    raise errors.from_status(reply.code, reply.message, **fields)
                return use(reply, descriptors)
            finally:
                native.core.close_all(descriptors)
