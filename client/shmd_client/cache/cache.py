"""Values that any process of the node builds at first use, and all of them then read."""

import contextlib
import dataclasses
import mmap
import operator
import pickle
import reprlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, SupportsIndex, TypeVar

from shmd_client import native
from shmd_client.cache import layout
from shmd_client.cache.growth import Growth
from shmd_client.inputs.choosing import Choice
from shmd_client.link.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling import handle, values
from shmd_client.pickling.handle import Handle
from shmd_client.process import libc
from shmd_protos.advice import removal
from shmd_protos.errors import InvalidRequest, Mismatch, NotFound
from shmd_protos.names import CACHE_KIND
from shmd_protos.units import format_size, parse_bytes
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")
Key = SupportsIndex | str | bytes | tuple[SupportsIndex | str | bytes, ...]

# Every process maps the whole capacity, out of 128 TiB of addresses.
_MAX_CAPACITY = 16 << 40


class CacheFullWarning(UserWarning):
    """A value was built but not stored, so it will be built again each time.

    The message gives the cause: the capacity, the pool, the job's memory limit or the daemon. It
    comes once for the process that opened the cache and all the workers that got it from there.
    """


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """A cache's figures, for all processes together. `dict(stats)` gives the same.

    `hits` and `misses` count look-ups, and `items` the stored values. `used` is the bytes of
    values, keys and index, and `capacity` is its limit.
    """

    hits: int
    misses: int
    items: int
    used: int
    capacity: int

    def keys(self) -> list[str]:
        """The names of the figures."""
        return list(vars(self))

    def __getitem__(self, name: str) -> int:
        figure: int = vars(self)[name]
        return figure


