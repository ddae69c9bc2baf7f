"""The books of one device's memory."""

import math
from collections import Counter
from dataclasses import dataclass, field

from shmd.daemon.registry.state import Client, Segment


@dataclass(frozen=True, eq=False)
class Cached:
    """The pages of a freed segment, set aside for the client that created it."""

    segment_id: int
    size: int
    client: Client
    pool: "Pool"


@dataclass(eq=False)
class Pool:
    name: str
    # The defaults are for restored segments whose device has not come back: nothing more fits.
    device: str = "unavailable"
    capacity: int = 0
    granularity: int = 1
    quota: int | None = None
    max_keep: float = math.inf
    used: int = 0
    used_by: Counter[int] = field(default_factory=Counter)
    # A GPU segment costs the daemon a second descriptor. These are counted here, by uid.
    exported_by: Counter[int] = field(default_factory=Counter)
    # Both oldest first.
    idle: dict[Segment, None] = field(default_factory=dict)
    cache: dict[Cached, None] = field(default_factory=dict)

    @property
    def cached(self) -> int:
        return sum(entry.size for entry in self.cache)

    def cached_for(self, client: Client, size: int) -> Cached | None:
        # The newest pages are the likeliest to be in the processor's cache still.
        fitting = (e for e in reversed(self.cache) if e.client is client and e.size == size)
        return next(fitting, None)

    def round_up(self, nbytes: int) -> int:
        """An empty tensor still needs something to map, since the mapping is the lease."""
        return max(-(-nbytes // self.granularity), 1) * self.granularity

    def charge(self, uid: int, size: int) -> None:
        self.used += size
        self.used_by[uid] += size
        if self.name != "cpu":
            self.exported_by[uid] += 1 if size > 0 else -1

    def over_capacity(self, size: int) -> int:
        return self.used + size - self.capacity

    def over_quota(self, uid: int, size: int) -> int:
        return 0 if self.quota is None else self.used_by[uid] + size - self.quota
