"""The gRPC service, and the limit on its connections."""

import asyncio
import contextlib
import inspect
import logging
import os
import socket
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sized
from functools import partial
from typing import Any, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shmd.daemon.election import creating_with
from shmd.daemon.errors import CannotStart
from shmd.daemon.registry.registry import Registry
from shmd.daemon.server.api.descriptor_socket import Connection
from shmd.daemon.server.events import log_refusal
from shmd.daemon.server.metrics import DURATIONS
from shmd.daemon.server.operations import Caller, Operations
from shmd_protos.address import GRPC_SOCKET, Address, peer_of
from shmd_protos.errors import ShmdError, UnknownToken
from shmd_protos.framing import MAX_REQUEST_BYTES, TOKEN_HEADER, fields_of, parse_request
from shmd_protos.v1 import shmd_pb2 as pb

log = logging.getLogger(__name__)

_SERVICE = pb.DESCRIPTOR.services_by_name["Shmd"]
_CODES = {code.value[0]: code for code in grpc.StatusCode}
# Stock clients drop a reply whose trailers pass 8 KiB, and percent-encoding can triple a message.
_MAX_MESSAGE_BYTES = 2400
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.enable_channelz", 0),
    # Its pings would sit unanswered in the connections of clients that are between calls.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.keepalive_time_ms", 2**31 - 1),
]
_COUNT_SECONDS = 1.0
_CANCEL_SECONDS = 0.1
_DESCRIPTORS = "/proc/self/fd"


