"""Holds a copy of every entry and descriptor, and starts a new server when one ends."""

import contextlib
import dataclasses
import logging
import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from subprocess import DEVNULL, Popen, TimeoutExpired

from shmd.daemon import config, logs
from shmd.daemon.election import elected
from shmd.daemon.errors import CannotStart
from shmd.daemon.persistence import handover, systemd
from shmd.daemon.persistence.launch import EXIT_CANNOT_START, EXIT_IDLE, Launch, raise_file_limit
from shmd_protos.system import memfd

log = logging.getLogger(__name__)

_STOP_SECONDS = 5.0
# How long a server may take to start under a watchdog. Killing a slow one would not speed it up.
_START_SECONDS = 300.0
# A server that lasts less than this long counts towards a crash loop.
_STABLE_SECONDS = 1.0
_LOOP_AFTER = 3
_MAX_PAUSE = 5.0
# A daemon that a client started has no operator to mend it, and it blocks the address at which the
# next client would start one that works. Long enough for a `pip install` to finish.
_GIVE_UP_SECONDS = 60.0
# Waking for every entry would take a core from the very call that the server is answering.
_GATHER_SECONDS = 0.005
_POLL_SECONDS = 0.01
_LOAD_SECONDS = 20.0


def serve(source: config.Source, on_elected: Callable[[], None] = lambda: None) -> None:
    """Run a daemon until SIGTERM or SIGINT. Raises CannotStart."""
    source, refusal = _first_source(source)
    settings = config.resolve(source)
    logs.set_up(settings.log_level)
    if refusal:
        log.error("%s", refusal)
    raise_file_limit()
    # Both are inherited from any client that starts us. Ignoring SIGCHLD would hide exit statuses.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    holdings = systemd.load_entries()
    with elected(settings.address) as listening:
        on_elected()
        _adopt(source)  # standard error may be another file now
        launch = Launch(source, str(settings.address), listening[0])
        keeper = _Keeper(launch, listening, holdings, refusal)
        try:
            keeper.run()
        finally:
            keeper.end_check()


def _adopt(source: config.Source) -> None:
    """Nobody looks after the log of a daemon that a client started, so that one is bounded."""
    # After a reload, the file may name things that only the code now installed knows.
    with contextlib.suppress(CannotStart):
        logs.set_up(config.resolve(source).log_level, bounded=source.idle_exit is not None)
    systemd.save_settings(source.text)


def _describe_exit(status: int) -> str:
    return signal.strsignal(-status) or "signal" if status < 0 else f"exit status {status}"


def _first_source(source: config.Source) -> tuple[config.Source, str]:
    """At a restart, a bad file must not cut off running jobs. Also returns what was wrong."""
    earlier = systemd.load_settings()
    try:
        current = source.reread()
        config.resolve(current)
    except CannotStart as error:
        if earlier is None:
            raise
        return dataclasses.replace(source, text=earlier), f"using the earlier settings: {error}"
    return current, ""


class _ConfigCheck:
    """Starts a server that only loads, to learn whether the installed code accepts some settings.

    It runs beside its caller. A keeper that waited for it would stall the real server.
    """

    def __init__(self, source: config.Source, address: str) -> None:
        self.source = source
        self._deadline = time.monotonic() + _LOAD_SECONDS
        self._output = open(memfd.create("shmd-config-check"), "rb")  # noqa: SIM115
        self._process = Launch(source, address).start(stdout=DEVNULL, stderr=self._output)

    def has_passed(self) -> bool:
        """False while it runs. Raises CannotStart once it has failed."""
        status = self._process.poll()
        if status is None and time.monotonic() > self._deadline:
            raise CannotStart(f"the check did not finish in {_LOAD_SECONDS:.0f} s")
        if status:
            self._output.seek(0)
            reason = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            reason = reason.removeprefix("shmd: ")
            raise CannotStart(reason or f"the check ended ({_describe_exit(status)})")
        return status == 0

    def close(self) -> None:
        self._output.close()
        self._process.kill()
        # One that is stuck in a dead file system cannot even be killed.
        with contextlib.suppress(TimeoutExpired):
            self._process.wait(1)


def check_config(source: config.Source) -> None:
    """Raises CannotStart unless the code now installed accepts the settings."""
    with contextlib.closing(_ConfigCheck(source, str(config.resolve(source).address))) as running:
        while not running.has_passed():
            time.sleep(_POLL_SECONDS)


