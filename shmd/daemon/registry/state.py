"""The things that the registry keeps track of."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shmd_protos.labels import label_of
from shmd_protos.locks import pid_of
from shmd_protos.v1 import shmd_pb2 as pb

Reason = Literal["released", "crash", "expired", "evicted", "removed"]
Result = Literal["created", "attached", "allocated"]
Wanted = pb.AcquireRequest | pb.AllocateRequest


@dataclass(frozen=True)
class Limits:
    """How many of each thing one user may have, and how many segments all users together."""

    all_segments: int = 400_000
    segments: int = 100_000
    clients: int = 4096
    connections: int = 8192
    waiters: int = 8192
    tickets: int = 200_000
    # For refusals: how this daemon is given other settings.
    how_to_change: str = ""


@dataclass(eq=False, slots=True)
class User:
    uid: int
    # The server's descriptor of its presence page, once it has one.
    files: Sequence[int] = ()
    clients: set[Client] = field(default_factory=set)
    segments: dict[int, Segment] = field(default_factory=dict)
    # By name, then variant and copy: the published segment, or the claim of whoever is filling it.
    names: dict[str, dict[tuple[str, int], Segment | Claim]] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    tickets: dict[str, Ticket] = field(default_factory=dict)
    # When and why recent names ended, for the error that a latecomer gets.
    endings: dict[str, tuple[float, Reason]] = field(default_factory=dict)
    # The ids of its segments in order, as they were when the latest listing began.
    listed: list[int] = field(default_factory=list)
    # What its clients said of themselves, by key. Some have ended, as a lease may outlive them.
    descriptions: dict[int, str] = field(default_factory=dict)

    def label(self, key: int) -> str:
        return label_of(key, self.descriptions.get(key, ""))

    def entry_for(self, request: pb.AcquireRequest) -> Segment | Claim | None:
        """The copy that the request is for, or else the claim that may lead to one."""
        entries = [
            entry
            for (variant, _), entry in self.names.get(request.name, {}).items()
            if request.variant == variant or (request.any_variant and not request.create)
            if not request.any_variant or request.spec.pool == entry.spec.pool
            if isinstance(entry, Claim) or entry.id not in request.refused
        ]
        if len(entries) < 2:
            return entries[0] if entries else None
        order = -1 if request.choosing else 1
        return min(entries, key=lambda entry: (isinstance(entry, Claim), order * entry.copy))


@dataclass(eq=False, slots=True)
class Client:
    """A process that said hello. It lasts as long as its lease on the presence page."""

    key: int
    token: str
    user: User
    said_goodbye: bool = False
    # The tickets that are bound to it.
    carried: set[Ticket] = field(default_factory=set)
    receipts: dict[str, Receipt] = field(default_factory=dict)
    # The cgroups that pay for the pages it backs, as far as it has told us.
    cgroups: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        return self.user.label(self.key)

    @property
    def pid(self) -> int:
        return pid_of(self.key)


@dataclass(eq=False, slots=True)
class Segment:
    id: int
    user: User
    pool: Pool
    spec: pb.Spec
    # What it costs its pool.
    size: int
    # A client's key, and its name for people.
    creator: int
    creator_label: str
    # The server's descriptors: the file that carries the leases, and then any GPU or public memory.
    files: Sequence[int] = ()
    name: str = ""
    variant: str = ""
    # Orders the copies of one name: a newer one has a higher number.
    copy: int = 0
    # Why its name no longer points at it, once that is so.
    unnamed: Reason | None = None
    keep: float = 0.0
    idle_since: float | None = None
    claim: Claim | None = None
    # The keys of the clients that took leases. A forked child can make one outlive its client.
    leases: set[int] = field(default_factory=set)
    tickets: set[Ticket] = field(default_factory=set)
    # How many of those have each `bound`. A queue of one tensor's rows has a ticket for every row.
    bounds: dict[Client | Segment | float, int] = field(default_factory=dict)
    parent: Segment | None = None
    generation: int = 0
    # What ends with this segment: its generations, oldest first, and tickets for other segments.
    generations: dict[int, Segment] = field(default_factory=dict)
    carried: set[Ticket] = field(default_factory=set)
    # Whose cache its pages go to, and whether they came from there.
    cache_for: Client | None = None
    recycled: bool = False
    cgroups: tuple[int, ...] = ()
    unevictable: bool = False
    # A public copy has a proxy for each user who reads it. That is the reader's own segment, of no
    # size and with no name, so its leases and tickets are out of all other users' reach.
    proxies: tuple[Segment, ...] = ()
    stands_for: Segment | None = None
    # Why it ends, once it is off its pool's books and out of reach. It may not be freed yet.
    condemned: Reason | None = None
    # The ids of others that end for that reason and are freed before it, for its journal entry.
    condemned_with: tuple[int, ...] = ()
    # The key of the client whose letting go ended it, if that is what happened.
    last_holder: int | None = None
    # For one that has been cut: when it may grow again, and how long after the cut that is.
    grows_from: float = -math.inf
    pause: float = 0.0
    has_regrown: bool = False

    @property
    def held(self) -> bool:
        """Whether a live process has it, is filling it, or has a ticket out for it."""
        in_use = self.leases or self.claim or self.proxies
        return bool(in_use) or any(isinstance(b, Client) for b in self.bounds)

    @property
    def holders(self) -> set[int]:
        """The keys of its leases, and of its proxies'."""
        return self.leases.union(*(p.leases for p in self.proxies)) if self.proxies else self.leases

    @property
    def awaits_memory(self) -> bool:
        """Whether it is a GPU's, still exists, and has only its lease page so far."""
        return self.pool.name != "cpu" and len(self.files) == 1

    @property
    def length(self) -> int:
        """Its file's. Only a sparse segment is longer than its `size`."""
        return self.pool.round_up(self.spec.nbytes) if self.spec.sparse else self.size

    @property
    def newest(self) -> Segment:
        """Its last generation, or itself if it has none."""
        return next(reversed(self.generations.values()), self)

    @property
    def spare(self) -> int:
        """How much a cut could take from it."""
        return self.size - self.pool.round_up(self.spec.sparse) if self.spec.bounds_at else 0

    @property
    def state(self) -> str:
        return "filling" if self.claim else "held" if self.holders else "kept"

    @property
    def lifetime(self) -> float:
        """How long it outlasts its holders. Protect raises a name's to the most that is allowed."""
        if self.unevictable and self.name and not (self.unnamed or self.parent):
            return max(self.keep, self.pool.max_keep)
        return self.keep

    def deadline(self) -> float:
        """When the last of its timers runs out. Meaningful only while it is not held."""
        timers = [bound for bound in self.bounds if isinstance(bound, float)]
        if self.lifetime and self.idle_since is not None:
            timers.append(self.idle_since + self.lifetime)
        return max(timers, default=-math.inf)

    def is_kept(self, now: float) -> bool:
        """Whether it would live with no parent."""
        return self.held or self.deadline() > now

    def parents(self) -> list[Segment]:
        """The segments that keep this one alive for as long as they live."""
        return [bound for bound in (self.parent, *self.bounds) if isinstance(bound, Segment)]

    def children(self) -> Iterator[Segment]:
        yield from self.generations.values()
        yield from (ticket.segment for ticket in self.carried)

    def describe(self, message: pb.Segment) -> None:
        """Fills it in place, which is several times cheaper than making one to be copied."""
        message.id, message.size, message.name = self.id, self.size, self.name
        message.generation, message.creator_pid = self.generation, (pid := pid_of(self.creator))
        if self.spec.sparse:
            message.size, message.charged = self.length, self.size
        elif self.stands_for:
            message.size = self.stands_for.size
        if self.variant:
            message.variant = self.variant
        if not pid:
            message.creator_label = self.creator_label
        message.spec.CopyFrom(self.spec)


