"""Gets an answer from one daemon, across its restarts and pauses. The calls are in link.py.

A try can fail in two ways. If its connection is refused or broken, the server is being replaced,
and since every request is safe to repeat, it is sent again. If the daemon takes the connection and
says nothing, it is stopped or stuck. Either way the call ends when its patience has run out.
"""

import _thread
import contextlib
import contextvars
import errno
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, ClassVar, TypeVar

from google.protobuf.message import Message

from shmd_client.link import discovery
from shmd_client.link.presence import Presence, describe_this_process
from shmd_client.link.rpc import FIRST_CHECK, GrpcConnection
from shmd_client.link.sockets import DescriptorConnection, Silence, Socket, Use, ignore_reply
from shmd_client.process import clock, greenlets
from shmd_client.process.clock import Deadline
from shmd_client.process.interrupts import if_free, ignoring_os_errors
from shmd_protos import errors
from shmd_protos.address import Address
from shmd_protos.framing import parse_reply
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")
M = TypeVar("M", bound=Message)
S = TypeVar("S", bound=Socket)
Opener = Callable[[], BinaryIO]

# How many seconds the daemon may take to answer. Each `patience` below is such a length of time.
PATIENCE = 8.0
# The least that a caller's timeout cuts that down to, since a busy node is no stopped daemon. It is
# also all that an address gets where no daemon has ever answered, which is probably a wrong one.
_SHORT_PATIENCE = 2.0
# For calls that must not hold up an exit or a Ctrl-C.
_EXIT_PATIENCE = 1.0
# For a look at the daemon in the middle of work that does not need it.
_PROBE_PATIENCE = 0.25
# A timeout up to this only asks not to wait for a name, and does not hurry the daemon.
_NO_WAIT = 1e-3

_MAX_IDLE = 4
# How often in a row the thread that reports abandoned requests may find no daemon before it ends.
_REPORT_TRIES = 10
# How a connection ends when its server is being replaced.
_BROKEN = (ConnectionResetError, BrokenPipeError)

# The user's timeout, during a call that waits for no name. It bounds only the daemon's silence.
call_timeout = contextvars.ContextVar("call_timeout", default=0.0)


class SilentPastTimeout(errors.DaemonUnavailable, errors.Timeout):
    """A Timeout too, so that a loop that polls with a short one outlasts a short pause."""


