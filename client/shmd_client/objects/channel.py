"""Versions of an object, published under one name."""

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from shmd_client import process
from shmd_client.link.link import Link, new_id, within_timeout
from shmd_client.memory import segments
from shmd_client.memory.arguments import parse_count
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.sizes import size_class
from shmd_client.objects import building, room
from shmd_client.objects.kept import Identity, Kept, Version
from shmd_client.pickling import layout
from shmd_client.pickling.handle import Handle
from shmd_client.pickling.pack import pack
from shmd_client.process import clock
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_protos import news
from shmd_protos.errors import InvalidRequest, NotFound, Timeout
from shmd_protos.v1 import shmd_pb2 as pb

_MAX_VERSION = 2**63 - 1
MAX_HISTORY = 100_000
_INSTANT = 1e-6
# How long a publish with no timeout waits for room. `current` lets go of a version well within it.
_GRACE_SECONDS = 1.0
_NO_NEWS = memoryview(bytes(news.SIZE)).cast("Q")

# For each channel, the ids of the versions that this process has read lately, by number. With these
# every reader in it is told of a rollback, whichever handle or thread it uses next.
_ids: "weakref.WeakKeyDictionary[SegmentMapping, OrderedDict[int, int]]"
_ids = weakref.WeakKeyDictionary()
_REMEMBERED_IDS = 1024


class _Reader(threading.local):
    """What one thread read last, for when another has since read a new version of that number."""

    seen: Identity = (0, 0)


class NothingNewer(Timeout, NotFound):
    """From `latest(timeout=0)`: a Timeout as with any other timeout, a NotFound as in `attach`."""


