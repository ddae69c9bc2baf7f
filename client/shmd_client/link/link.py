"""Calls to one daemon: connecting, saying hello and goodbye, and retrying across its restarts."""

import _thread
import contextlib
import contextvars
import errno
import functools
import math
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from shmd_client import process
from shmd_client.link.discovery import find_daemon, nobody_listens, start_daemon
from shmd_client.link.presence import Presence, describe_this_process
from shmd_client.link.rpc import FIRST_CHECK, Check, GrpcConnection
from shmd_client.link.sockets import Descriptor, DescriptorConnection, Silence, Socket, Use
from shmd_client.process import greenlets
from shmd_client.process.interrupts import if_free
from shmd_protos import errors
from shmd_protos.address import SYSTEM_FOLDER, Address
from shmd_protos.framing import parse_reply
from shmd_protos.system import confinement
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
M = TypeVar("M", bound=Message)
S = TypeVar("S", bound=Socket)

# How many seconds the daemon may take to answer. Each `patience` below is such a length of time.
PATIENCE = 8.0
# The least that a caller's timeout cuts that down to: a busy node is no stopped daemon.
_LEAST_PATIENCE = 2.0
# A timeout below this asks for no wait for the name. It says nothing about the daemon.
_NO_WAIT = 1e-3
# The longest that a waiting call goes without asking whether the daemon still answers.
_CHECK_EVERY = 4.0
# For a daemon that this process has never reached: likelier a wrong address than a restart.
_FIRST_PATIENCE = 2.0
# For calls that must not hold up an exit or a Ctrl-C.
_BRIEF = 1.0
# For a look at the daemon in the middle of other work, and the pause after one that it ignored.
_GLANCE, _AFTER_SILENCE = 0.25, 10.0
_MAX_IDLE = 4
# How often in a row the thread that reports abandoned requests may find no daemon before it ends.
_PURSUITS = 10
# How a connection ends when its server is being replaced.
_BROKEN = (ConnectionResetError, BrokenPipeError)

_links: dict[Address, "Link"] = {}
# Called with a link whose daemon has turned out to be a new one that knows nothing of the old.
on_new_daemon: list[Callable[["Link"], None]] = []
# The user's timeout, during a call that waits for no name. It bounds only the daemon's silence.
call_timeout = contextvars.ContextVar("call_timeout", default=0.0)


class SilentPastTimeout(errors.DaemonUnavailable, errors.Timeout):
    """A Timeout too, so that a loop that polls with a short one outlasts a short pause."""


