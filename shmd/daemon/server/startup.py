"""The server process. It keeps nothing that the keeper lacks, so any way of ending is safe."""

import asyncio
import contextlib
import gc
import logging
import mmap
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from shmd.daemon import config, election, logs
from shmd.daemon.errors import CannotStart
from shmd.daemon.persistence import handover, systemd
from shmd.daemon.persistence.journal import Journal
from shmd.daemon.persistence.launch import EXIT_CANNOT_START, EXIT_IDLE, Launch, raise_file_limit
from shmd.daemon.registry.state import Limits
from shmd.daemon.server import accounts, leases
from shmd.daemon.server.api import grpc_service
from shmd.daemon.server.api.descriptor_socket import DescriptorSocket
from shmd.daemon.server.gpus import Gpus
from shmd.daemon.server.metrics import Metrics
from shmd.daemon.server.operations import Operations
from shmd.daemon.server.runtime import Runtime
from shmd_protos.address import Address
from shmd_protos.system import headroom
from shmd_protos.units import format_size
from shmd_protos.version import __version__

log = logging.getLogger(__name__)


def main() -> None:
    # A terminal sends these to the whole process group. They are the keeper's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # systemd's watchdog sends this to the whole unit, when it is the keeper that hangs.
    signal.signal(signal.SIGABRT, signal.SIG_IGN)
    launch = Launch.inherited()
    # Nobody looks after the log of a daemon that a client started.
    bounded = launch.source.idle_exit is not None and launch.channel is not None
    logs.set_up("info", bounded)
    try:
        settings = config.resolve(launch.source)
        if str(settings.address) != launch.address:
            raise CannotStart(f"moving the sockets to {settings.address} takes a restart")
        if launch.channel is None:
            accounts.check(settings, launch.source.path)
        else:
            logs.set_up(settings.log_level, bounded)
            asyncio.run(_serve(launch, settings))
    except CannotStart as error:
        print(f"shmd: {error}", file=sys.stderr)
        _exit(EXIT_CANNOT_START)


async def _serve(launch: Launch, settings: config.Settings) -> None:
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(_crash)
    leases.check_kernel()
    channel = socket.socket(fileno=launch.channel)
    limits = _limits(settings, launch.source)
    # A full collection stops every call, and would spend most of its time on imported modules.
    gc.freeze()
    runtime = Runtime(settings, limits, journal := Journal(channel))
    memory = min(level.limit for level in headroom.measure())
    cpu = runtime.add_pool("cpu", "cpu", memory, mmap.PAGESIZE)
    looking_up = await accounts.look_up(runtime)
    runtime.restore()
    gpus = Gpus(runtime, launch.restarts)
    metrics = Metrics(runtime, gpus, launch)
    exposed = _expose(metrics, settings, strict=not launch.restarts and not runtime.registry.users)
    address = Address(launch.address)
    operations = Operations(runtime, gpus, election.secret_of(address))
    owner = os.geteuid() if address.abstract else None
    listener = socket.socket(fileno=launch.listener)
    descriptors = DescriptorSocket(listener, operations, limits, owner)
    server = await grpc_service.start(operations, descriptors.connections, address)
    # Only now, because a client takes an answer to Hello to mean that gRPC is up too.
    descriptors.listen()

    def stop(keeper_has_gone: bool) -> None:
        if keeper_has_gone:
            log.error("the keeper has gone; stopping")
        _exit(0 if systemd.save_entries(journal.holdings.changes()) else 1)

    loop.add_signal_handler(signal.SIGTERM, stop, False)
    loop.add_reader(channel, stop, True)  # the keeper sends nothing more
    if launch.source.idle_exit is not None:
        runtime.on_change = _idle_timer(runtime, launch.source.idle_exit)
        runtime.on_change()
    # Before the log line that says we serve. Whoever reads that may kill us, and the keeper gives
    # up on a first server that ends without a heartbeat.
    _heartbeat(channel)
    log.info(
        "shmd %s (pid %d) serving %s: cpu %s; %d segments; metrics %s",
        *(__version__, os.getpid(), address, format_size(cpu.capacity)),
        *(len(runtime.registry.segments), exposed),
    )
    # Only now that the keeper has heard from us, and so knows to save a copy should we die.
    systemd.release_entries()
    watching = grpc_service.limit_connections(runtime.registry, descriptors.connections)
    await asyncio.gather(server.wait_for_termination(), watching, looking_up)


def _limits(settings: config.Settings, source: config.Source) -> Limits:
    """Divide the descriptors between segments and connections, and let no user have them all."""
    descriptors = raise_file_limit()
    segments = descriptors * 3 // 4
    defaults = {
        "segments": min(Limits.segments, segments * 3 // 4),
        "connections": min(Limits.connections, max(descriptors // 12, 64)),
    }
    chosen = {**defaults, **settings.limits}
    return Limits(all_segments=segments, how_to_change=source.how_to_change, **chosen)


def _expose(metrics: Metrics, settings: config.Settings, strict: bool) -> str:
    if settings.metrics is None:
        return "off"
    host, port = settings.metrics
    try:
        return f"on {host}:{metrics.listen(host, port)}"
    except OSError as error:
        problem = f"cannot serve metrics on {host}:{port}: {error.strerror}"
        # Running jobs matter more than their metrics, and so does a port that nobody asked for.
        if strict and settings.metrics != config.DEFAULT_METRICS:
            raise CannotStart(f"{problem}. Give --metrics another address, or off.") from error
        log.warning("%s", problem)
        return "off"


def _idle_timer(runtime: Runtime, seconds: float) -> Callable[[], None]:
    timer: asyncio.TimerHandle | None = None

    def reset() -> None:
        nonlocal timer
        if timer:
            timer.cancel()
        idle = not runtime.registry.clients and not runtime.registry.segments
        timer = asyncio.get_running_loop().call_later(seconds, _exit, EXIT_IDLE) if idle else None

    return reset


def _heartbeat(channel: socket.socket) -> None:
    with contextlib.suppress(ConnectionError):
        handover.send_alive(channel)
    if watchdog := systemd.watchdog_seconds():
        asyncio.get_running_loop().call_later(watchdog / 8, _heartbeat, channel)


def _crash(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """After a bug the state may be half changed, while the keeper's copy is whole."""
    log.error("%s", context["message"], exc_info=context.get("exception"))
    if "handle" in context and not isinstance(context.get("exception"), OSError):
        _exit(1)


def _exit(status: int) -> NoReturn:
    # No graceful stop: it would answer the calls in flight, which should carry on with the next
    # server instead.
    logs.stream.wait_until_written()
    os._exit(status)