class _Keeper:
    def __init__(
        self, launch: Launch, listening: Sequence[int], holdings: handover.Holdings, refusal: str
    ) -> None:
        self._launch, self._listening, self._holdings = launch, listening, holdings
        # Why the file is not the one in use, for `systemctl status`.
        self._refusal = refusal
        # Whether systemd lacks a current copy of the holdings.
        self._unsaved = False
        self._watchdog = systemd.watchdog_seconds() or math.inf
        self._next_ping = 0.0
        # Whether the latest server got as far as serving.
        self._serving = False
        self._stopping = self._reload_wanted = False
        self._check: _ConfigCheck | None = None
        self._wakeups, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def run(self) -> None:
        crashes = failed_starts = 0
        last_served, has_served = time.monotonic(), False
        while not self._stopping:
            began, self._serving = time.monotonic(), False
            status = self._run_server()
            # A server that exits with 0 has left its own copy with systemd.
            if self._unsaved and (not status or systemd.save_entries(self._holdings.changes())):
                self._unsaved = False
            if self._stopping or status == EXIT_IDLE:
                break
            has_served |= self._serving
            if status and not has_served and not self._holdings.entries:
                raise CannotStart(f"the server did not start ({_describe_exit(status)})")
            self._launch.restarts += 1
            now = time.monotonic()
            crashes = crashes + 1 if status and now - began <= _STABLE_SECONDS else 0
            failed_starts = failed_starts + 1 if status and not self._serving else 0
            if not failed_starts:
                last_served = now
            elif failed_starts > _LOOP_AFTER:
                self._give_up_if_unattended(now - last_served)
            if status == EXIT_CANNOT_START or failed_starts > _LOOP_AFTER:
                self._report_loop(status, min(0.05 * 2 ** min(failed_starts, 10), _MAX_PAUSE))
            elif crashes > _LOOP_AFTER:
                self._report_loop(status, 0)  # no pause, as each answers clients until it dies
            elif status:
                log.warning("the server ended (%s); starting another", _describe_exit(status))
        systemd.notify("STOPPING=1")
        log.info("stopped; holders keep their memory")

    def end_check(self) -> None:
        if self._check:
            self._check.close()
            self._check = None

    def _give_up_if_unattended(self, failing_for: float) -> None:
        idle_exit = self._launch.source.idle_exit
        if idle_exit is not None and failing_for > min(idle_exit, _GIVE_UP_SECONDS):
            raise CannotStart(
                f"no server has started for {failing_for:.0f} s, so this daemon makes way for the "
                "next that a client starts. Names are forgotten; holders keep their memory."
            )

    def _report_loop(self, status: int, pause: float) -> None:
        report = (
            f"the server keeps failing ({_describe_exit(status)}); all "
            f"{len(self._holdings.entries)} entries are kept, next try in {pause:.1f} s"
        )
        log.error("%s", report)
        # Ready, because systemd refuses to reload a unit that is not, and a reload is the remedy.
        systemd.notify("READY=1", f"STATUS={report}")
        self._wait(None, pause)
        while not (self._stopping or self._reload()) and self._check:
            self._wait(None, _POLL_SECONDS)

    def _run_server(self) -> int:
        """Returns its exit status, 0 if it was told to stop."""
        if not self._check:
            # As a container's first process, the keeper inherits the children of dead servers.
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        channel, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with channel:
            with far_end:
                far_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
                self._launch.channel = far_end.fileno()
                self._launch.dropped_lines = logs.stream.dropped
                try:
                    server = self._launch.start(pass_fds=[*self._listening, far_end.fileno()])
                except CannotStart as error:
                    log.error("%s", error)
                    return EXIT_CANNOT_START
            channel.setblocking(False)
            # On a thread, since a server reads nothing until it has loaded. It sends nothing until
            # it has read everything, so the holdings do not change meanwhile.
            sender = threading.Thread(target=self._hand_over, args=(server, channel), daemon=True)
            sender.start()
            self._follow(server, channel)
            sender.join()
        return server.wait()

    def _hand_over(self, server: Popen[bytes], channel: socket.socket) -> None:
        try:
            with channel.dup() as sending:
                # With a timeout, each send waits until the buffer is three quarters empty. A
                # blocking one would fill it, and queued descriptors count against our limit.
                sending.settimeout(_START_SECONDS)
                handover.send(sending, self._holdings.changes())
        except ConnectionError:
            pass  # it is ending, and its own exit status says why
        except OSError as error:
            log.error("cannot hand the entries to the server: %s", error)
            server.kill()

    def _follow(self, server: Popen[bytes], channel: socket.socket) -> None:
        """Take in the server's entries until it has gone and the last of them is read."""
        kill_at = time.monotonic() + max(self._watchdog, _START_SECONDS)
        told_to_stop = False
        while True:
            self._wait(channel, kill_at - time.monotonic())
            with contextlib.suppress(BlockingIOError):
                while batch := self._holdings.receive(channel):
                    self._unsaved = True
                    self._ping()
                    if batch.alive and not told_to_stop:
                        kill_at = time.monotonic() + self._watchdog
                        if not self._serving:
                            self._serving = True
                            self._report_ready()
                return
            if time.monotonic() >= kill_at:
                log.error("the server (pid %d) does not respond; killing it", server.pid)
                server.kill()
                kill_at = math.inf
            if not told_to_stop and (self._stopping or (self._serving and self._reload())):
                server.terminate()
                told_to_stop, kill_at = True, time.monotonic() + _STOP_SECONDS
            time.sleep(_GATHER_SECONDS)

    def _report_ready(self) -> None:
        remark = self._refusal and f"; {self._refusal}"
        systemd.notify("READY=1", f"STATUS=serving {self._launch.address}{remark}")

    def _ping(self) -> None:
        """systemd watches the keeper, and the keeper the server."""
        if self._watchdog < math.inf and time.monotonic() >= self._next_ping:
            systemd.notify("WATCHDOG=1")
            self._next_ping = time.monotonic() + self._watchdog / 8

    def _reload(self) -> bool:
        """Takes any reload a step on. True once the file is adopted, after its check has passed."""
        try:
            if self._reload_wanted and not self._check:
                self._reload_wanted = False
                systemd.notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
                self._check = _ConfigCheck(self._launch.source.reread(), self._launch.address)
            if not (self._check and self._check.has_passed()):
                return False
        except (CannotStart, OSError) as error:
            self.end_check()
            self._refusal = f"reload refused, nothing changed: {error}"
            log.error("%s", self._refusal)
            self._report_ready()
            return False
        log.info("reloading")
        self._launch.source, self._refusal = self._check.source, ""
        self.end_check()
        _adopt(self._launch.source)
        return True

    def _wait(self, channel: socket.socket | None, seconds: float) -> None:
        """Until the channel has input, a signal arrives, the time is up or other work is due."""
        self._ping()
        reloading = self._check or self._reload_wanted
        seconds = min(seconds, _POLL_SECONDS if reloading else self._watchdog / 4)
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
