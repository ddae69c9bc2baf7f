"""The gRPC service."""

import asyncio
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shmd.daemon.election import creating_with
from shmd.daemon.errors import CannotStart
from shmd.daemon.registry.listing import list_page
from shmd.daemon.registry.state import Grant
from shmd.daemon.server.gpus import Gpus
from shmd.daemon.server.runtime import Runtime
from shmd.daemon.server.telemetry.metrics import Metrics
from shmd_protos.address import GRPC_SOCKET, Address
from shmd_protos.errors import InvalidRequest, OutOfMemory, ShmdError
from shmd_protos.framing import MAX_REQUEST_BYTES, TOKEN_HEADER
from shmd_protos.v1 import shmd_pb2 as pb
from shmd_protos.version import __version__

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


class Service:
    def __init__(self, runtime: Runtime, gpus: Gpus) -> None:
        self._gpus = gpus
        self._runtime = runtime
        self._registry = runtime.registry

    async def acquire(self, token: str, request: pb.AcquireRequest) -> pb.Grant:
        runtime, result = self._runtime, "cancelled"
        try:
            if request.create:
                await self._gpus.require(request.spec.pool, request.wait)
                await self._check_gpu(token, request.name, request.variant, request)
            with runtime.transaction() as now:
                client = runtime.client_for(token)
                grant = self._registry.acquire(client, request, now)
                pending = grant or runtime.waiters.add(client, request, now)
            grant = pending if isinstance(pending, Grant) else await pending
            await self._back(token, grant, request.request_id)
            result = "created" if grant.claimed else "attached"
            return _message(grant, request.request_id)
        except ShmdError as error:
            result = runtime.events.result_of(error)
            raise
        finally:
            runtime.events.acquires[result] += 1

    async def allocate(self, token: str, request: pb.AllocateRequest) -> pb.Grant:
        try:
            await self._gpus.require(request.spec.pool)
            await self._check_gpu(token, "", "", request)
            with self._runtime.transaction() as now:
                grant = self._registry.allocate(self._runtime.client_for(token), request, now)
            await self._back(token, grant, request.request_id)
        except ShmdError as error:
            self._runtime.events.acquires[self._runtime.events.result_of(error)] += 1
            raise
        self._runtime.events.acquires["allocated"] += 1
        return _message(grant, request.request_id)

    async def publish(self, token: str, request: pb.PublishRequest) -> pb.PublishReply:
        with self._runtime.transaction() as now:
            generation = self._registry.publish(self._runtime.client_for(token), request, now)
        return pb.PublishReply(generation=generation)

    async def remove(self, token: str, request: pb.RemoveRequest) -> pb.RemoveReply:
        with self._runtime.transaction() as now:
            client = self._runtime.client_for(token)
            removed = self._registry.remove(client, request, now)
        if removed and request.name and not request.HasField("above"):
            log.info('"%s" removed by pid %d (uid %d)', request.name, client.pid, client.user.uid)
        return pb.RemoveReply(removed=removed)

    async def list(self, token: str, request: pb.ListRequest) -> pb.ListReply:
        with self._runtime.transaction() as now:
            user = self._runtime.client_for(token).user
            reply = list_page([user] if user.uid else self._registry.users.values(), request, now)
            for entry in reply.entries:
                if entry.segment.id:
                    entry.inode = self._runtime.inode_of(entry.segment.id)
        return reply

    async def status(self, token: str, request: pb.StatusRequest) -> pb.StatusReply:
        usage = await self._gpus.usage()
        with self._runtime.transaction():
            reply = pb.StatusReply(
                version=__version__,
                pid=os.getpid(),
                pools=[
                    pb.Pool(
                        name=pool.name,
                        device=pool.device,
                        capacity=pool.capacity,
                        used=pool.used,
                        cached=pool.cached,
                    )
                    for pool in self._registry.pools.values()
                ],
                clients=len(self._registry.clients),
                waiters=len(self._runtime.waiters),
                segments=len(self._registry.segments),
                gpu_problems=self._gpus.problems,
            )
        for pool in reply.pools:
            if gpu := usage.get(pool.name):
                contexts = [pb.GpuContext(pid=pid, memory=size) for pid, size in gpu.contexts or ()]
                pool.MergeFrom(pb.Pool(device_used=gpu.used, contexts=contexts))
        return reply

    async def _check_gpu(
        self, token: str, name: str, variant: str, request: pb.AcquireRequest | pb.AllocateRequest
    ) -> None:
        if request.spec.pool == "cpu":
            return
        user = self._runtime.client_for(token).user

        def is_new() -> bool:
            return not (request.request_id in user.tickets or variant in user.names.get(name, ()))

        await self._gpus.refuse_if_hopeless(user, name, request.spec, is_new)

    async def _back(self, token: str, grant: Grant, request_id: str) -> None:
        """If a GPU cannot supply the memory, the request is given up, so that its name is free."""
        if grant.segment and self._runtime.awaits_memory(grant.segment):
            try:
                await self._gpus.back(grant.segment)
            except ShmdError:
                await self.remove(token, pb.RemoveRequest(abandon=request_id))
                raise


async def start(
    runtime: Runtime, gpus: Gpus, metrics: Metrics, address: Address
) -> grpc.aio.Server:
    service = Service(runtime, gpus)
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        method.name: grpc.unary_unary_rpc_method_handler(
            functools.partial(
                _handle,
                getattr(service, method.name.lower()),
                getattr(pb, method.input_type.name),
                metrics.timer(method.name),
            )
        )
        for method in _SERVICE.methods
    }
    server = grpc.aio.server(options=_OPTIONS)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)]
    )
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


async def _handle(
    method: Callable[[str, Any], Awaitable[Message]],
    request_type: type[Message],
    observe: Callable[[float], None],
    body: bytes,
    context: "grpc.aio.ServicerContext[bytes, bytes]",
) -> bytes:
    began = time.perf_counter()
    token = dict(context.invocation_metadata() or ()).get(TOKEN_HEADER, "")
    try:
        try:
            request = request_type.FromString(body)
        except DecodeError:
            raise InvalidRequest(f"the message is not a valid {request_type.__name__}") from None
        return (await method(str(token), request)).SerializeToString()
    except ShmdError as error:
        log.log(logging.WARNING if isinstance(error, OutOfMemory) else logging.DEBUG, "%s", error)
        context.set_code(_CODES[error.code])
        context.set_details(_shorten(str(error)))
        return b""
    except Exception as bug:
        report = {"message": f"{request_type.__name__} failed", "exception": bug, "handle": method}
        asyncio.get_running_loop().call_exception_handler(report)
        raise
    finally:
        observe(time.perf_counter() - began)
        # An error's traceback may keep this frame in a cycle, and older grpcio keeps an ended
        # connection open for as long as a call's context exists.
        del context


def _shorten(message: str) -> str:
    data, half = message.encode(), _MAX_MESSAGE_BYTES // 2
    if len(data) <= _MAX_MESSAGE_BYTES:
        return message
    return (data[:half] + b" ... " + data[-half:]).decode(errors="ignore")


def _message(grant: Grant, ticket: str) -> pb.Grant:
    if grant.segment is None:
        return pb.Grant(claimed=grant.claimed)
    return pb.Grant(
        segment=grant.segment.message(),
        ticket=ticket,
        claimed=grant.claimed,
        recycled=grant.segment.recycled,
    )
