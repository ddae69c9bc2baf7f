"""The descriptor socket."""

import contextlib
import socket
from collections.abc import Callable
from typing import TypeVar

from shmd_client.transport.sockets import Socket, no_fork
from shmd_protos import errors
from shmd_protos.address import DESCRIPTOR_SOCKET, Address
from shmd_protos.framing import close_all, receive_packet, send_packet
from shmd_protos.v1 import descriptors_pb2 as wire

T = TypeVar("T")

# Gets a reply and its descriptors, which are closed when it returns. It must not block.
Use = Callable[[wire.DescriptorReply, list[int]], T]


class DescriptorConnection(Socket):
    def __init__(self, address: Address) -> None:
        super().__init__(address, DESCRIPTOR_SOCKET, socket.SOCK_SEQPACKET)

    def exchange(self, request: wire.DescriptorRequest, use: Use[T], deadline: float) -> T:
        # A daemon that turns a connection away says why before it closes, so read in any case.
        with contextlib.suppress(BrokenPipeError):
            send_packet(self.raw, request.SerializeToString())
        self.wait_for_input(deadline)
        with no_fork:
            try:
                data, descriptors = receive_packet(self.raw)
            except ConnectionResetError:
                # Reported once, ahead of anything that the daemon sent before it closed.
                data, descriptors = receive_packet(self.raw)
            try:
                if not data:
                    raise ConnectionResetError("the daemon closed the connection")
                reply = wire.DescriptorReply.FromString(data)
                if reply.code:
                    raise errors.from_status(reply.code, reply.message)
                return use(reply, descriptors)
            finally:
                close_all(descriptors)