def within_timeout(method: F) -> F:
    """Runs the method with its object's `timeout` as the `call_timeout`."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **keywords: Any) -> Any:
        token = call_timeout.set(self.timeout)
        try:
            return method(self, *args, **keywords)
        finally:
            call_timeout.reset(token)

    return cast(F, wrapper)


def new_id() -> str:
    return os.urandom(12).hex()


def link_to(address: Address, may_start: bool = False) -> "Link":
    link = _links.get(address) or _links.setdefault(address, Link(address))
    link.may_start |= may_start
    return link


def _unpickle(location: str, may_start: bool) -> "Link":
    return link_to(Address(location), may_start)


class Link:
    """Every call has a connection to itself, so that one that waits blocks no other thread."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.may_start = False
        # Changes when the daemon restarts with its names lost. A forked child compares it with the
        # daemon's to learn whether the handles that it inherited are stale.
        self.daemon_id: int | None = None
        # Whether the last name that this process was prepared to create was indeed absent.
        self.expects_absent = False
        self._reset()

    def _reset(self) -> None:
        self._presence: Presence | None = None
        # Which presence took the place of the one with each token. The first is under "".
        self._successors: dict[str, Presence] = {}
        # A thread's greenlets all get in. One of gevent's could not be waited for in its hub.
        self._hello_lock = _thread.RLock()
        self._idle_grpc: list[GrpcConnection] = []
        self._idle_descriptor: list[DescriptorConnection] = []
        # The ids of requests that this process has given up, of which the daemon has yet to hear.
        self._abandoned: list[str] = []
        self._pursuing = greenlets.thread_lock()
        self._silent_until = 0.0
        # Until then, or the next hello, silence is that of a server which has yet to start.
        self._restarting_until = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self.address.location, self.may_start)

    @property
    def presence(self) -> Presence:
        """Says hello if this process has not yet."""
        while not (presence := self._presence):
            self._retry(self._greet, PATIENCE)
        return presence

    def open(self, wanted: pb.AcquireRequest, readonly: bool, use: Use[T]) -> T:
        """Gets a name that is ready. It never waits or claims, but answers with no descriptors."""
        # Filled in place, here and below: keywords and nested messages cost several times as much.
        request = wire.DescriptorRequest()
        call = request.open
        call.acquire.CopyFrom(wanted)
        call.readonly = readonly
        return self.exchange(request, use, timeout=wanted.wait)

    def acquire(
        self,
        wanted: pb.AcquireRequest,
        request_id: str,
        use: Use[T],
        *,
        readonly: bool = False,
        zeros: bool = False,
        ask_first: bool = False,
        cgroups: Sequence[int] = (),
        wait_filling: float | None = None,
        remind: Callable[[], object] | None = None,
    ) -> T:
        """Gets a name, waits for it or claims it. `remind` is called every few seconds of a wait.

        `wait_filling` takes the place of the one in `wanted`, which is left as it is.
        """
        submission = pb.Submission()
        call = submission.acquire
        call.CopyFrom(wanted)
        call.request_id, call.zeros, call.ask_first = request_id, zeros, ask_first
        if wait_filling is not None:
            call.wait_filling = wait_filling
        submission.readonly = readonly
        if cgroups:
            submission.cgroups.extend(cgroups)
        return self.submit(submission, use, remind)

    def allocate(
        self,
        spec: pb.Spec,
        request_id: str,
        use: Use[T],
        *,
        recycle: bool = False,
        parent: int = 0,
        generation: int = 0,
        ask_first: bool = False,
        cgroups: Sequence[int] = (),
    ) -> T:
        """Makes a segment with no name."""
        submission = pb.Submission()
        call = submission.allocate
        call.spec.CopyFrom(spec)
        call.request_id, call.recycle, call.ask_first = request_id, recycle, ask_first
        call.parent, call.generation = parent, generation
        if cgroups:
            submission.cgroups.extend(cgroups)
        return self.submit(submission, use)

    def reuse(self, spec: pb.Spec, use: Use[T]) -> T:
        """Makes a segment of this process's cached pages, or answers with no descriptors."""
        request = wire.DescriptorRequest()
        request.reuse.spec.CopyFrom(spec)
        return self.exchange(request, use)

    def redeem(
        self, segment: int, use: Use[T], ticket: str = "", readonly: bool = False, pin: bool = False
    ) -> T:
        """Gets a segment and ends its ticket. With no ticket, something else must be keeping it."""
        request = wire.DescriptorRequest()
        call = request.redeem
        call.segment, call.ticket, call.readonly, call.pin = segment, ticket, readonly, pin
        return self.exchange(request, use)

    def redeem_mapped(
        self, segment: int, ticket: str = "", readonly: bool = False, pin: bool = False
    ) -> None:
        """As `redeem`, for a segment that this process has mapped, and so needs no lease on."""
        request = wire.DescriptorRequest()
        call = request.redeem
        call.segment, call.ticket, call.readonly, call.pin = segment, ticket, readonly, pin
        call.mapped = True
        self.exchange(request, ignore_reply)

    def file_of(self, segment: int) -> Descriptor:
        """A writable lease on a CPU segment that something else is keeping. Close it."""
        return self.redeem(segment, lambda _, descriptors: Descriptor(descriptors[0]))

    def lend(self, segment: int, ticket: str, parent: int = 0) -> None:
        """Makes a ticket that holds the segment. It ends with the segment `parent`, if given."""
        request = wire.DescriptorRequest()
        call = request.lend
        call.segment, call.ticket, call.parent = segment, ticket, parent
        self.exchange(request, ignore_reply)

    def end_ticket(self, ticket: str) -> None:
        """As `abandon`, but it raises if the daemon cannot be told now."""
        self.call("Remove", pb.RemoveRequest(abandon=ticket), pb.RemoveReply)

    def publish_claim(self, segment: int, claim: str, request_id: str) -> None:
        """Points a claimed name at the segment. A repeat with the same id is harmless."""
        request = wire.DescriptorRequest()
        call = request.publish
        call.request_id, call.segment, call.claim = request_id, segment, claim
        self.exchange(request, ignore_reply)

    def publish_generation(self, segment: int, parent: int, generation: int, history: int) -> int:
        """Makes the segment a generation of `parent`, the next if 0. Returns its number."""
        request = wire.DescriptorRequest()
        call = request.publish
        call.request_id, call.segment, call.parent = new_id(), segment, parent
        call.generation, call.history = generation, history
        return self.exchange(request, lambda reply, _: reply.published.generation)

    def grow(self, segment: int, charged: int) -> None:
        """Raises a sparse segment's charge to so many bytes, which the caller may then back."""
        call = wire.Grow(segment=segment, charged=charged)
        self.exchange(wire.DescriptorRequest(grow=call), ignore_reply)

    def protect(self, segment: int, unevictable: bool = True) -> None:
        """Keeps a segment, and those that keep it, from being evicted, or allows that again."""
        call = wire.Protect(segment=segment, unevictable=unevictable)
        self.exchange(wire.DescriptorRequest(protect=call), ignore_reply)

    def trim(self) -> None:
        """Has the daemon free the pages that it has cached for this user."""
        self.exchange(wire.DescriptorRequest(trim=wire.Trim()), ignore_reply)

    def remove(
        self,
        name: str,
        *,
        missing_ok: bool = False,
        only_segment: int = 0,
        above: int | None = None,
        uid: int | None = None,
    ) -> bool:
        """Drops a name, or only its generations `above` a number. Returns whether it was there."""
        request = pb.RemoveRequest(
            request_id=new_id(),
            name=name,
            missing_ok=missing_ok,
            only_segment=only_segment,
            above=above,
            uid=uid,
        )
        return self.call("Remove", request, pb.RemoveReply).removed

    def status(self) -> pb.StatusReply:
        return self.call("Status", pb.StatusRequest(), pb.StatusReply)

    def entries(self, prefix: str = "") -> Iterator[pb.Entry]:
        """This user's segments, or for root everyone's. Unnamed ones match only the prefix ""."""
        request = pb.ListRequest(prefix=prefix)
        while True:
            reply = self.call("List", request, pb.ListReply)
            yield from reply.entries
            if not reply.next_page_token:
                return
            request.page_token = reply.next_page_token

    def call(self, method: str, request: Message, reply: type[M]) -> M:
        """A gRPC call that the daemon answers at once."""
        attempt = functools.partial(self._call, method, request.SerializeToString())
        return parse_reply(reply, self._retry(attempt, PATIENCE))

    def submit(
        self, submission: pb.Submission, use: Use[T], remind: Callable[[], object] | None = None
    ) -> T:
        """Acquire or Allocate, and Redeem. After a restart it waits for the rest of its time.

        `remind` is called every few seconds of a wait.
        """
        request = submission.acquire
        began, waits = time.monotonic(), (request.wait, request.wait_filling)

        def check() -> float:
            timeout = waits[0] or call_timeout.get()
            left = began + timeout - time.monotonic()
            # A wait that has outlived its timeout is for a live init, and is in no hurry.
            hurried = timeout > _NO_WAIT and left > -2 * FIRST_CHECK
            self._ping(_patience_for(left) if hurried else PATIENCE)
            if remind:
                remind()
            # Seldom in a long wait, of which a daemon may have thousands.
            spent = time.monotonic() - began
            pause = min(spent / 4, _CHECK_EVERY, timeout - spent if hurried else math.inf)
            return max(pause, FIRST_CHECK)

        def attempt(patience: float) -> T:
            # This waits for a restart, which must count as time spent.
            answers, patience = self._descriptor_connection(patience), PATIENCE
            try:
                if any(waits):
                    spent = time.monotonic() - began
                    # Never down to 0, which would turn a Timeout into a NotFound.
                    left = [wait and max(wait - spent, 1e-3) for wait in waits]
                    request.wait, request.wait_filling = left
                    patience += max(left)
                return self._submit(submission, answers, use, patience, check)
            finally:
                _put_back(self._idle_descriptor, answers)

        return self._retry(attempt, PATIENCE, waits[0], waits=True)

    def publish(self, request: pb.PublishRequest) -> int:
        """Returns the generation."""
        if not self._retry(self._greet, PATIENCE).reply_to:  # a daemon before 0.3.0
            return self.call("Publish", request, pb.PublishReply).generation
        call = wire.DescriptorRequest(publish=request)
        return self.exchange(call, lambda reply, _: reply.published.generation)

    def exchange(
        self,
        request: wire.DescriptorRequest,
        use: Use[T],
        patience: float = PATIENCE,
        timeout: float = 0.0,
    ) -> T:
        """`timeout` is that of the user's call, if it has one."""

        def attempt(patience: float) -> T:
            connection = self._descriptor_connection(patience)
            try:
                return connection.exchange(request, use, patience)
            finally:
                _put_back(self._idle_descriptor, connection)

        return self._retry(attempt, patience, timeout)

    def abandon(self, request_id: str, *, at_once: bool = True) -> None:
        """Give up what a request got or may yet get. If the daemon is silent, do so later."""
        self._abandoned.append(request_id)
        try:
            # Not if that has just failed, or an item would cost a wait for each of its tensors.
            if at_once and not self._pursuing.locked():
                with contextlib.suppress(errors.ShmdError):
                    self._retry(_nothing, _BRIEF)
        finally:
            if self._abandoned and not self._pursuing.locked():
                # No thread starts at exit, which gives everything up anyway.
                with contextlib.suppress(RuntimeError):
                    if greenlets.present():  # Thread.start would switch, which the hub may not
                        greenlets.start_thread(self._pursue, ())
                    else:
                        threading.Thread(
                            target=self._pursue, name="shmd-abandon", daemon=True
                        ).start()

    def report_abandoned(self, timeout: float = 0.0) -> None:
        """Every call starts with this. If it fails here, it has nothing of its own to give up."""
        if self._abandoned:
            self._retry(_nothing, PATIENCE, timeout)

    def to_daemon(self, daemon_id: int) -> "Link":
        """For a link that was unpickled: this process's own link to the daemon that it led to.

        The sender's path may lead nowhere here, or to another daemon. Returns this link if no
        better is found, and a call on it then says what is wrong.
        """
        if self.daemon_id == daemon_id:
            return self
        others = [link for link in _links.copy().values() if link is not self]
        for link in others:
            if link.daemon_id == daemon_id:
                return link
        with contextlib.suppress(errors.InvalidRequest):  # a bad SHMD_ADDRESS
            others.insert(0, link_to(find_daemon(None)[0]))
        candidates = dict.fromkeys([self, *others])
        silent = None
        for link in candidates if len(candidates) > 1 else ():
            try:
                link._identify()
            except Silence:
                silent = silent or link
            if link.daemon_id == daemon_id:
                return link
        if silent:
            raise _silent(silent.address)
        return self

    def notice_replacement(self) -> None:
        """Update `daemon_id` if a daemon answers. It makes no call while the server is the same."""
        if connection := _take(self._idle_descriptor):
            if not connection.has_input():
                _put_back(self._idle_descriptor, connection)
                return
            connection.close()
            self._start_afresh(restarting=True)
        if (now := time.monotonic()) > self._silent_until:
            try:
                self._greet(_GLANCE)
            except Silence:
                self._silent_until = now + _AFTER_SILENCE
            except (OSError, errors.ShmdError):
                pass

    def close_idle(self) -> None:
        while connection := _take(self._idle_grpc) or _take(self._idle_descriptor):
            connection.close()

    def _start_afresh(self, restarting: bool) -> None:
        """With no broken connection left to tell them, later calls must still know of a restart."""
        if restarting:
            self._restarting_until = time.monotonic() + PATIENCE
        self.close_idle()

    def _identify(self) -> None:
        """Bring `daemon_id` up to date, but neither start a daemon nor wait for one to appear."""
        self.close_idle()
        for _ in range(3):
            try:
                self._greet(PATIENCE)
            except _BROKEN:
                continue
            except (OSError, errors.ShmdError):
                pass
            return

    def _ping(self, patience: float) -> None:
        """Raises Silence unless the server answers something, if only a refusal.

        An HTTP/2 PING would not do: grpcio's own threads answer it while the server is stuck.
        """
        presence = self._presence
        hello = wire.DescriptorRequest(hello=wire.Hello(token=presence.token if presence else "-"))
        try:
            with contextlib.closing(DescriptorConnection(self.address)) as connection:
                connection.exchange(hello, ignore_reply, patience)
        except BlockingIOError:
            raise Silence from None  # so many connections wait that the kernel takes no more
        except (OSError, errors.ShmdError) as error:
            # If the server has gone, the connection of the waiting call says so too.
            if isinstance(error, TimeoutError):
                raise  # from the caller's alarm

    def _pursue(self) -> None:
        """This process may make no further call, while others wait for a name that it claimed.

        A stopped daemon is awaited on one connection, where trying again would fill its backlog.
        If there is no daemon this ends, and leaves the list to the next call.
        """
        failures = 0
        while self._abandoned and failures < _PURSUITS and self._pursuing.acquire(blocking=False):
            try:
                greenlets.sleep(_BRIEF)
                self._flush_abandoned(math.inf)
                failures = 0
            except (OSError, errors.ShmdError) as error:
                self._start_afresh(restarting=isinstance(error, _BROKEN))
                failures += 1
            finally:
                self._pursuing.release()

    def _flush_abandoned(self, patience: float) -> None:
        # Each stays listed until it is done, so that no thread's next call can overtake it.
        for request_id in list(self._abandoned):
            self._call("Remove", pb.RemoveRequest(abandon=request_id).SerializeToString(), patience)
            with contextlib.suppress(ValueError):
                self._abandoned.remove(request_id)

    def _call(self, method: str, body: bytes, patience: float, check: Check | None = None) -> bytes:
        if not (self._idle_grpc and self._presence):
            # The descriptor socket first: it is the one that elects, and that outlives a restart.
            self._greet(patience)
        token = self.presence.token
        connection = _take(self._idle_grpc) or self._trusted(GrpcConnection(self.address))
        try:
            return connection.call(method, body, token, patience, check)
        finally:
            _put_back(self._idle_grpc, connection)

    def _submit(
        self,
        submission: pb.Submission,
        answers: DescriptorConnection,
        use: Use[T],
        patience: float,
        check: Check | None,
    ) -> T:
        submission.reply_to = answers.welcome.reply_to
        if submission.reply_to:
            connection = _take(self._idle_grpc) or self._trusted(GrpcConnection(self.address))
            try:
                connection.submit(submission.SerializeToString(), answers, patience, check)
            finally:
                _put_back(self._idle_grpc, connection)
            return answers.receive(use)
        # A daemon before 0.3.0 takes two calls for it.
        method = "Allocate" if submission.HasField("allocate") else "Acquire"
        body = getattr(submission, method.lower()).SerializeToString()
        grant = parse_reply(pb.Grant, self._call(method, body, patience, check))
        reply = wire.DescriptorReply(segment=grant.segment, claimed=grant.claimed)
        if not grant.ticket:
            return use(reply, [])
        readonly = submission.readonly and not grant.claimed
        redeem = wire.Redeem(segment=grant.segment.id, ticket=grant.ticket, readonly=readonly)
        request = wire.DescriptorRequest(redeem=redeem)
        return answers.exchange(request, lambda _, fds: use(reply, fds), PATIENCE)

    def _greet(self, patience: float) -> wire.Welcome:
        connection = self._descriptor_connection(patience)
        _put_back(self._idle_descriptor, connection)
        return connection.welcome

    def _descriptor_connection(self, patience: float) -> DescriptorConnection:
        while connection := _take(self._idle_descriptor):
            if self._presence and connection.welcome.token == self._presence.token:
                return connection
            connection.close()
        connection = self._trusted(DescriptorConnection(self.address))
        try:
            self._hello(connection, patience)
        except BaseException:
            connection.close()
            raise
        self._restarting_until = 0.0
        return connection

    def _hello(self, connection: DescriptorConnection, patience: float) -> None:
        while not connection.welcome.token:
            if former := self._presence:
                with contextlib.suppress(errors.UnknownToken):
                    again = wire.DescriptorRequest(hello=wire.Hello(token=former.token))
                    connection.welcome = connection.exchange(again, _welcome_of, patience)
                    return
            introduce = functools.partial(self._introduce, connection, former, patience)
            # The lock only saves work. Threads must not queue on it behind a silent daemon.
            if not if_free(self._hello_lock, introduce, _GLANCE):
                introduce()

    def _introduce(
        self, connection: DescriptorConnection, former: Presence | None, patience: float
    ) -> None:
        """Become a new client. If another thread or a signal handler is first, its hello counts."""
        if self._presence is not former:
            return
        welcome, offered = connection.exchange(
            wire.DescriptorRequest(hello=wire.Hello(description=describe_this_process())),
            lambda reply, descriptors: (reply.welcome, Presence.take(reply, descriptors)),
            patience,
        )
        presence = self._successors.setdefault(former.token if former else "", offered)
        known = self.daemon_id
        self.daemon_id, self._presence = presence.daemon_id, presence
        if presence is offered:
            connection.welcome = welcome
        else:
            try:
                goodbye = wire.DescriptorRequest(goodbye=wire.Goodbye())
                connection.exchange(goodbye, ignore_reply, patience)
            finally:
                offered.drop()
        if known not in (None, presence.daemon_id):
            for callback in on_new_daemon:
                callback(self)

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

    def _retry(
        self,
        attempt: Callable[[float], T],
        patience: float,
        timeout: float = 0.0,
        waits: bool = False,
    ) -> T:
        """`timeout` is the user's. With `waits`, the daemon may take that long to answer."""
        began = tried = time.monotonic()
        left, pause = patience, 0.0
        limit = timeout or call_timeout.get()
        # A daemon that is starting or restarting gets its full time, whatever the timeout.
        if _NO_WAIT < limit < patience and (self._presence or not self.may_start):
            left = min(_patience_for(max(limit, self._restarting_until - began)), patience)
        first, spent = left, 0.0
        while True:
            try:
                if self._abandoned:
                    self._flush_abandoned(left)
                return attempt(left)
            except Silence:
                late = _NO_WAIT < timeout <= time.monotonic() - began
                raise _silent(self.address, late) from None
            except TimeoutError:
                raise  # the daemon's, or from the caller's alarm: our sockets have no timeouts
            except OSError as error:
                if isinstance(error, errors.ShmdError) and error.code != errors.UnknownToken.code:
                    raise
                # A copy with no traceback, whose frames would keep our callers' tensors in a cycle.
                failure = type(error)(*error.args)
            self._start_afresh(restarting=isinstance(failure, _BROKEN))
            _raise_if_permanent(failure, self.address)
            now = time.monotonic()
            # No one try counts for much: this process may have been stopped during it.
            spent += min(now - tried, patience / 5)
            if waits and isinstance(failure, ConnectionResetError):
                # Was it waiting on a live server? A short attempt may have been waiting for one to
                # start, so once the caller's time is up those no longer count.
                lasted = 0.1 if now < began + timeout else patience / 2
                if now - tried - pause > lasted:
                    spent = pause = 0.0
            if failure.errno == errno.EAGAIN:  # its backlog is full
                if spent > first:
                    raise _silent(self.address, _NO_WAIT < timeout <= now - began) from failure
            elif spent > patience or (
                self.daemon_id is None and not self.may_start and spent > _FIRST_PATIENCE
            ):
                raise _no_answer(self.address, failure) from failure
            if self.may_start and patience > _BRIEF and _start_if_absent(self.address):
                # With many ranks starting at once this takes a while, which is not the daemon's
                # fault. It counts a little, in case the daemon keeps dying.
                spent += min(time.monotonic() - now, patience / 10)
            tried, left = time.monotonic(), max(patience - spent, patience / 5)
            greenlets.sleep(pause)
            pause = min(2 * pause + 0.002, 0.05)