class Session:
    """Every call has a connection to itself, so that one that waits blocks no other thread."""

    # Called with a link whose daemon has turned out to be a new one that knows nothing of the old.
    on_new_daemon: ClassVar[list[Callable[[Any], None]]] = []

    def __init__(self, address: Address) -> None:
        self.address = address
        self.may_start = False
        # Changes when the daemon restarts with its names lost. A forked child compares it with the
        # daemon's to learn whether the handles that it inherited are stale.
        self.daemon_id: int | None = None
        self._reset()

    def _reset(self) -> None:
        self._presence: Presence | None = None
        # Which presence took the place of the one with each token. The first is under "".
        self._successors: dict[str, Presence] = {}
        # Not gevent's lock, which a handler in its hub could not wait for.
        self._hello_lock = _thread.RLock()
        self._idle_grpc: list[GrpcConnection] = []
        self._idle_descriptor: list[DescriptorConnection] = []
        # The ids of requests that this process has given up, of which the daemon has yet to hear.
        self._abandoned: list[str] = []
        # Held by the thread that reports them.
        self._reporting = greenlets.thread_lock()
        self._next_probe = Deadline(0)
        # Until it expires, or the next hello, silence is that of a server which has yet to start.
        self._restart = Deadline(0)

    # The ways to send a request.

    def _exchange(
        self, request: wire.DescriptorRequest, use: Use[T], timeout: float = 0, patience: float = 0
    ) -> T:
        """A call on the descriptor socket. `timeout` is that of the user's call, if it has one."""

        def attempt(patience: float) -> T:
            connection = self._descriptor_connection(patience)
            try:
                return connection.exchange(request, use, patience)
            finally:
                _put_back(self._idle_descriptor, connection)

        return self._retry(attempt, patience or PATIENCE, timeout)

    def _exchange_with_files(
        self, request: wire.DescriptorRequest, files: Sequence[Opener], use: Use[T]
    ) -> T | None:
        """Sends the request again with each file that the daemon asks for. None if too few."""

        def unless_asked(reply: wire.DescriptorReply, descriptors: list[int]) -> list[T]:
            return [] if reply.wants_file else [use(reply, descriptors)]

        def attempt(patience: float) -> T | None:
            connection, unsent = self._descriptor_connection(patience), list(files)
            try:
                got = connection.exchange(request, unless_asked, patience)
                while unsent and not got:
                    with unsent.pop(0)() as file:
                        got = connection.exchange(request, unless_asked, patience, [file.fileno()])
                return got.pop() if got else None
            finally:
                _put_back(self._idle_descriptor, connection)

        return self._retry(attempt, PATIENCE)

    def _call(self, method: str, request: Message, reply: type[M]) -> M:
        """A gRPC call that the daemon answers at once."""
        attempt = functools.partial(self._call_once, method, request)
        return parse_reply(reply, self._retry(attempt, PATIENCE))

    def _call_once(self, method: str, request: Message, patience: float) -> bytes:
        if not (self._idle_grpc and self._presence):
            # The descriptor socket first: it is the one that elects, and that outlives a restart.
            self._greet(patience)
        token, connection = self.presence.token, self._grpc_connection()
        try:
            return connection.call(method, request.SerializeToString(), token, patience)
        finally:
            _put_back(self._idle_grpc, connection)

    def _submit(
        self, submission: pb.Submission, use: Use[T], remind: Callable[[], object] | None = None
    ) -> T:
        """A gRPC call that may wait for a name, and is answered on the descriptor socket."""
        request = submission.acquire
        waits = request.wait, request.wait_filling
        deadline = Deadline(request.wait or call_timeout.get())

        def check() -> float:
            left = deadline.seconds - deadline.spent
            # A wait that has outlived its timeout is for a live init, and is in no hurry.
            hurried = deadline.seconds > _NO_WAIT and left > -_SHORT_PATIENCE
            self._ping(_patience_for(left) if hurried else PATIENCE)
            if remind:
                remind()
            # A long wait checks less often, since a daemon may have thousands of them.
            left = deadline.seconds - deadline.spent if hurried else math.inf
            return max(min(deadline.spent / 4, PATIENCE / 2, left), FIRST_CHECK)

        def attempt(patience: float) -> T:
            # This may wait for a restart, so what is left of the waits is worked out after it.
            answers, patience = self._descriptor_connection(patience), PATIENCE
            try:
                if any(waits):
                    # Never down to 0, which would turn a Timeout into a NotFound.
                    left = [wait and max(wait - deadline.spent, _NO_WAIT) for wait in waits]
                    request.wait, request.wait_filling = map(clock.real, left)
                    patience += max(left)
                submission.reply_to = answers.welcome.reply_to
                connection = self._grpc_connection()
                try:
                    connection.submit(submission.SerializeToString(), answers, patience, check)
                finally:
                    _put_back(self._idle_grpc, connection)
                return answers.receive(use)
            finally:
                _put_back(self._idle_descriptor, answers)

        return self._retry(attempt, PATIENCE, waits[0], waits=True)

    def _ping(self, patience: float) -> None:
        """Raises Silence unless the server answers something, if only a refusal.

        An HTTP/2 PING would not do: grpcio's own threads answer it while the server is stuck.
        """
        presence = self._presence
        hello = wire.DescriptorRequest(hello=wire.Hello(token=presence.token if presence else "-"))
        # If the server has gone, the connection of the waiting call says so too.
        with ignoring_os_errors(errors.ShmdError):
            try:
                with contextlib.closing(DescriptorConnection(self.address)) as connection:
                    connection.exchange(hello, ignore_reply, patience)
            except BlockingIOError:
                raise Silence from None  # so many connections wait that the kernel takes no more

    def _retry(
        self,
        attempt: Callable[[float], T],
        patience: float,
        timeout: float = 0,
        waits: bool = False,
    ) -> T:
        """`timeout` is the user's. With `waits`, the daemon may take that long to answer."""
        deadline, first = Deadline(timeout), patience
        limit = timeout or call_timeout.get()
        # A daemon that is starting or restarting gets its full time, whatever the timeout.
        if _NO_WAIT < limit < patience and (self._presence or not self.may_start):
            restart = self._restart.seconds - self._restart.spent
            first = min(_patience_for(max(limit, restart)), patience)
        # `used` is how much of the patience has gone, and `tried` when the last try began.
        left, used, tried, pause = first, 0.0, 0.0, 0.0
        while True:
            try:
                if self._abandoned:
                    self._send_abandoned(left)
                return attempt(left)
            except Silence:
                raise self._silent(deadline) from None
            except TimeoutError:
                raise  # the daemon's, or from the caller's alarm: our sockets have no timeouts
            except OSError as error:
                if isinstance(error, errors.ShmdError) and error.code != errors.UnknownToken.code:
                    raise
                # A copy with no traceback, whose frames would keep our callers' tensors in a cycle.
                failure = type(error)(*error.args)
            self._start_afresh(failure)
            discovery.raise_if_permanent(failure, self.address)
            took = deadline.spent - tried
            # No one try counts for much: this process may have been stopped during it.
            used += min(took, patience / 5)
            # A try that lasted was waiting on a live server, so this outage is a new one. A short
            # one may have waited for a server to start, and counts only within the user's timeout.
            lasted = took - pause > (patience / 2 if deadline.expired else 0.1)
            if waits and lasted and isinstance(failure, ConnectionResetError):
                used = pause = 0.0
            expected = self.daemon_id is not None or self.may_start
            if failure.errno == errno.EAGAIN:  # its backlog is full
                if used > first:
                    raise self._silent(deadline) from failure
            elif used > (patience if expected else min(patience, _SHORT_PATIENCE)):
                raise discovery.no_answer(self.address, failure) from failure
            if self.may_start and patience > _EXIT_PATIENCE:
                # With many ranks starting at once this takes a while, which is not the daemon's
                # fault. It counts a little, in case the daemon keeps dying.
                used += min(discovery.start_if_absent(self.address), patience / 10)
            tried, left = deadline.spent, max(patience - used, patience / 5)
            greenlets.sleep(clock.real(pause))
            pause = min(2 * pause + 0.002, 0.05)

    def _silent(self, deadline: Deadline | None = None) -> errors.DaemonUnavailable:
        late = deadline and deadline.seconds > _NO_WAIT and deadline.expired
        return errors.with_remedy(
            SilentPastTimeout if late else errors.DaemonUnavailable,
            f"the daemon at {self.address} takes connections but does not answer",
            "It may be stopped, or failing to start: see its log.",
        )

    # Requests that their callers have given up.

    def abandon(self, request_id: str, *, at_once: bool = True) -> None:
        """Give up what a request got or may yet get. If the daemon is silent, do so later."""
        self._abandoned.append(request_id)
        try:
            # Not if that has just failed, or an item would cost a wait for each of its tensors.
            if at_once and not self._reporting.locked():
                with contextlib.suppress(errors.ShmdError):
                    self._retry(self._send_abandoned, _EXIT_PATIENCE)
        finally:
            if self._abandoned and not self._reporting.locked():
                # No thread starts at exit, which gives everything up anyway.
                with contextlib.suppress(RuntimeError):
                    # Not Thread.start, which would switch greenlets where gevent's hub may not.
                    greenlets.start_thread(self._report_later, ())

    def report_abandoned(self, timeout: float = 0.0) -> None:
        """Every call starts with this. If it fails here, it has nothing of its own to give up."""
        if self._abandoned:
            self._retry(self._send_abandoned, PATIENCE, timeout)

    def _report_later(self) -> None:
        """This process may make no further call, while others wait for a name that it claimed.

        A stopped daemon is awaited on one connection, where trying again would fill its backlog.
        If there is no daemon this ends, and leaves the list to the next call.
        """
        failures, reporting = 0, self._reporting  # `_reset` replaces it
        while self._abandoned and failures < _REPORT_TRIES and reporting.acquire(False):
            try:
                greenlets.sleep(clock.real(_EXIT_PATIENCE))
                self._send_abandoned(math.inf)
                failures = 0
            except (OSError, errors.ShmdError) as error:
                self._start_afresh(error)
                failures += 1
            finally:
                reporting.release()

    def _send_abandoned(self, patience: float) -> None:
        # Each stays listed until it is done, so that no thread's next call can overtake it.
        for request_id in list(self._abandoned):
            self._call_once("Remove", pb.RemoveRequest(abandon=request_id), patience)
            with contextlib.suppress(ValueError):
                self._abandoned.remove(request_id)

    # Connecting, and saying hello and goodbye.

    @property
    def presence(self) -> Presence:
        """Says hello if this process has not yet."""
        while not (presence := self._presence):
            self._retry(self._greet, PATIENCE)
        return presence

    def presence_if_prompt(self) -> Presence | None:
        """For work that can do without a daemon that is stopped or gone."""
        if not self._presence:
            self.notice_replacement()
        return self._presence

    def notice_replacement(self) -> None:
        """Update `daemon_id` if a daemon answers. It makes no call while the server is the same."""
        if connection := _take(self._idle_descriptor):
            if not connection.has_input():
                _put_back(self._idle_descriptor, connection)
                return
            connection.close()
            self._start_afresh(ConnectionResetError())
        if self._next_probe.expired:
            try:
                with ignoring_os_errors(errors.ShmdError):
                    self._greet(_PROBE_PATIENCE)
            except Silence:
                self._next_probe = Deadline(PATIENCE)

    def _identify(self) -> None:
        """Bring `daemon_id` up to date, but neither start a daemon nor wait for one to appear."""
        self.close_idle()
        with ignoring_os_errors(errors.ShmdError):
            for _ in range(3):
                with contextlib.suppress(*_BROKEN):
                    return self._greet(PATIENCE)

    def say_goodbye(self) -> None:
        """Tell the daemon that this process's end, however it comes, is no crash."""
        if self._presence:
            with contextlib.suppress(errors.ShmdError):
                self._exchange(_goodbye(), ignore_reply, patience=_EXIT_PATIENCE)
            self.close_idle()

    def close_idle(self) -> None:
        while connection := _take(self._idle_grpc) or _take(self._idle_descriptor):
            connection.close()

    def _start_afresh(self, failure: Exception) -> None:
        """With no broken connection left to tell them, later calls must still know of a restart."""
        if isinstance(failure, _BROKEN):
            self._restart = Deadline(PATIENCE)
        self.close_idle()

    def _greet(self, patience: float) -> None:
        _put_back(self._idle_descriptor, self._descriptor_connection(patience))

    def _grpc_connection(self) -> GrpcConnection:
        return _take(self._idle_grpc) or self._trusted(GrpcConnection(self.address))

    def _descriptor_connection(self, patience: float) -> DescriptorConnection:
        while connection := _take(self._idle_descriptor):
            if self._presence and connection.welcome.token == self._presence.token:
                return connection
            connection.close()
        connection = self._trusted(DescriptorConnection(self.address))
        try:
            while not connection.welcome.token:
                self._hello(connection, patience)
        except BaseException:
            connection.close()
            raise
        self._restart = Deadline(0)
        return connection

    def _hello(self, connection: DescriptorConnection, patience: float) -> None:
        if former := self._presence:
            with contextlib.suppress(errors.UnknownToken):
                again = wire.DescriptorRequest(hello=wire.Hello(token=former.token))
                connection.welcome = connection.exchange(again, self._welcome_of, patience)
                return
        introduce = functools.partial(self._introduce, connection, former, patience)
        # The lock only saves work. Threads must not queue on it behind a silent daemon.
        if not if_free(self._hello_lock, introduce, clock.real(_PROBE_PATIENCE)):
            introduce()

    def _introduce(
        self, connection: DescriptorConnection, former: Presence | None, patience: float
    ) -> None:
        """Become a new client. If another thread or a signal handler is first, its hello counts."""
        if self._presence is not former:
            return
        welcome, offered = connection.exchange(
            wire.DescriptorRequest(hello=wire.Hello(description=describe_this_process())),
            lambda *answer: (self._welcome_of(*answer), Presence.take(*answer)),
            patience,
        )
        presence = self._successors.setdefault(former.token if former else "", offered)
        known = self.daemon_id
        self.daemon_id, self._presence = presence.daemon_id, presence
        if presence is offered:
            connection.welcome = welcome
        else:
            try:
                connection.exchange(_goodbye(), ignore_reply, patience)
            finally:
                offered.drop()
        if known not in (None, presence.daemon_id):
            for callback in self.on_new_daemon:
                callback(self)

    def _welcome_of(self, reply: wire.DescriptorReply, descriptors: list[int]) -> wire.Welcome:
        if not reply.welcome.reply_to:
            problem = f"the daemon at {self.address} is older than 0.3.0, which this client needs"
            raise errors.with_remedy(errors.DaemonUnavailable, problem, "Upgrade and restart it.")
        return reply.welcome

    def _trusted(self, connection: S) -> S:
        """Any user can bind an abstract name, and would then be handed our tensors."""
        foreign = self.address.abstract and connection.peer_uid != os.geteuid()
        # Root may look into another user's daemon, by giving its address.
        if foreign and (os.geteuid() or self.address == Address.of_this_user()):
            connection.close()
            raise errors.with_remedy(
                errors.PermissionDenied,
                f"{self.address} is held by uid {connection.peer_uid}, not by you",
                "Run `shmd serve --socket-dir DIR --metrics off` and set SHMD_ADDRESS=DIR.",
            )
        return connection


def _goodbye() -> wire.DescriptorRequest:
    return wire.DescriptorRequest(goodbye=wire.Goodbye())


def _patience_for(seconds_left: float) -> float:
    return min(max(seconds_left, _SHORT_PATIENCE), PATIENCE)


def _take(idle: list[T]) -> T | None:
    try:
        return idle.pop()
    except IndexError:
        return None


def _put_back(idle: list[S], connection: S) -> None:
    if not connection.busy and len(idle) < _MAX_IDLE:
        idle.append(connection)
    else:
        connection.close()
