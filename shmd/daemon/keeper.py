"""Holds a copy of every record and descriptor, and starts a new server when one ends."""

import contextlib
import logging
import math
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable

from shmd.daemon import config, handover, logs, parking, systemd
from shmd.daemon.election import Seat, elected
from shmd.daemon.faults import CannotStart
from shmd.daemon.launch import EXIT_CANNOT_START, EXIT_IDLE, Launch, raise_descriptor_limit
from shmd_protos.address import Address

log = logging.getLogger(__name__)

_STOP_SECONDS = 5.0
_CHECK_SECONDS = 20.0
# A server that lasts less than this long counts towards a crash loop.
_STABLE_SECONDS = 1.0
_LOOP_AFTER = 3
_MAX_PAUSE = 5.0
# Waking for every record would take a core from the very call that the server is answering.
_GATHER_SECONDS = 0.005


def serve(source: config.Source, on_elected: Callable[[], None] = lambda: None) -> None:
    """Run a daemon until SIGTERM or SIGINT. Raises CannotStart."""
    source = source.reread()
    settings = config.resolve(source)
    logs.set_up(settings.log_level)
    raise_descriptor_limit()
    holdings = parking.unpark()
    with elected(settings.address) as seat:
        on_elected()
        _Keeper(source, settings.address, seat, holdings).run()


class _Keeper:
    def __init__(
        self, source: config.Source, address: Address, seat: Seat, holdings: handover.Holdings
    ) -> None:
        self._source = source
        self._address = address
        self._seat = seat
        self._holdings = holdings
        self._restarts = 0
        self._has_served = False
        self._stopping = self._reload_wanted = False
        self._wakeups, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def run(self) -> None:
        failures = 0
        while not self._stopping:
            began = time.monotonic()
            status = self._run_server()
            if self._stopping or status == EXIT_IDLE:
                break
            if status and not self._has_served and not self._holdings.entries:
                raise CannotStart(f"the server did not start ({_describe(status)})")
            self._restarts += 1
            stable = not status or time.monotonic() - began > _STABLE_SECONDS
            failures = 0 if stable else failures + 1
            if status == EXIT_CANNOT_START or failures > _LOOP_AFTER:
                self._pause(status, failures)
            elif status:
                log.warning("the server ended (%s); starting another", _describe(status))
        systemd.notify("STOPPING=1")
        if systemd.supervising():
            parking.park(self._holdings.changes())
        log.info("stopped; holders keep their memory")

    def _pause(self, status: int, failures: int) -> None:
        pause = min(0.05 * 2 ** min(failures, 10), _MAX_PAUSE)
        report = (
            f"the server keeps failing ({_describe(status)}); all {len(self._holdings.entries)} "
            f"records are kept, next try in {pause:.1f} s"
        )
        log.error("%s", report)
        # Ready, because systemd would stop a unit that never is, and drop the descriptors.
        systemd.notify("READY=1", f"STATUS={report}", "WATCHDOG=1")
        self._wait(None, pause)
        if self._reload_wanted:
            self._reload()

    def _run_server(self) -> int:
        """Returns its exit status, 0 if it was told to stop."""
        channel, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with channel:
            with far_end:
                far_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
                listener, address = self._seat.listener.fileno(), str(self._address)
                launch = Launch(self._source, address, listener, far_end.fileno(), self._restarts)
                inherited = [*self._seat.descriptors, far_end.fileno()]
                try:
                    server = subprocess.Popen(launch.command(), pass_fds=inherited)
                except OSError as error:
                    log.error("cannot start a server: %s", error)
                    return EXIT_CANNOT_START
            channel.settimeout(_CHECK_SECONDS)
            try:
                handover.send(channel, self._holdings.changes())
            except OSError as error:
                log.debug("the server did not take the records: %s", error)
                server.kill()
            channel.setblocking(False)
            self._follow(server, channel)
        return server.wait()

    def _follow(self, server: "subprocess.Popen[bytes]", channel: socket.socket) -> None:
        """Take in the server's records until it has gone and the last of them is read."""
        watchdog = systemd.watchdog_seconds() or math.inf
        kill_at = time.monotonic() + watchdog / 2
        serving = told_to_stop = False
        while True:
            self._wait(channel, kill_at - time.monotonic())
            with contextlib.suppress(BlockingIOError):
                while batch := self._holdings.receive(channel):
                    if batch.alive and not told_to_stop:
                        kill_at = time.monotonic() + watchdog / 2
                        self._report_alive(first=not serving)
                        serving = True
                return
            if time.monotonic() >= kill_at:
                # Sooner than systemd's watchdog would, since that ends the keeper too.
                log.error("the server (pid %d) does not respond; killing it", server.pid)
                server.kill()
                kill_at = math.inf
                systemd.notify("WATCHDOG=1")
            wanted = self._reload_wanted and serving
            if not told_to_stop and (self._stopping or (wanted and self._reload())):
                server.terminate()
                told_to_stop, kill_at = True, time.monotonic() + _STOP_SECONDS
            time.sleep(_GATHER_SECONDS)

    def _report_alive(self, first: bool) -> None:
        if not self._has_served:
            parking.release()
        self._has_served = True
        systemd.notify("WATCHDOG=1", *(("READY=1", f"STATUS=serving {self._address}") * first))

    def _reload(self) -> bool:
        """Adopt the file as it now is, if the code now installed accepts it."""
        self._reload_wanted = False
        systemd.notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            source = self._source.reread()
            command = Launch(source, str(self._address)).command()
            check = subprocess.run(command, capture_output=True, text=True, timeout=_CHECK_SECONDS)
            if check.returncode:
                raise CannotStart(check.stderr.strip().rpartition("\n")[2])
        except (CannotStart, OSError, subprocess.TimeoutExpired) as error:
            log.error("reload refused, nothing changed: %s", error)
            systemd.notify("READY=1", f"STATUS=reload refused: {error}")
            return False
        log.info("reloading")
        self._source = source
        return True

    def _wait(self, channel: socket.socket | None, seconds: float) -> None:
        """Until the channel has input, a signal arrives or the time is up."""
        ready = select.poll()
        for source in filter(None, (channel, self._wakeups)):
            ready.register(source, select.POLLIN)
        events = ready.poll(None if seconds == math.inf else max(seconds, 0) * 1000)
        if self._wakeups.fileno() in dict(events):
            self._wakeups.recv(4096)

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGHUP:
            self._reload_wanted = True
        else:
            self._stopping = True


def _describe(status: int) -> str:
    return signal.strsignal(-status) or "signal" if status < 0 else f"exit status {status}"
