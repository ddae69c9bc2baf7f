"""The calls that a client can make to one daemon. The .proto files explain their arguments.

A call that gives a segment takes `use`, which gets the reply and its descriptors.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from shmd_client import process
from shmd_client.link.discovery import find_daemon
from shmd_client.link.session import Opener, Session
from shmd_client.link.session import call_timeout as call_timeout
from shmd_client.link.sockets import Descriptor, Silence, Use, ignore_reply
from shmd_protos import errors
from shmd_protos.address import Address
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_links: dict[Address, "Link"] = {}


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


class Link(Session):
    """This process's one way to an address, from `link_to`. Any thread may use it."""

    # Whether the last name that this process was prepared to create was indeed absent.
    expects_absent = False

    def open(self, wanted: pb.AcquireRequest, readonly: bool, use: Use[T]) -> T:
        """Gets a name that is ready. It never waits or claims, but answers with no descriptors."""
        # Filled in place, here and below: keywords and nested messages cost several times as much.
        request = wire.DescriptorRequest()
        call = request.open
        call.acquire.CopyFrom(wanted)
        call.readonly = readonly
        return self._exchange(request, use, timeout=wanted.wait)

    def open_public(self, call: wire.OpenPublic, files: Sequence[Opener], use: Use[T]) -> T | None:
        """Gets a public copy, by showing that this process can open its files."""
        return self._exchange_with_files(wire.DescriptorRequest(open_public=call), files, use)

    def acquire(
        self,
        wanted: pb.AcquireRequest,
        use: Use[T],
        readonly: bool = False,
        cgroups: Sequence[int] = (),
        remind: Callable[[], object] | None = None,
    ) -> T:
        """Gets a name, waits for it or claims it. A wait calls `remind` every few seconds."""
        submission = pb.Submission()
        submission.acquire.CopyFrom(wanted)
        submission.readonly = readonly
        if cgroups:
            submission.cgroups.extend(cgroups)
        return self._submit(submission, use, remind)

    def allocate(self, wanted: pb.AllocateRequest, use: Use[T], cgroups: Sequence[int] = ()) -> T:
        """Makes a segment with no name."""
        return self._submit(pb.Submission(allocate=wanted, cgroups=cgroups), use)

    def reuse(self, spec: pb.Spec, use: Use[T]) -> T:
        """Makes a segment of this process's cached pages, or answers with no descriptors."""
        request = wire.DescriptorRequest()
        request.reuse.spec.CopyFrom(spec)
        return self._exchange(request, use)

    def redeem(
        self, segment: int, use: Use[T], ticket: str = "", readonly: bool = False, pin: bool = False
    ) -> T:
        """Gets a segment and ends its ticket. With no ticket, something else must be keeping it."""
        request = wire.DescriptorRequest()
        call = request.redeem
        call.segment, call.ticket, call.readonly, call.pin = segment, ticket, readonly, pin
        return self._exchange(request, use)

    def redeem_mapped(
        self, segment: int, ticket: str = "", readonly: bool = False, pin: bool = False
    ) -> None:
        """As `redeem`, for a segment that this process has mapped, and so needs no lease on."""
        request = wire.DescriptorRequest()
        call = request.redeem
        call.segment, call.ticket, call.readonly, call.pin = segment, ticket, readonly, pin
        call.mapped = True
        self._exchange(request, ignore_reply)

    def file_of(self, segment: int) -> Descriptor:
        """A writable lease on a CPU segment that something else is keeping. Close it."""
        return self.redeem(segment, lambda _, descriptors: Descriptor(descriptors[0]))

    def lend(self, segment: int, ticket: str, parent: int = 0) -> None:
        """Makes a ticket that holds the segment. It ends with the segment `parent`, if given."""
        request = wire.DescriptorRequest()
        call = request.lend
        call.segment, call.ticket, call.parent = segment, ticket, parent
        self._exchange(request, ignore_reply)

    def end_ticket(self, ticket: str) -> None:
        """As `abandon`, but it raises if the daemon cannot be told now."""
        self._call("Remove", pb.RemoveRequest(abandon=ticket), pb.RemoveReply)

    def publish_claim(self, segment: int, claim: str, request_id: str) -> None:
        """Points a claimed name at the segment. A repeat with the same id is harmless."""
        request = wire.DescriptorRequest()
        call = request.publish
        call.request_id, call.segment, call.claim = request_id, segment, claim
        self._exchange(request, ignore_reply)

    def publish_generation(self, segment: int, parent: int, generation: int, history: int) -> int:
        """Makes the segment a generation of `parent`, the next if 0. Returns its number."""
        call = pb.PublishRequest(request_id=new_id(), segment=segment, parent=parent)
        call.generation, call.history = generation, history
        request = wire.DescriptorRequest(publish=call)
        return self._exchange(request, lambda reply, _: reply.published.generation)

    def grow(self, segment: int, charged: int, cgroups: Sequence[int] = ()) -> None:
        """Raises a sparse segment's charge to so many bytes, which the caller may then back."""
        call = wire.Grow(segment=segment, charged=charged, cgroups=cgroups)
        self._exchange(wire.DescriptorRequest(grow=call), ignore_reply)

    def keep(self, segment: int, seconds: float) -> None:
        """Raises a named segment's `keep` to so many seconds, or with 0 ends it."""
        call = wire.Keep(segment=segment, seconds=seconds)
        self._exchange(wire.DescriptorRequest(keep=call), ignore_reply)

    def shrink(self, cgroup: int, wanted: int, needed: int) -> bool:
        """Has sample caches give memory back to a cgroup. Returns whether that frees any."""
        call = wire.Shrink(cgroup=cgroup, wanted=wanted, needed=needed)
        return self._exchange(wire.DescriptorRequest(shrink=call), lambda reply, _: reply.shrunk)

    def protect(self, segment: int, unevictable: bool = True) -> None:
        """Keeps a segment, and those that keep it, from being evicted, or allows that again."""
        call = wire.Protect(segment=segment, unevictable=unevictable)
        self._exchange(wire.DescriptorRequest(protect=call), ignore_reply)

    def trim(self) -> None:
        """Has the daemon free the pages that it has cached for this user."""
        self._exchange(wire.DescriptorRequest(trim=wire.Trim()), ignore_reply)

    def remove(
        self,
        name: str,
        *,
        missing_ok: bool = False,
        only_segment: int = 0,
        above: int | None = None,
        uid: int | None = None,
        version: str | None = None,
    ) -> bool:
        """Drops a name, one `version`, or its generations `above` a number. False if none was."""
        request = pb.RemoveRequest(
            request_id=new_id(),
            name=name,
            missing_ok=missing_ok,
            only_segment=only_segment,
            above=above,
            uid=uid,
        )
        if version is not None:
            request.one.name, request.one.version = name, version
        return self._call("Remove", request, pb.RemoveReply).removed

    def status(self) -> pb.StatusReply:
        return self._call("Status", pb.StatusRequest(), pb.StatusReply)

    def entries(self, prefix: str = "") -> Iterator[pb.Entry]:
        """This user's segments, or for root everyone's. Unnamed ones match only the prefix ""."""
        request = pb.ListRequest(prefix=prefix)
        while True:
            reply = self._call("List", request, pb.ListReply)
            yield from reply.entries
            if not reply.next_page_token:
                return
            request.page_token = reply.next_page_token

    def to_daemon(self, daemon_id: int) -> "Link":
        """For a link that was unpickled: this process's own link to the daemon that it led to.

        The sender's path may lead nowhere here, or to another daemon. Returns this link if no
        better is found, and a call on it then says what is wrong.
        """
        known = [self, *_links.copy().values()]
        for link in known:
            if link.daemon_id == daemon_id:
                return link
        with contextlib.suppress(errors.InvalidRequest):  # a bad SHMD_ADDRESS
            known.insert(1, link_to(find_daemon(None)[0]))
        candidates = dict.fromkeys(known)
        silent = None
        for link in candidates if len(candidates) > 1 else ():
            try:
                link._identify()
            except Silence:
                silent = silent or link
            if link.daemon_id == daemon_id:
                return link
        if silent:
            raise silent._silent()
        return self


def say_goodbye() -> None:
    """To every daemon that this process has said hello to."""
    for link in _links.copy().values():
        link.say_goodbye()


def _reset_all() -> None:
    for link in _links.values():
        link._reset()


process.register(process.AfterFork.RESET_LINKS, _reset_all)
process.register(process.AtExit.SAY_GOODBYE, say_goodbye)