async def start(
    operations: Operations, connections: Mapping[str, Connection], address: Address
) -> grpc.aio.Server:
    unary = [method for method in _SERVICE.methods if not method.client_streaming]
    timers = {method.name: DURATIONS.labels(method.name) for method in unary}

    async def call(method: MethodDescriptor, body: bytes, token: str) -> Message:
        with timers[method.name].time():
            request = parse_request(getattr(pb, method.input_type.name), body)
            reply = getattr(operations, method.name.lower())(Caller(token), request)
            return cast(Message, await reply if inspect.iscoroutine(reply) else reply)

    async def submit(body: bytes) -> None:
        submission = parse_request(pb.Submission, body)
        if not (connection := connections.get(submission.reply_to)):
            raise UnknownToken("reply_to must come from Hello, on a connection that is open")
        with timers["Allocate" if submission.HasField("allocate") else "Acquire"].time():
            try:
                connection.send(await operations.submit(connection.caller, submission))
            except ShmdError as error:
                connection.refuse(error)

    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        method.name: grpc.unary_unary_rpc_method_handler(partial(_handle, partial(call, method)))
        for method in unary
    }
    stream = partial(_handle, lambda bodies, _: _serve_each(bodies, submit))
    handlers["Submit"] = grpc.stream_unary_rpc_method_handler(stream)
    service = grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)
    server = grpc.aio.server(handlers=[service], options=_OPTIONS)
    checks = health.aio.HealthServicer()
    await checks.set(_SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [_SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        if address.abstract:
            server.add_insecure_port(f"unix-abstract:{address.location[1:]}/{GRPC_SOCKET}")
        else:
            # By a relative path, since the folder's may be too long or not survive URL parsing.
            os.chdir(address.location)
            with creating_with(0o666):
                server.add_insecure_port(f"unix:{GRPC_SOCKET}")
    except (RuntimeError, OSError) as error:
        raise CannotStart(f"cannot listen on {address}/{GRPC_SOCKET}: {error}") from error
    await server.start()
    return server


async def _serve_each(
    bodies: AsyncIterator[bytes], serve: Callable[[bytes], Awaitable[None]]
) -> pb.SubmitReply:
    """Serves a stream's messages in turn, and leaves nothing behind when its connection closes.

    grpcio never frees the buffers of a read that is cancelled, or of a reply that it cannot send.
    Every client process ends with its stream open, so each would cost up to 400 bytes for good.
    """
    serving = cancelled = False

    async def read() -> None:
        nonlocal serving
        async for body in bodies:
            if cancelled:
                break
            serving = True
            await serve(body)
            serving = False

    reader = asyncio.ensure_future(read())
    try:
        await asyncio.shield(reader)
    except asyncio.CancelledError:
        # A read that is under way ends by itself, since the call has ended.
        cancelled = True
        if serving:
            reader.cancel()
        raise
    # A closed connection first looks like the stream's regular end. Its cancellation comes a
    # moment later, and must find us here and not replying.
    await asyncio.sleep(_CANCEL_SECONDS)
    return pb.SubmitReply()


async def _handle(
    serve: Callable[[Any, str], Awaitable[Message]],
    received: object,
    context: "grpc.aio.ServicerContext[bytes, bytes]",
) -> bytes:
    token = dict(context.invocation_metadata() or ()).get(TOKEN_HEADER, "")
    try:
        return (await serve(received, str(token))).SerializeToString()
    except ShmdError as error:
        log_refusal(error)
        context.set_code(_CODES[error.code])
        context.set_details(_shorten(str(error)))
        fields = fields_of(error)
        fields.ClearField("shortage")  # the trailers have no room for the text twice
        context.set_trailing_metadata((("shmd-error-bin", fields.SerializeToString()),))
        return b""
    except Exception as bug:
        report = {"message": "a gRPC call failed", "exception": bug, "handle": serve}
        asyncio.get_running_loop().call_exception_handler(report)
        raise
    finally:
        # An error's traceback may keep this frame in a cycle, and older grpcio keeps an ended
        # connection open for as long as a call's context exists.
        del context


def _shorten(message: str) -> str:
    data, half = message.encode(), _MAX_MESSAGE_BYTES // 2
    if len(data) <= _MAX_MESSAGE_BYTES:
        return message
    return (data[:half] + b" ... " + data[-half:]).decode(errors="ignore")


async def limit_connections(registry: Registry, other_connections: Sized) -> None:
    """Holds each user to the limit on gRPC connections.

    grpcio neither says who connected nor takes a socket that we accepted. But its connections are
    this process's descriptors, so they can be counted, and shut down, from the side.
    """
    limit, pause, counted = registry.limits.connections, _COUNT_SECONDS, 0
    while True:
        await asyncio.sleep(pause)
        with contextlib.suppress(OSError):
            # Before Linux 6.2 the folder's size is 0, and counting is too dear to do as often.
            size = os.stat(_DESCRIPTORS).st_size
            pause = _COUNT_SECONDS if size else 5 * _COUNT_SECONDS
            known = registry.descriptors + len(other_connections)
            others = (size or len(os.listdir(_DESCRIPTORS))) - known
            if others > limit and others != counted:
                counted = others - await asyncio.to_thread(_close_excess, limit)


def _close_excess(limit: int) -> int:
    """Returns how many connections it ended."""
    counts: Counter[int] = Counter()
    for number in os.listdir(_DESCRIPTORS):
        with contextlib.suppress(OSError):
            if not os.readlink(f"{_DESCRIPTORS}/{number}").startswith("socket:"):
                continue
            # A copy, so that the number cannot come to mean something else under us.
            copy = os.dup(int(number))
            try:
                connection = socket.socket(fileno=copy)
            except OSError:
                os.close(copy)
                raise
            with connection:
                if _is_grpc(connection):
                    uid = peer_of(connection)[1]
                    counts[uid] += 1
                    if counts[uid] > limit:
                        connection.shutdown(socket.SHUT_RDWR)
    excess = {uid: count - limit for uid, count in counts.items() if count > limit}
    for uid, count in excess.items():
        log.warning("closed %d gRPC connections of uid %d, past its limit of %d", count, uid, limit)
    return sum(excess.values())


def _is_grpc(connection: socket.socket) -> bool:
    return (
        connection.family == socket.AF_UNIX
        and os.fsdecode(connection.getsockname()).endswith(GRPC_SOCKET)
        and not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    )
