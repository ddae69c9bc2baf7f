"""Calls to one daemon: connecting, saying hello and goodbye, and retrying across its restarts."""

import contextlib
import errno
import math
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from shmd_client import process
from shmd_client.connection.discovery import nobody_listens, start_daemon
from shmd_client.connection.presence import Presence
from shmd_client.transport.rpc import GrpcConnection, Reminder
from shmd_client.transport.sockets import DescriptorConnection, Silence, Socket, Use
from shmd_protos import errors
from shmd_protos.address import SYSTEM_FOLDER, Address
from shmd_protos.framing import parse_reply
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")
M = TypeVar("M", bound=Message)
S = TypeVar("S", bound=Socket)

PATIENCE = 8.0
# For a daemon that this process has never reached: likelier a wrong address than a restart.
_FIRST_PATIENCE = 2.0
# For calls that must not hold up an exit or a Ctrl-C.
_BRIEF = 1.0
# For a look at the daemon in the middle of other work, and the pause after one that it ignored.
_GLANCE, _AFTER_SILENCE = 0.25, 10.0
_MAX_IDLE = 4

_links: dict[Address, "Link"] = {}
# Called with a link whose daemon has turned out to be a new one that knows nothing of the old.
on_new_daemon: list[Callable[["Link"], None]] = []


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
        self._hello_lock = threading.RLock()
        self._idle_grpc: list[GrpcConnection] = []
        self._idle_descriptor: list[DescriptorConnection] = []
        # The ids of requests that this process has given up, of which the daemon has yet to hear.
        self._abandoned: list[str] = []
        self._pursuing = threading.Lock()
        self._silent_until = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self.address.location, self.may_start)

    @property
    def presence(self) -> Presence:
        """Says hello if this process has not yet."""
        while not (presence := self._presence):
            self._retry(self._greet, PATIENCE)
        return presence

    def call(self, method: str, request: Message, reply: type[M]) -> M:
        """A gRPC call that the daemon answers at once."""
        body = request.SerializeToString()
        return parse_reply(reply, self._retry(lambda by: self._call(method, body, by), PATIENCE))

    def submit(self, submission: pb.Submission, use: Use[T], reminder: Reminder | None = None) -> T:
        """Acquire or Allocate, and Redeem. After a restart it waits for the rest of its time."""
        request = submission.acquire
        began, waits = time.monotonic(), (request.wait, request.wait_filling)

        def attempt(deadline: float) -> T:
            # This waits for a restart, which must count as time spent.
            answers = self._descriptor_connection(deadline)
            try:
                if any(waits):
                    spent = time.monotonic() - began
                    # Never down to 0, which would turn a Timeout into a NotFound.
                    left = [wait and max(wait - spent, 1e-3) for wait in waits]
                    request.wait, request.wait_filling = left
                    deadline += max(left)
                return self._submit(submission, answers, use, deadline, reminder)
            finally:
                _put_back(self._idle_descriptor, answers)

        return self._retry(attempt, PATIENCE, began + request.wait)

    def publish(self, request: pb.PublishRequest) -> int:
        """Returns the generation."""
        if not self._retry(self._greet, PATIENCE).reply_to:  # a daemon before 0.3.0
            return self.call("Publish", request, pb.PublishReply).generation
        call = wire.DescriptorRequest(publish=request)
        return self.exchange(call, lambda reply, _: reply.published.generation)

    def exchange(
        self, request: wire.DescriptorRequest, use: Use[T], patience: float = PATIENCE
    ) -> T:
        def attempt(deadline: float) -> T:
            connection = self._descriptor_connection(deadline)
            try:
                return connection.exchange(request, use, deadline)
            finally:
                _put_back(self._idle_descriptor, connection)

        return self._retry(attempt, patience)

    def abandon(self, request_id: str, *, at_once: bool = True) -> None:
        """Give up what a request got or may yet get. If the daemon is silent, do so later."""
        self._abandoned.append(request_id)
        try:
            if at_once:
                self._try_flushing()
        finally:
            if self._abandoned:
                # No thread starts at exit, which gives everything up anyway.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=self._pursue, name="shmd-abandon", daemon=True).start()

    def notice_replacement(self) -> None:
        """Update `daemon_id` if a daemon answers. It makes no call while the server is the same."""
        if connection := _take(self._idle_descriptor):
            if not connection.has_input():
                _put_back(self._idle_descriptor, connection)
                return
            connection.close()
            self.close_idle()
        if (now := time.monotonic()) > self._silent_until:
            try:
                self._greet(now + _GLANCE)
            except Silence:
                self._silent_until = now + _AFTER_SILENCE
            except (OSError, errors.ShmdError):
                pass

    def close_idle(self) -> None:
        while connection := _take(self._idle_grpc) or _take(self._idle_descriptor):
            connection.close()

    def _pursue(self) -> None:
        """This process may make no further call, while others wait for a name that it claimed."""
        while self._abandoned and self._pursuing.acquire(blocking=False):
            try:
                time.sleep(_BRIEF)
                self._try_flushing()
            finally:
                self._pursuing.release()

    def _flush_abandoned(self, deadline: float) -> None:
        # Each stays listed until it is done, so that no thread's next call can overtake it.
        for request_id in list(self._abandoned):
            self._call("Remove", pb.RemoveRequest(abandon=request_id).SerializeToString(), deadline)
            with contextlib.suppress(ValueError):
                self._abandoned.remove(request_id)

    def _try_flushing(self) -> None:
        with contextlib.suppress(errors.ShmdError):
            self._retry(self._flush_abandoned, _BRIEF)

    def _call(
        self, method: str, body: bytes, deadline: float, reminder: Reminder | None = None
    ) -> bytes:
        if not (self._idle_grpc and self._presence):
            # The descriptor socket first: it is the one that elects, and that outlives a restart.
            self._greet(min(deadline, time.monotonic() + PATIENCE))
        token = self.presence.token
        connection = _take(self._idle_grpc) or self._trusted(GrpcConnection(self.address))
        try:
            return connection.call(method, body, token, deadline, reminder)
        finally:
            _put_back(self._idle_grpc, connection)

    def _submit(
        self,
        submission: pb.Submission,
        answers: DescriptorConnection,
        use: Use[T],
        deadline: float,
        reminder: Reminder | None,
    ) -> T:
        submission.reply_to = answers.welcome.reply_to
        if submission.reply_to:
            connection = _take(self._idle_grpc) or self._trusted(GrpcConnection(self.address))
            try:
                connection.submit(submission.SerializeToString(), answers, deadline, reminder)
            finally:
                _put_back(self._idle_grpc, connection)
            return answers.receive(use)
        # A daemon before 0.3.0 takes two calls for it.
        method = "Allocate" if submission.HasField("allocate") else "Acquire"
        body = getattr(submission, method.lower()).SerializeToString()
        grant = parse_reply(pb.Grant, self._call(method, body, deadline, reminder))
        reply = wire.DescriptorReply(segment=grant.segment, claimed=grant.claimed)
        if not grant.ticket:
            return use(reply, [])
        readonly = submission.readonly and not grant.claimed
        redeem = wire.Redeem(segment=grant.segment.id, ticket=grant.ticket, readonly=readonly)
        request = wire.DescriptorRequest(redeem=redeem)
        return answers.exchange(
            request, lambda _, fds: use(reply, fds), time.monotonic() + PATIENCE
        )

    def _greet(self, deadline: float) -> wire.Welcome:
        connection = self._descriptor_connection(deadline)
        _put_back(self._idle_descriptor, connection)
        return connection.welcome

    def _descriptor_connection(self, deadline: float) -> DescriptorConnection:
        while connection := _take(self._idle_descriptor):
            if self._presence and connection.welcome.token == self._presence.token:
                return connection
            connection.close()
        connection = self._trusted(DescriptorConnection(self.address))
        try:
            with self._hello_lock:
                connection.welcome = self._hello(connection, deadline)
        except BaseException:
            connection.close()
            raise
        return connection

    def _hello(self, connection: DescriptorConnection, deadline: float) -> wire.Welcome:
        if self._presence:
            with contextlib.suppress(errors.UnknownToken):
                again = wire.DescriptorRequest(hello=wire.Hello(token=self._presence.token))
                return connection.exchange(again, lambda reply, _: reply.welcome, deadline)
        welcome, presence = connection.exchange(
            wire.DescriptorRequest(hello=wire.Hello()),
            lambda reply, descriptors: (reply.welcome, Presence.take(reply, descriptors)),
            deadline,
        )
        self._presence = presence
        former, self.daemon_id = self.daemon_id, presence.daemon_id
        if former not in (None, presence.daemon_id):
            for callback in on_new_daemon:
                callback(self)
        return welcome

    def _trusted(self, connection: S) -> S:
        """Any user can bind an abstract name, and would then be handed our tensors."""
        foreign = self.address.abstract and connection.peer_uid != os.geteuid()
        # Root may look into another user's daemon, by giving its address.
        if foreign and (os.geteuid() or self.address == Address.of_this_user()):
            connection.close()
            raise errors.with_remedy(
                errors.PermissionDenied,
                f"{self.address} is held by uid {connection.peer_uid}, not by you",
                "Run `shmd serve --socket-dir DIR` and set SHMD_ADDRESS=DIR.",
            )
        return connection

    def _retry(
        self, attempt: Callable[[float], T], patience: float, waits_until: float | None = None
    ) -> T:
        began = time.monotonic()
        deadline, pause, credit = began + patience, 0.0, math.inf
        while True:
            tried = time.monotonic()
            try:
                if self._abandoned and attempt != self._flush_abandoned:
                    self._flush_abandoned(deadline)
                return attempt(deadline)
            except Silence:
                raise errors.with_remedy(
                    errors.DaemonUnavailable,
                    f"the daemon at {self.address} takes connections but does not answer",
                    "It may be stopped, or failing to start: see its log.",
                ) from None
            except TimeoutError:
                raise  # the daemon's, or from the caller's alarm: our sockets have no timeouts
            except OSError as error:
                if isinstance(error, errors.ShmdError) and error.code != errors.UnknownToken.code:
                    raise
                # A copy with no traceback, whose frames would keep our callers' tensors in a cycle.
                failure = type(error)(*error.args)
            self.close_idle()
            _raise_if_permanent(failure, self.address)
            now = time.monotonic()
            if waits_until is not None and isinstance(failure, ConnectionResetError):
                # Was it waiting on a live server? A short attempt may have been waiting for one to
                # start, so once the caller's time is up those no longer count.
                lasted = 0.1 if now < waits_until else patience / 2
                if now - tried > lasted:
                    deadline, pause = now + patience, 0.0
            if now > deadline or (
                self.daemon_id is None and not self.may_start and now > began + _FIRST_PATIENCE
            ):
                raise _no_answer(self.address, failure) from failure
            if self.may_start and patience > _BRIEF and _start_if_absent(self.address):
                # Not the daemon's fault: with many ranks starting at once, this takes a while.
                # Only the first start counts in full, in case the daemon keeps dying.
                deadline += min(time.monotonic() - now, credit)
                credit = patience
            time.sleep(pause)
            pause = min(2 * pause + 0.002, 0.05)


