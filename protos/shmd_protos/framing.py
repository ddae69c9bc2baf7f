"""How messages and descriptors cross the two sockets."""

import array
import errno
import os
import socket
import struct
from collections.abc import Iterable, Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from shmd_protos.errors import InvalidRequest, ShmdError
from shmd_protos.v1 import shmd_pb2 as pb

M = TypeVar("M", bound=Message)

TOKEN_HEADER = "shmd-token"
MAX_REQUEST_BYTES = 32 << 10
MAX_REPLY_BYTES = 64 << 20
MAX_DESCRIPTORS = 253  # the kernel's SCM_MAX_FD

_GRPC_PREFIX = struct.Struct(">BI")
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)
# Plain ints: arithmetic on the socket module's enums costs more than the system call.
_SEND_FLAGS = int(socket.MSG_NOSIGNAL)
_CLOEXEC, _CTRUNC, _TRUNC = map(int, (socket.MSG_CMSG_CLOEXEC, socket.MSG_CTRUNC, socket.MSG_TRUNC))


def frame(message: bytes) -> bytes:
    """The body of a gRPC request."""
    return _GRPC_PREFIX.pack(0, len(message)) + message


def unframe(body: bytes) -> bytes:
    """The one uncompressed message in the body of a unary gRPC reply."""
    if body[: _GRPC_PREFIX.size] != _GRPC_PREFIX.pack(0, max(len(body) - _GRPC_PREFIX.size, 0)):
        raise ShmdError(f"the daemon's reply of {len(body)} bytes is not one gRPC message")
    return body[_GRPC_PREFIX.size :]


def check_length(request: bytes) -> None:
    if len(request) > MAX_REQUEST_BYTES:
        raise InvalidRequest(f"a request has at most {MAX_REQUEST_BYTES:,} bytes")


def parse_request(kind: type[M], data: bytes) -> M:
    check_length(data)
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the message is not a valid {kind.__name__}") from None


def fields_of(error: ShmdError) -> pb.ErrorFields:
    names = pb.ErrorFields.DESCRIPTOR.fields_by_name
    return pb.ErrorFields(**{name: value for name, value in vars(error).items() if name in names})


def parse_reply(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ShmdError(
            f"the reply is not a valid {kind.__name__}: is this socket shmd's?"
        ) from None


def send_packet(connection: socket.socket, data: bytes, descriptors: Sequence[int] = ()) -> None:
    if descriptors:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
        connection.sendmsg([data], [rights], _SEND_FLAGS)
    else:
        connection.send(data, _SEND_FLAGS)


def receive_packet(
    connection: socket.socket, limit: int = MAX_REQUEST_BYTES, flags: int = 0
) -> tuple[bytes, list[int]]:
    """One packet and its descriptors, which the caller owns. Empty once the peer has closed."""
    # Not socket.recv_fds, which drops its flags and so would let descriptors leak across exec.
    data, ancillary, outcome, _ = connection.recvmsg(limit, _ANCILLARY_BYTES, flags | _CLOEXEC)
    descriptors = [
        descriptor
        for _, kind, payload in ancillary
        if kind == socket.SCM_RIGHTS
        for descriptor in array.array("i", payload)
    ]
    if outcome & (_CTRUNC | _TRUNC):
        close_all(descriptors)
        # At the descriptor limit the kernel drops what does not fit, and only sets a flag.
        code = errno.EMFILE if outcome & _CTRUNC else errno.EMSGSIZE
        raise OSError(code, os.strerror(code))
    return data, descriptors


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
