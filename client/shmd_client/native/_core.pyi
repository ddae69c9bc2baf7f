from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from typing_extensions import Self, Unpack

_T = TypeVar("_T")

STAMP: str

# A wait calls `check` between its slices. memory/waits.py explains `pause`.
_Check = Callable[[], object]
_Pause = Callable[[float], object] | None

# Addresses and words are unsigned 64-bit ints.
def load(address: int, /) -> int: ...
def store(address: int, value: int, /) -> None: ...
def replace(address: int, old: int, new: int, /) -> bool: ...
def add(address: int, amount: int, /) -> int:
    """Signed. Raises OverflowError instead of wrapping."""

def notify(wakeup: int, /) -> None: ...
def unlock(word: int, wakeup: int, key: int, pid: int, then: Callable[[bool], _T], /) -> _T: ...
def wait_while(
    address: int, value: int, wakeup: int, timeout: float, check: _Check, pause: _Pause, /
) -> bool:
    """Whether the word changed in time."""

def barrier_wait(
    address: int,
    parties: int,
    slots: int,
    probe: int,
    inspect: Callable[[int], object],
    timeout: float,
    check: _Check,
    pause: _Pause,
    /,
) -> int:
    """The caller's index, or one of barrier.c's negative WAIT_ outcomes."""

# Bytes, or an address, a size and perhaps what keeps that memory.
_Parts = list[Any]
# The caller's presence key and probe, the ring that it takes to be current, and the wait.
_QueueCall = tuple[int, int, bytes, float, _Check, _Pause]
# Why a call did nothing, and the ids of the current ring and of the one before it.
_Status = tuple[int, int, int]

def queue_put(*call: Unpack[tuple[Unpack[_QueueCall], _Parts]]) -> _Status | None:
    """Empties the list once the item is in the queue."""

def queue_get(
    *call: Unpack[tuple[Unpack[_QueueCall], Callable[[bytes, bytes, bool], _T], set[Any], object]],
) -> _Status | bytes | _T:
    """Takes `prepare`, `readers` and `reader` last, which queue.c explains.

    Returns the pickle if that is the whole item, and otherwise what `prepare` returned.
    """

def queue_extend(*call: Unpack[tuple[Unpack[_QueueCall], int]]) -> bool:
    """Takes the next ring's id last. False if another putter has extended the queue first."""

def queue_length(address: int, /) -> int: ...

class Region:
    """A file's mapping, on a huge-page boundary if it is large. Collecting it unmaps it."""

    def __new__(cls, descriptor: int, length: int, flags: int, /) -> Region: ...
    @property
    def address(self) -> int: ...
    def detach(self) -> None:
        """Leave the unmapping to the caller."""

def input_comes_soon(socket: int, /) -> bool:
    """Waits for a fraction of a millisecond, without sleeping."""

def receive(socket: int, descriptors: list[int], /) -> bytes:
    """One waiting packet. Its descriptors are appended to the list, even if this raises."""

def close_all(descriptors: list[int], /) -> None:
    """Close them and empty the list."""

def copy_past_cache(to: int, source: int, length: int, /) -> None: ...
def copy_bytes(to: int, source: int, length: int, /) -> None: ...
def view_bytes(address: int, length: int, /) -> memoryview:
    """Read-only. It does not keep the memory alive."""

class CacheTable:
    """A cache's keys and values, in the segment at `address`, which `memory` keeps mapped."""

    def __new__(
        cls,
        memory: object,
        address: int,
        layout: int,
        stripes: int,
        first_piece: int,
        loads: Callable[[bytes], Any],
        loads_with_arrays: Callable[[bytes, int], Any],
        loads_plain: Callable[[bytes, int], Any],
        encode_key: Callable[[object], bytes],
        /,
    ) -> Self: ...
    def find(self, key: object, /) -> Any:
        """A copy of the value, or the table itself if there is none. Counts a hit or a miss."""

    def hit(self, key: object, /) -> Any:
        """As `find`, but it counts no miss."""

    def note(self, key: object, /) -> bytes | Self:
        """The value's note, or the table itself if there is no value. Counts nothing."""

    def gather(
        self, keys: tuple[object, ...], join: Callable[[list[bytes], list[int]], Any], /
    ) -> Any:
        """What `join` makes of the values' pickles and of the addresses of their arrays.

        It may copy the arrays, but not look into them. Unless the result is None, the keys count as
        hits. It is None too if any key has no plain value, or the cache was cut meanwhile.
        """

    def put(self, key: object, kind: int, parts: _Parts, writer: int, /) -> int:
        """0 once the key has a value, 1 if other writers are in the way, or how far it must grow.

        The last part is the note. `writer` stands in the header meanwhile.
        """

    def discard(self, key: object, /) -> None: ...
    def counts(self) -> tuple[int, int, int, int]:
        """Hits, misses, items, and bytes in use."""

_View = tuple[int, int, int, bytes | None, object]
_Views = Sequence[_View] | _View
# An address, a rank, a size and a capacity.
_Team = tuple[int, int, int, int]
# distributed/calls.py describes it.
_Call = tuple[int, int, int, int, float]

def copy_view(target: _View, source: _View, /) -> None: ...
def combine_rows(
    target: _View, rows: Sequence[_View], element: int, op: int, divisor: int, /
) -> None: ...
def team_footprint(size: int, capacity: int, /) -> int: ...
def team_awaits(rank: int, team: _Team, /) -> bool: ...
def team_run(
    team: _Team, call: _Call, inputs: _Views, outputs: _Views, watch: Callable[[float], None], /
) -> list[Sequence[int]] | None:
    """If the ranks disagree: each one's signature, and the bytes that it gives and expects."""