def say_goodbye() -> None:
    """Tell every daemon that this process's end, however it comes, is no crash."""
    for link in [link for link in _links.copy().values() if link._presence]:
        with contextlib.suppress(errors.ShmdError):
            link.exchange(wire.DescriptorRequest(goodbye=wire.Goodbye()), ignore_reply, _BRIEF)
        link.close_idle()


def ignore_reply(reply: wire.DescriptorReply, descriptors: list[int]) -> None:
    pass


def _welcome_of(reply: wire.DescriptorReply, descriptors: list[int]) -> wire.Welcome:
    return reply.welcome


def _nothing(patience: float) -> None:
    """An attempt for `_retry`, which reports abandoned requests before each."""


def _patience_for(seconds_left: float) -> float:
    return min(max(seconds_left, _LEAST_PATIENCE), PATIENCE)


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


def _start_if_absent(address: Address) -> bool:
    try:
        if absent := nobody_listens(address):
            start_daemon(address)
    except OSError as error:
        _raise_if_permanent(error, address)
        raise
    return absent


def _raise_if_permanent(failure: OSError, address: Address) -> None:
    if failure.errno in (errno.EMFILE, errno.ENFILE):
        raise errors.limit_reached(
            "descriptors",
            None,
            "this process has no file descriptor to spare, and shmd needs a few while it makes a "
            "call. Close some files, or raise `ulimit -n`.",
        ) from failure
    if failure.errno == errno.EACCES:
        raise confinement.no_access(str(address)) from failure
    if failure.errno in (errno.ENOTDIR, errno.EPROTOTYPE, errno.ENAMETOOLONG):
        raise _no_answer(address, failure) from failure