def say_goodbye() -> None:
    """Tell every daemon that this process's end, however it comes, is no crash."""
    for link in [link for link in _links.copy().values() if link._presence]:
        with contextlib.suppress(errors.ShmdError):
            link.exchange(wire.DescriptorRequest(goodbye=wire.Goodbye()), ignore_reply, _BRIEF)
        link.close_idle()


def ignore_reply(reply: wire.DescriptorReply, descriptors: list[int]) -> None:
    pass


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
        raise errors.PermissionDenied(
            f"this user may not open the sockets in {address}"
        ) from failure
    if failure.errno in (errno.ENOTDIR, errno.EPROTOTYPE, errno.ENAMETOOLONG):
        raise _no_answer(address, failure) from failure


def _no_answer(address: Address, failure: OSError) -> errors.DaemonUnavailable:
    if address.location == SYSTEM_FOLDER:
        remedy = (
            "Start it with `systemctl start shmd` or `shmd serve`. If shmd is not meant to be "
            f"installed here, delete {address}, and clients will start their own."
        )
    elif address.abstract:
        remedy = "A Client starts one unless SHMD_AUTOSTART=0; or run `shmd serve`."
    else:
        remedy = f"Start one with `shmd serve --socket-dir {address}`."
    problem = f"no daemon answers at {address} ({failure.strerror or failure})"
    return errors.with_remedy(errors.DaemonUnavailable, problem, remedy)


def _reset_all() -> None:
    for link in _links.values():
        link._reset()


process.register(process.AfterFork.RESET_LINKS, _reset_all)
process.register(process.AtExit.SAY_GOODBYE, say_goodbye)
