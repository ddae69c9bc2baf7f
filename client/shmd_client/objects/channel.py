"""Versions of an object, published under one name."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shmd_client.link.link import Link, within_timeout
from shmd_client.memory import segments
from shmd_client.memory.arguments import parse_count
from shmd_client.memory.sizes import size_class
from shmd_client.objects import building
from shmd_client.pickling import layout
from shmd_client.pickling.handle import Handle
from shmd_client.pickling.pack import pack
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_protos.errors import NotFound, Timeout
from shmd_protos.v1 import shmd_pb2 as pb

_MAX_VERSION = 2**63 - 1
MAX_HISTORY = 100_000
_INSTANT = 1e-6


class NothingNewer(Timeout, NotFound):
    """From `latest(timeout=0)`: a Timeout as with any other timeout, a NotFound as in `attach`."""


class Channel(Handle):
    """Numbered versions of an object, from `Client.channel`. A version appears whole or not at all.

    What a reader holds never changes, and stays valid after the channel has dropped it. After
    `Client.remove`, or once its daemon has been lost, a handle raises NotFound.
    """

    # A small named segment. Each version is a segment that the daemon keeps under it.
    KIND = "channel"
    # Each version states its own format.
    LAYOUT = 1

    # The publisher's own choice, so that readers need not know it.
    history = 1

    @releasing_on_failure
    @within_timeout
    def publish(self, obj: object, version: int | None = None) -> int:
        """Copy `obj` to CPU memory as the newest version, and return its number.

        It never waits for readers. `version` is by default the newest plus one, and must be above
        the newest. A restarted process may also reuse a number from the oldest kept one up, if
        the processes that published from there up have all ended. That replaces their versions.

        Raises InvalidRequest if `obj` cannot be pickled, and OutOfMemory if it does not fit.
        """
        generation = 0 if version is None else parse_count(version, "a version", 1, _MAX_VERSION)
        what, like = f'A new version of "{self.name}"', pb.Spec(kind="version", pool="cpu")
        with self._parent() as (link, parent):
            arrangement = layout.arrange(pack(obj, what))
            nbytes = size_class(arrangement.size, 64)
            # Recycled pages are dirty, but no array reaches beyond what is written here.
            mapping = building.allocate(
                link, like, nbytes, what, recycle=True, parent=parent, generation=generation
            )
            arrangement.write(mapping)
            return link.publish_generation(mapping.segment.id, parent, generation, self.history)

    def latest(self, after: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """The newest version's number and its object, once there is one above `after`.

        Raises Timeout after `timeout` seconds, by default the client's. With a timeout of 0 that
        error is also a NotFound. Writes to the object go to pages that only this caller sees.
        """
        seconds = self._seconds(timeout)
        after = parse_count(after, "after", 0, _MAX_VERSION)
        try:
            return self._read(pb.AcquireRequest(after=after, wait=max(seconds, _INSTANT)))
        except Timeout as error:
            if seconds:
                raise
            raise NothingNewer(str(error)) from None

    @within_timeout
    def get(self, version: int) -> Any:
        """The object of one of `versions()`. It never waits, and raises NotFound for any other."""
        generation = parse_count(version, "a version", 1, _MAX_VERSION)
        return self._read(pb.AcquireRequest(generation=generation))[1]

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

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return (*super().__reduce__(), {"history": self.history})

    @releasing_on_failure
    def _read(self, request: pb.AcquireRequest) -> tuple[int, Any]:
        with self._parent() as (link, parent):
            request.name, request.parent = self.name, parent
            mapping = segments.obtain(link, request, readonly=True)
        version = mapping.segment.generation
        return version, layout.read(mapping, f'Version {version} of "{self.name}"')[0]

    @contextlib.contextmanager
    def _parent(self) -> Iterator[tuple[Link, int]]:
        """The link, and the channel's own segment, which this holds meanwhile."""
        mapping = self.mapping
        try:
            yield mapping.link, mapping.segment.id
        except NotFound:
            # A daemon that has been replaced would say that the channel was removed.
            self._revalidate(self.mapping)
            raise