@dataclass(eq=False, slots=True)
class Claim:
    """A client's right to fill a name."""

    id: str
    client: Client
    name: str
    variant: str
    spec: pb.Spec
    keep: float
    segment: Segment | None = None
    copy: int = 0

    @property
    def creator_label(self) -> str:
        return self.client.label


@dataclass(eq=False, slots=True)
class Ticket:
    """A reference in transit."""

    id: str
    segment: Segment
    # It lasts as long as a client, as long as the segment that carries it, or until a time.
    bound: Client | Segment | float
    # Meant for another process, so it outlives its client for a while.
    lent: bool = False

    @property
    def parent(self) -> Segment | None:
        return self.bound if isinstance(self.bound, Segment) else None


@dataclass(frozen=True, eq=False, slots=True)
class Receipt:
    """The result of a finished request, so that a retry does not run it again."""

    id: str
    client: Client
    result: int


@dataclass(slots=True)
class Grant:
    # None for a claim without memory.
    segment: Segment | None
    result: Result
    claimed: bool = False


Durable = User | Client | Segment | Claim | Ticket | Receipt


@dataclass
class Effects:
    """What the registry's decisions ask of the server."""

    # New segments. One that is allocated first and given its name later comes here both times.
    created: list[Segment] = field(default_factory=list)
    freed: list[Segment] = field(default_factory=list)
    # Former segments whose files must be closed: not every freed one, as some are cached.
    discarded: list[Segment] = field(default_factory=list)
    # Segments that have been cut, each with its former size.
    cut: dict[Segment, int] = field(default_factory=dict)
    # Names whose waiters should ask again.
    woken: dict[tuple[User, str], None] = field(default_factory=dict)
    # Segments that have gained or lost a generation.
    revised: dict[Segment, None] = field(default_factory=dict)
    # What changed, and whether it still exists.
    changed: dict[Durable, bool] = field(default_factory=dict)