class Channel(Handle):
    """Numbered versions of an object, from `Client.channel`. A version appears whole or not at all.

    What a reader holds never changes, and stays valid after the channel has dropped it. After
    `Client.remove`, or once its daemon has been lost, a handle raises NotFound.
    """

    # A small named segment. Each version is a segment that the daemon keeps under it.
    KIND = news.CHANNEL_KIND
    # Each version states its own format.
    LAYOUT = 1

    # The publisher's own choice, so that readers need not know it.
    history = 1

    def __init__(self, mapping: SegmentMapping, timeout: float) -> None:
        super().__init__(mapping, timeout)
        self._news = mapping.bytes(0, news.SIZE).data.cast("Q")
        self._kept = Kept()
        self._thread = _Reader()
        self._ids = _ids.setdefault(mapping, OrderedDict())
        # The ids of the requests that may be waiting, each with the pid that made it.
        self._waits: dict[str, int] = {}

    @releasing_on_failure
    @within_timeout
    def publish(
        self, obj: object, version: int | None = None, *, timeout: float | None = None
    ) -> int:
        """Copy `obj` to CPU memory as the newest version, and return its number.

        `version` is by default the newest plus one, and must be above the newest. A restarted
        process may also reuse a number from the oldest kept one up, if the processes that
        published from there up have all ended. That replaces their versions.

        It waits for readers only if it needs the room of dropped versions that they still hold,
        and then for `timeout` seconds, by default 1.

        Raises InvalidRequest if `obj` cannot be pickled, and OutOfMemory if it does not fit.
        """
        generation = 0 if version is None else parse_count(version, "a version", 1, _MAX_VERSION)
        what, like = f'A new version of "{self.name}"', pb.Spec(kind="version", pool="cpu")
        seconds = _GRACE_SECONDS if timeout is None else self._seconds(timeout)
        with self._parent() as (link, parent):
            arrangement = layout.arrange(pack(obj, what))
            nbytes = size_class(arrangement.size, 64)
            # Recycled pages are dirty, but no array reaches beyond what is written here.
            with room.replacing(self.name, seconds):
                mapping = building.allocate(
                    link, like, nbytes, what, recycle=True, parent=parent, generation=generation
                )
            arrangement.write(mapping)
            return link.publish_generation(mapping.segment.id, parent, generation, self.history)

    def current(self, timeout: float | None = None) -> tuple[int, Any]:
        """The number and object of the version that was published last, or was rolled back to.

        Until that changes it returns the same objects, and makes no call to the daemon. It waits
        only while there is no version, as `latest` does. The handle lets go of a version within a
        moment of the next one, even if it is not called again.
        """
        if timeout is not None:
            self._seconds(timeout)
        if clock.now() > self._trusted_until:  # as `mapping` does, without the cost of its call
            self._revalidate(self.mapping)
        kept = self._kept.version
        if kept is None or kept.news[0] != kept.identity[0]:
            del kept
            self._kept.drop_if_outdated()
            kept = self._kept.offer(self._next(0, timeout))
            if not self._mapping:  # another thread has closed it meanwhile
                self._kept.drop()
        self._thread.seen = kept.identity
        return kept.result

    def latest(self, after: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """The newest version's number and its object, once there is one above `after`.

        If version `after` is rolled back, it returns the newest whatever its number. For that,
        this process must have read it, or it must be the newest at the time of the call.

        Raises Timeout after `timeout` seconds, by default the client's. With a timeout of 0 that
        error is also a NotFound, and takes no call to the daemon. Writes to the object go to pages
        that only this caller sees.
        """
        return self._next(parse_count(after, "after", 0, _MAX_VERSION), timeout).result

    @within_timeout
    def get(self, version: int) -> Any:
        """The object of one of `versions()`. It never waits, and raises NotFound for any other."""
        generation = parse_count(version, "a version", 1, _MAX_VERSION)
        return self._read(pb.AcquireRequest(generation=generation)).result[1]

    @within_timeout
    def versions(self) -> list[int]:
        """The version numbers that `get` can return, oldest first."""
        with self._parent() as (link, parent):
            entries = list(link.entries(self.name))
            if not any(e.segment.id == parent and not e.removed for e in entries):
                raise NotFound(f'"{self.name}" was removed after this process opened it.')
        return sorted(e.segment.generation for e in entries if e.parent == parent)

    @within_timeout
    def rewind(self, version: int) -> None:
        """Drop the versions above this one, so that their numbers can be published again."""
        above = parse_count(version, "a version", 0, _MAX_VERSION)
        with self._parent() as (link, parent):
            link.remove(self.name, only_segment=parent, above=above)

    def close(self) -> None:
        """Let go. The channel lives on while another handle, process or `keep` holds it.

        Later calls on this handle raise InvalidRequest, and so do its waits in other threads.
        """
        mapping = self._mapping
        super().close()
        self._news = _NO_NEWS
        self._kept.drop()
        for request_id, pid in self._waits.copy().items():
            if mapping and pid == process.pid:
                mapping.link.abandon(request_id)

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return (*super().__reduce__(), {"history": self.history, "seen": self._thread.seen})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.history, self._thread.seen = state["history"], state.get("seen", (0, 0))

    def _next(self, after: int, timeout: float | None) -> Version:
        seconds = self._seconds(timeout)
        if clock.now() > self._trusted_until:
            self._revalidate(self.mapping)
        newest_id, newest = news.decode(self._news)
        # The id of the version that the caller means by `after`, or 0 if that is not known.
        seen, number = self._thread.seen
        if number != after:
            if after == newest > 0 and after not in self._ids:
                self._remember(newest_id, newest)
            if seen := self._ids.get(after, 0):
                self._thread.seen = seen, after
        if not seconds and newest_id and newest <= (after if seen in (0, newest_id) else 0):
            raise NothingNewer(f'"{self.name}" has no version above {after}.')
        request = pb.AcquireRequest(request_id=new_id(), after=after, seen=seen)
        request.wait = max(seconds, _INSTANT)
        try:
            self._waits[request.request_id] = process.pid
            version = self._read(request)
        except Timeout as error:
            if seconds:
                raise
            raise NothingNewer(str(error)) from None
        finally:
            self._waits.pop(request.request_id, None)
        self._thread.seen = version.identity
        self._remember(*version.identity)
        return version

    def _remember(self, segment_id: int, number: int) -> None:
        self._ids[number] = segment_id
        if len(self._ids) > _REMEMBERED_IDS:
            self._ids.popitem(last=False)

    @releasing_on_failure
    def _read(self, request: pb.AcquireRequest) -> Version:
        with self._parent() as (link, parent):
            request.name, request.parent = self.name, parent
            mapping = segments.obtain(link, request, readonly=True)
        number = mapping.segment.generation
        obj = layout.read(mapping, f'Version {number} of "{self.name}"')[0]
        return Version((mapping.segment.id, number), (number, obj), self._news)

    @contextlib.contextmanager
    def _parent(self) -> Iterator[tuple[Link, int]]:
        """The link, and the channel's own segment, which this holds meanwhile."""
        mapping = self.mapping
        try:
            yield mapping.link, mapping.segment.id
        except (InvalidRequest, NotFound):
            # The daemon's words would mislead if the handle was closed, or the daemon replaced.
            self._revalidate(self.mapping)
            raise
