"""Values that any process of the node builds at first use, and all of them then read."""

import contextlib
import dataclasses
import mmap
import operator
import pickle
import reprlib
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, TypeVar

from shmd_client import native
from shmd_client.cache.growth import Growth
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling import cache_values, handle
from shmd_client.pickling.handle import Handle
from shmd_client.process import libc
from shmd_protos.advice import removal
from shmd_protos.errors import InvalidRequest, Mismatch
from shmd_protos.names import CACHE_KIND
from shmd_protos.units import format_size, parse_bytes
from shmd_protos.v1 import shmd_pb2 as pb

if TYPE_CHECKING:
    from shmd_client.native._core import CacheTable

T = TypeVar("T")
Key = SupportsIndex | str | bytes | tuple[SupportsIndex | str | bytes, ...]

# Every process maps the whole capacity, out of 128 TiB of addresses.
_MAX_CAPACITY = 16 << 40
# Words of the header: a CachedDataset's length plus one, and the openers that have been warned.
_LENGTH, _WARNED, _WARNED_WORDS = 16, 24, 61


class CacheFullWarning(UserWarning):
    """A value was built but not stored, so it will be built again each time."""


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """For all processes together. `dict(stats)` gives the same figures."""

    hits: int
    misses: int
    items: int
    # Bytes of values, keys and index.
    used: int
    capacity: int

    def keys(self) -> list[str]:
        return list(vars(self))

    def __getitem__(self, name: str) -> int:
        figure: int = vars(self)[name]
        return figure


class Cache(Handle):
    """One sparse segment of `capacity` bytes. Only the part that has been filled has pages.

    Each process maps all of it once, so it sees what others add with no call to the daemon.
    """

    KIND = CACHE_KIND
    LAYOUT = 1

    def __init__(self, mapping: SegmentMapping, timeout: float) -> None:
        super().__init__(mapping, timeout)
        segment = mapping.segment
        self.capacity: int = segment.spec.nbytes
        # A core dump would give a page to every hole.
        libc.madvise(mapping.address, segment.size, libc.MADV_DONTDUMP)
        callbacks = (pickle.loads, cache_values.loads_with_arrays, _refuse_key)
        self._table: CacheTable = native.core.CacheTable(
            mapping, mapping.address, self.capacity, *callbacks
        )
        self._table.extend(_first_piece(self.capacity))
        self._growth = Growth(mapping, self._table)
        # Forked and unpickled copies keep this, so that a loader's workers warn once among them.
        self._opener = mapping.link.presence.key
        self._warned = False
        self._what = f"A value for {self}"

    @classmethod
    def spec_for(cls, capacity: object, variant: str) -> pb.Spec:
        spec = cls.spec(nbytes := _parse_capacity(capacity))
        spec.sparse, spec.note = _first_piece(nbytes), variant.encode()
        return spec

    def get(self, key: Key, build: Callable[[], T]) -> T:
        """A private copy of the stored value; else `build()`, which is stored if there is room."""
        table = self._table
        value: T = table.find(key)
        if value is table:
            if not callable(build):
                raise InvalidRequest(
                    "build is a function of no arguments that makes the value, not "
                    f"{reprlib.repr(build)}"
                )
            self._store(key, value := build())
        return value

    def stats(self) -> CacheStats:
        return CacheStats(*self._table.counts(), self.capacity)

    def close(self) -> None:
        """Let go. The cache lives on while another handle, process or `keep` holds it."""
        closed: Any = _Closed(str(self))
        self._table = self._growth = closed
        super().close()

    def __contains__(self, key: Key) -> bool:
        return self._table.has(key)

    def __len__(self) -> int:
        return self.stats().items

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return (*super().__reduce__(), {"_opener": self._opener})

    def _find(self, key: Key, default: object) -> Any:
        table = self._table
        value = table.find(key)
        return default if value is table else value

    def _store(self, key: Key, value: object) -> None:
        encoded = cache_values.encode(value, self._what)
        reason = self._growth.store(key, encoded)
        if reason and not self._warned and self._is_first_to_warn():
            message = f"{self} has no room for a value, which will be built each time: {reason}"
            warnings.warn(message, CacheFullWarning, stacklevel=3)

    def _is_first_to_warn(self) -> bool:
        # Not `self.mapping`, which raises once the daemon has been replaced.
        self._warned, mapping = True, self._mapping
        if mapping is None:
            return False
        word = mapping.address + _WARNED + 8 * (self._opener % _WARNED_WORDS)
        seen = native.core.load(word)
        return seen != self._opener and native.core.replace(word, seen, self._opener)

    def _agree_on_length(self, length: int) -> None:
        """Not one of the spec's parameters, so that `client.cache` can open a dataset's cache."""
        mapping = self.mapping
        native.core.replace(mapping.address + _LENGTH, 0, length + 1)
        if (theirs := native.core.load(mapping.address + _LENGTH) - 1) != length:
            raise Mismatch(
                f"{self} holds samples of a dataset of {theirs:,}, and this dataset has "
                f"{length:,}, so it would get the wrong ones. Use another name or version=, or "
                f"free this one with {removal(self.name)}."
            )


class _Closed:
    """Takes the table's place, so that a hit need not ask whether the cache is open."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *arguments: object) -> NoReturn:
        raise InvalidRequest(f"{self._what} is closed. Open it again with client.cache().")

    find = has = counts = store = _refuse


let_go = handle.let_go


def _first_piece(capacity: int) -> int:
    size = native.core.cache_header_size(capacity)
    return size + -size % mmap.PAGESIZE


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


def _refuse_key(key: object) -> NoReturn:
    raise InvalidRequest(
        "a cache's key is an int, str or bytes, or a tuple of those, of less than 16 MiB, not "
        f"{reprlib.repr(key)}"
    )