@dataclass(eq=False)
class Pool:
    """The books of one device's memory."""

    name: str
    # The defaults are for restored segments whose device has not come back: nothing more fits.
    device: str = "unavailable"
    capacity: int = 0
    granularity: int = 1
    # For each user, except those who have their own in `quotas`.
    quota: int | None = None
    quotas: dict[int, int] = field(default_factory=dict)
    max_keep: float = math.inf
    used: int = 0
    used_by: Counter[int] = field(default_factory=Counter)
    # What its segments cost the daemon.
    descriptors: int = 0
    descriptors_by: Counter[int] = field(default_factory=Counter)
    # Both oldest first. The cache has freed segments, each set aside for the client that made it.
    idle: dict[Segment, None] = field(default_factory=dict)
    cache: dict[Segment, None] = field(default_factory=dict)
    # The segments that may be cut.
    cuttable: dict[Segment, None] = field(default_factory=dict)

    @property
    def cached(self) -> int:
        return sum(entry.size for entry in self.cache)

    @property
    def descriptors_each(self) -> int:
        return 1 if self.name == "cpu" else 2

    def cached_for(self, client: Client, size: int) -> Segment | None:
        # The newest pages are the likeliest to be in the processor's cache still.
        fitting = (s for s in reversed(self.cache) if s.cache_for is client and s.size == size)
        return next(fitting, None)

    def round_up(self, nbytes: int) -> int:
        """An empty tensor still needs something to map, since the mapping is the lease."""
        return max(-(-nbytes // self.granularity), 1) * self.granularity

    def charge_bytes(self, uid: int, size: int) -> None:
        self.used += size
        self.used_by[uid] += size

    def charge(self, uid: int, size: int) -> None:
        """For a whole segment that begins, or with a negative size, ends. A proxy costs nothing."""
        self.charge_bytes(uid, size)
        descriptors = self.descriptors_each * ((size > 0) - (size < 0))
        self.descriptors += descriptors
        self.descriptors_by[uid] += descriptors

    def over_capacity(self, size: int) -> int:
        return self.used + size - self.capacity

    def quota_of(self, uid: int) -> int | None:
        return self.quotas.get(uid, self.quota)

    def over_quota(self, uid: int, size: int) -> int:
        quota = self.quota_of(uid)
        return 0 if quota is None else self.used_by[uid] + size - quota