class Cache(Handle):
    """Values that any process of the node builds at first use. `Client.cache` opens one.

    It takes memory as it fills, up to `capacity` bytes, and drops its newest values when anything
    else needs the room. Every process maps all of it once, so a hit makes no call to the daemon.
    `key in cache` and `len(cache)` count neither as a hit nor as a miss. The end of a `with` block
    closes it.
    """

    KIND = CACHE_KIND
    LAYOUT = 2
    FORMER_LAYOUTS = (1,)

    def __init__(self, mapping: SegmentMapping, timeout: float) -> None:
        super().__init__(mapping, timeout)
        self.capacity: int = mapping.segment.spec.nbytes
        # A core dump would give a page to every hole.
        libc.madvise(mapping.address, mapping.segment.size, libc.MADV_DONTDUMP)
        self.layout = handle.layout_of(mapping)
        self._table = native.core.CacheTable(
            mapping,
            mapping.address,
            self.layout,
            layout.stripes_for(self.capacity),
            layout.first_piece(self.capacity),
            pickle.loads,
            values.loads_with_arrays,
            values.loads_plain,
            layout.encode_key,
        )
        self._growth = Growth(mapping, self._table)
        # Forked and unpickled copies keep this, so that a loader's workers warn once among them.
        self.opener = mapping.link.presence.key
        self._warned = False
        self._what = f"A value for {self}"

    @classmethod
    def spec_for(cls, capacity: object) -> pb.Spec:
        """What `Client.cache` asks of the daemon."""
        spec = cls.spec(nbytes := _parse_capacity(capacity))
        spec.sparse = layout.first_piece(nbytes)
        spec.bounds_at = layout.BOUNDS
        return spec

    @classmethod
    def choose(cls, choice: Choice, timeout: float) -> "Cache":
        """Gets or creates one of a name's caches, in place of any that this process held."""
        link, request = choice.link, choice.request
        choice.describe()
        mapping = choice.obtain(request)
        if (capacity := mapping.segment.spec.nbytes) != request.spec.nbytes:
            raise Mismatch(
                f'cache "{request.name}" has a capacity of {capacity:,} bytes, not '
                f"{request.spec.nbytes:,}. Use that, or another name or version=, or free it with "
                f"{removal(request.name)}."
            )
        earlier, me = handle.held(link, request.name, request.variant), mapping.segment.creator_pid
        # So that the edits in a notebook do not pile up.
        if choice.created and earlier and earlier.segment.creator_pid == me:
            with contextlib.suppress(NotFound):  # its daemon has been replaced
                link.keep(earlier.segment.id, 0)
        handle.hold(link, request.name, request.variant, mapping)
        choice.warn_if_stale()
        return cls._received(mapping, timeout)

    @classmethod
    def by_id(cls, link: Link, segment: int, timeout: float) -> "Cache":
        """One that another process holds, whatever has become of its name."""
        link.redeem_mapped(segment)  # this process may still have it from a daemon that has gone
        return cls._received(segments.redeem(link, segment, "", readonly=False), timeout)

    def get(self, key: Key, build: Callable[[], T]) -> T:
        """A private copy of the key's value, or if it has none, of what `build()` returns.

        That is stored, or if there is no room CacheFullWarning is given. If `build` raises, nothing
        is stored. A GPU tensor comes back on the CPU.

        A key is an int, str or bytes, or a flat tuple of those, of less than 16 MiB. NumPy's and
        torch's integers equal Python's. Any other key, `True` included, raises InvalidRequest, and
        so does a value that cannot be pickled.

        `1`, `"1"`, `b"1"` and `(1,)` are different keys.
        """
        table = self._table
        value: T = table.find(key)
        if value is table:
            if not callable(build):
                raise InvalidRequest(
                    "build is a function of no arguments that makes the value, not "
                    f"{reprlib.repr(build)}"
                )
            value = self._store(key, build(), b"")
        return value

    def get_noted(self, key: Key, build: Callable[[], tuple[T, bytes]]) -> T:
        """As `get`, but `build` also gives a note, which comes and goes with the value."""
        value: T = (table := self._table).find(key)
        return self._store(key, *build()) if value is table else value

    def note_of(self, key: Key) -> bytes | None:
        """The note of the key's value, or None if it has no value. It is no hit and no miss."""
        note = self._table.note(key)
        return note if isinstance(note, bytes) else None

    def discard(self, key: Key) -> None:
        """Drop the key's value for all processes, so that it is built again. Its room stays in use.

        A cache that release 0.3.0 made keeps the value, and has no notes.
        """
        self._table.discard(key)

    def get_stored(self, keys: Sequence[Key], default: Any = None) -> list[Any]:
        """A private copy of each key's value, or `default` where it has none.

        It counts only the hits, so that `get` can follow for the rest.
        """
        table = self._table
        return [default if value is table else value for value in map(table.hit, keys)]

    def gather(self, keys: Sequence[Key], join: Callable[[list[bytes], list[int]], Any]) -> Any:
        """For shmd's loader, which copies a batch's arrays itself. See `CacheTable.gather`."""
        return self._table.gather(tuple(keys), join)

    def stats(self) -> CacheStats:
        """The hits, misses, items and bytes so far, of all processes together."""
        return CacheStats(*self._table.counts(), self.capacity)

    def close(self) -> None:
        """Let go. The cache lives on while another handle, process or `keep` holds it."""
        closed: Any = _Closed(str(self))
        self._table = self._growth = closed
        super().close()

    def __contains__(self, key: Key) -> bool:
        return self.note_of(key) is not None

    def __len__(self) -> int:
        return self.stats().items

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return (*super().__reduce__(), {"opener": self.opener})

    def _store(self, key: Key, value: T, note: bytes) -> T:
        """Returns a copy, since the value may be a view of the caller's data."""
        encoded = values.encode(value, self._what)
        reason = self._growth.store(key, encoded, note)
        if reason and not self._warned and self._is_first_to_warn():
            problem = f"{self} has no room for a value, which will be built each time"
            warnings.warn(f"{problem}: {reason}", CacheFullWarning, stacklevel=3)
        copy: T = values.decode(encoded)
        return copy

    def _is_first_to_warn(self) -> bool:
        # Not `self.mapping`, which raises once the daemon has been replaced.
        self._warned, mapping = True, self._mapping
        if mapping is None:
            return False
        word = mapping.address + layout.WARNED + 8 * (self.opener % layout.WARNED_WORDS)
        seen = native.core.load(word)
        return seen != self.opener and native.core.replace(word, seen, self.opener)


class _Closed:
    """Takes the table's place, so that a hit need not ask whether the cache is open."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __getattr__(self, method: str) -> NoReturn:
        raise InvalidRequest(f"{self._what} is closed. Open it again with client.cache().")


def _parse_capacity(capacity: Any) -> int:
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(capacity, str):
            nbytes = parse_bytes(capacity)
        elif isinstance(capacity, float) and capacity.is_integer():
            nbytes = int(capacity)
        else:
            nbytes = operator.index(capacity)
        if mmap.PAGESIZE <= nbytes <= _MAX_CAPACITY:
            return nbytes
    raise InvalidRequest(
        'a capacity is a whole number of bytes, or text such as "40GiB", from '
        f"{format_size(mmap.PAGESIZE)} to {format_size(_MAX_CAPACITY)}, not "
        f"{reprlib.repr(capacity)}"
    )