def _silent(address: Address, past_timeout: bool = False) -> errors.DaemonUnavailable:
    return errors.with_remedy(
        SilentPastTimeout if past_timeout else errors.DaemonUnavailable,
        f"the daemon at {address} takes connections but does not answer",
        "It may be stopped, or failing to start: see its log.",
    )


def _no_answer(address: Address, failure: OSError) -> errors.DaemonUnavailable:
    # Without metrics, as another daemon on the node may have their port.
    serve = f"`shmd serve --socket-dir {shlex.quote(str(address))} --metrics off`"
    if address.location == SYSTEM_FOLDER:
        remedy = (
            "Start it with `systemctl start shmd` or `shmd serve`. If shmd is not meant to be "
            f"installed here, delete {address}, and clients will start their own."
        )
    elif address.abstract:
        remedy = f"A Client with no address starts one unless SHMD_AUTOSTART=0; or run {serve}."
    else:
        remedy = f"Start one with {serve}."
    problem = f"no daemon answers at {address} ({failure.strerror or failure})"
    return errors.with_remedy(errors.DaemonUnavailable, problem, remedy)


def _reset_all() -> None:
    for link in _links.values():
        link._reset()


process.register(process.AfterFork.RESET_LINKS, _reset_all)
process.register(process.AtExit.SAY_GOODBYE, say_goodbye)
