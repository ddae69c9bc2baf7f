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
from shmd_client.connection.abandoned import Abandoned
from shmd_client.connection.autostart import nobody_listens, start_daemon
from shmd_client.connection.presence import Presence
from shmd_client.transport.descriptors import DescriptorConnection, Use
from shmd_client.transport.rpc import GrpcConnection, Reminder
from shmd_client.transport.sockets import Silence, Socket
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
on_new_world: list[Callable[["Link"], None]] = []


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
        # As in Presence. A forked child keeps it, to tell whether what it inherited is current.
        self.world: int | None = None
        self._reset()

    def _reset(self) -> None:
        self._presence: Presence | None = None
        self._hello_lock = threading.RLock()
        self._idle_grpc: list[GrpcConnection] = []
        self._idle_descriptor: list[tuple[DescriptorConnection, Presence]] = []
        self._abandoned = Abandoned()
        self._silent_until = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self.address.location, self.may_start)

    @property
    def presence(self) -> Presence:
        """Says hello if this process has not yet."""
        return self._presence or self._retry(self._greet, PATIENCE)

    def call(self, method: str, request: Message, reply: type[M], patience: float = PATIENCE) -> M:
        """A gRPC call that the daemon answers at once."""
        body = request.SerializeToString()
        return parse_reply(reply, self._retry(lambda by: self._call(method, body, by), patience))

    def acquire(self, request: pb.AcquireRequest, reminder: Reminder | None = None) -> pb.Grant:
        """The one call that waits. After a restart it waits for the rest of its time."""
        began, waits = time.monotonic(), (request.wait, request.wait_filling)
        remaining = pb.AcquireRequest()
        remaining.CopyFrom(request)

        def attempt(deadline: float) -> bytes:
            if not self._idle_grpc:
                self._greet(deadline)  # it waits for a restart, which must count as time spent
            spent = time.monotonic() - began
            # Never down to 0, which would turn a Timeout into a NotFound.
            left = [wait and max(wait - spent, 1e-3) for wait in waits]
            remaining.wait, remaining.wait_filling = left
            body = remaining.SerializeToString()
            return self._call("Acquire", body, deadline + max(left), reminder)

        return parse_reply(pb.Grant, self._retry(attempt, PATIENCE, began + request.wait))

    def exchange(
        self, request: wire.DescriptorRequest, use: Use[T], patience: float = PATIENCE
    ) -> T:
        def attempt(deadline: float) -> T:
            connection, presence = self._descriptor_connection(deadline)
            try:
                result = connection.exchange(request, use, deadline)
            except BaseException:
                connection.close()
                raise
            _put_back(self._idle_descriptor, (connection, presence), connection)
            return result

        return self._retry(attempt, patience)

    def abandon(self, request_id: str) -> None:
        """Give up what a request got or may yet get. If the daemon is silent, do so later."""
        self._abandoned.request_ids.append(request_id)
        try:
            self._try_flushing()
        finally:
            self._abandoned.pursue(self._try_flushing)

    def abandon_later(self, request_id: str) -> None:
        self._abandoned.request_ids.append(request_id)
        self._abandoned.pursue(self._try_flushing)

    def notice_replacement(self) -> None:
        """Bring `world` up to date if a daemon answers. No call while the server is the same."""
        if entry := _take(self._idle_descriptor):
            if not entry[0].has_input():
                _put_back(self._idle_descriptor, entry, entry[0])
                return
            entry[0].close()
            self.close_idle()
        if (now := time.monotonic()) > self._silent_until:
            try:
                self._greet(now + _GLANCE)
            except Silence:
                self._silent_until = now + _AFTER_SILENCE
            except (OSError, errors.ShmdError):
                pass

    def close_idle(self) -> None:
        while connection := _take(self._idle_grpc):
            connection.close()
        while entry := _take(self._idle_descriptor):
            entry[0].close()

    def _flush_abandoned(self, deadline: float) -> None:
        def tell(request_id: str) -> None:
            self._call("Remove", pb.RemoveRequest(abandon=request_id).SerializeToString(), deadline)

        self._abandoned.report(tell)

    def _try_flushing(self) -> None:
        with contextlib.suppress(errors.ShmdError):
            self._retry(self._flush_abandoned, _BRIEF)

    def _call(
        self, method: str, body: bytes, deadline: float, reminder: Reminder | None = None
    ) -> bytes:
        connection, presence = _take(self._idle_grpc), self._presence
        if connection is None or presence is None:
            # The descriptor socket first: it is the one that elects, and that outlives a restart.
            presence = self._greet(min(deadline, time.monotonic() + PATIENCE))
            connection = connection or self._trusted(GrpcConnection(self.address))
        try:
            result = connection.call(method, body, presence.token, deadline, reminder)
        except BaseException:
            connection.close()
            raise
        _put_back(self._idle_grpc, connection, connection)
        return result

    def _greet(self, deadline: float) -> Presence:
        entry = self._descriptor_connection(deadline)
        _put_back(self._idle_descriptor, entry, entry[0])
        return entry[1]

    def _descriptor_connection(self, deadline: float) -> tuple[DescriptorConnection, Presence]:
        while entry := _take(self._idle_descriptor):
            if entry[1] is self._presence:
                return entry
            entry[0].close()
        connection = self._trusted(DescriptorConnection(self.address))
        try:
            with self._hello_lock:
                return connection, self._hello(connection, deadline)
        except BaseException:
            connection.close()
            raise

    def _hello(self, connection: DescriptorConnection, deadline: float) -> Presence:
        if self._presence:
            with contextlib.suppress(errors.UnknownToken):
                again = wire.DescriptorRequest(hello=wire.Hello(token=self._presence.token))
                connection.exchange(again, ignore_reply, deadline)
                return self._presence
        hello = wire.DescriptorRequest(hello=wire.Hello())
        presence = self._presence = connection.exchange(hello, Presence.take, deadline)
        former, self.world = self.world, presence.world
        if former not in (None, presence.world):
            for callback in on_new_world:
                callback(self)
        return presence

    def _trusted(self, connection: S) -> S:
        """Any user can bind an abstract name, and would then be handed our tensors."""
        foreign = self.address.abstract and connection.peer_uid != os.geteuid()
        # Root may look into another user's daemon, by giving its address.
        if foreign and (os.geteuid() or self.address == Address.of_this_user()):
            connection.close()
            raise errors.PermissionDenied(
                f"{self.address} is held by uid {connection.peer_uid}, not by you. Run `shmd serve "
                "--socket-dir DIR` and set SHMD_ADDRESS=DIR."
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
                if self._abandoned.request_ids and attempt != self._flush_abandoned:
                    self._flush_abandoned(deadline)
                return attempt(deadline)
            except Silence:
                raise errors.DaemonUnavailable(
                    f"the daemon at {self.address} takes connections but does not answer. It may "
                    "be stopped, or failing to start: see its log."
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
                self.world is None and not self.may_start and now > began + _FIRST_PATIENCE
            ):
                raise errors.DaemonUnavailable(_no_answer(self.address, failure)) from failure
            if self.may_start and patience > _BRIEF and _start_if_absent(self.address):
                # Not the daemon's fault: with many ranks starting at once, this takes a while.
                # Only the first start counts in full, in case the daemon keeps dying.
                deadline += min(time.monotonic() - now, credit)
                credit = patience
            time.sleep(pause)
            pause = min(2 * pause + 0.002, 0.05)

    def _goodbye(self) -> None:
        if self._presence:
            with contextlib.suppress(errors.ShmdError):
                goodbye = wire.DescriptorRequest(goodbye=wire.Goodbye())
                self.exchange(goodbye, ignore_reply, _BRIEF)
            self.close_idle()


def say_goodbye() -> None:
    """Tell every daemon that this process's end, however it comes, is no crash."""
    for link in list(_links.values()):
        link._goodbye()


def ignore_reply(reply: wire.DescriptorReply, descriptors: list[int]) -> None:
    pass


def _take(idle: list[T]) -> T | None:
    try:
        return idle.pop()
    except IndexError:
        return None


def _put_back(idle: list[T], entry: T, connection: Socket) -> None:
    if len(idle) < _MAX_IDLE:
        idle.append(entry)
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
        raise errors.InvalidRequest(
            "this process has no file descriptor to spare, and shmd needs a few while it makes a "
            "call. Close some files, or raise `ulimit -n`."
        ) from failure
    if failure.errno == errno.EACCES:
        raise errors.PermissionDenied(
            f"this user may not open the sockets in {address}"
        ) from failure
    if failure.errno in (errno.ENOTDIR, errno.EPROTOTYPE, errno.ENAMETOOLONG):
        raise errors.DaemonUnavailable(_no_answer(address, failure)) from failure


def _no_answer(address: Address, failure: OSError) -> str:
    if address.location == SYSTEM_FOLDER:
        remedy = (
            "Start it with `systemctl start shmd` or `shmd serve`. If shmd is not meant to be "
            f"installed here, delete {address}, and clients will start their own."
        )
    elif address.abstract:
        remedy = "A Client starts one unless SHMD_AUTOSTART=0; or run `shmd serve`."
    else:
        remedy = f"Start one with `shmd serve --socket-dir {address}`."
    return f"no daemon answers at {address} ({failure.strerror or failure}). {remedy}"


def _reset_all() -> None:
    for link in _links.values():
        link._reset()


process.register(process.AfterFork.RESET_LINKS, _reset_all)
process.register(process.AtExit.SAY_GOODBYE, say_goodbye)
