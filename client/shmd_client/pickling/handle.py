"""Named objects that this process holds until `close()`, `remove` or exit, and their handles."""

import itertools
import weakref
from collections import defaultdict
from typing import Any, ClassVar, TypeVar

from shmd_client import process
from shmd_client.link import marks
from shmd_client.link.link import Link
from shmd_client.memory import arguments, segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling import rebuild, shipment
from shmd_client.process import clock
from shmd_protos.errors import DaemonUnavailable, InvalidRequest, Mismatch, NotFound
from shmd_protos.names import is_version
from shmd_protos.v1 import shmd_pb2 as pb

H = TypeVar("H", bound="Handle")

# How long a handle in use goes without looking for a replaced daemon.
_TRUST_SECONDS = 0.25

# By name, and then by link and variant. Without this table `client.counter("n").add()`, which keeps
# no handle, would free the counter at once.
_held: dict[str, dict[tuple[Link, str], SegmentMapping]] = {}
# The handles of each mapping that have not been closed.
_handles: "weakref.WeakKeyDictionary[SegmentMapping, weakref.WeakSet[Handle]]"
_handles = weakref.WeakKeyDictionary()
# For each kind that has a RECENT: how many of that kind this process had opened when it last saw
# each name in use. The oldest comes first.
_recent: defaultdict[str, dict[tuple[Link, str], int]] = defaultdict(dict)


def hold(link: Link, name: str, variant: str, mapping: SegmentMapping) -> None:
    """Keep the mapping until `let_go`, in place of any other of that name and variant."""
    with process.no_fork:
        _held.setdefault(name, {})[link, variant] = mapping


def held(link: Link, name: str, variant: str = "") -> SegmentMapping | None:
    return _held.get(name, {}).get((link, variant))


def let_go(link: Link, name: str, version: str | None = None) -> None:
    """For `remove`: from now on only handles and arrays keep the name's segments here."""
    for (through, variant), mapping in _held.get(name, {}).copy().items():
        pool = mapping.segment.spec.pool
        if through is link and (version is None or is_version(variant, pool, version)):
            _release(name, mapping)
            if mapping.forgotten:
                mapping.mark = None


def _release(name: str, mapping: SegmentMapping) -> None:
    """Under every link, since two paths to one daemon give the same mapping."""
    with process.no_fork:
        entries = _held.get(name, {})
        for key in [key for key, other in entries.copy().items() if other is mapping]:
            entries.pop(key, None)
        if not entries:
            _held.pop(name, None)


class Handle:
    """Pickles by reference, and raises once it is closed or its daemon has been replaced.

    Opening a name always asks the daemon, since another process may have removed it.
    """

    KIND: ClassVar[str]
    # Numbers the arrangement of the segment's bytes. Processes that differ in it get Mismatch.
    LAYOUT: ClassVar[int]
    # Those that it can still work on.
    FORMER_LAYOUTS: ClassVar[tuple[int, ...]] = ()
    # For a kind that has no state while it is idle. An idle one with no handle is let go once this
    # many others have been opened, so that a loop which names one for each step can run for ever.
    RECENT: ClassVar[int | None] = None

    def __init__(self, mapping: SegmentMapping, timeout: float) -> None:
        self.name = mapping.segment.name
        self.timeout = timeout
        self._mapping: SegmentMapping | None = mapping
        self._trusted_until = 0.0
        link, variant = mapping.link, mapping.segment.variant
        with process.no_fork:
            _handles.setdefault(mapping, weakref.WeakSet()).add(self)
            # An unpickled handle may be of a name since removed, and must not displace the new one.
            if not held(link, self.name, variant):
                hold(link, self.name, variant, mapping)
            if self.RECENT:
                self._let_go_of_old_ones(link, self.RECENT)

    @classmethod
    def spec(cls, nbytes: int, **parameters: object) -> pb.Spec:
        """What to ask of the daemon. All who open the name must give the same `parameters`."""
        pairs = {**parameters, "layout": cls.LAYOUT}.items()
        text = " ".join(f"{name}={value}" for name, value in pairs)
        return pb.Spec(kind=cls.KIND, pool="cpu", nbytes=nbytes, parameters=text)

    @classmethod
    def open(cls: type[H], link: Link, request: pb.AcquireRequest, timeout: float) -> H:
        """For `Client`: get or create the name. `timeout` is for waits that are given none."""
        try:
            mapping = segments.obtain(link, request)
        except DaemonUnavailable as error:
            # The name may be refused because this very process holds it from a lost daemon.
            old = held(link, request.name, request.variant) if marks.is_refusal(error) else None
            if old and old.forgotten and old.segment.spec.kind == cls.KIND:
                if cls._is_owned(old):
                    return cls(old, timeout)  # which is the only way to release it
                # With no handle to close, it would otherwise keep its name from use for good.
                if not (cls._has_state(old) or _handles.get(old)):
                    let_go(link, request.name)
            raise
        hold(link, request.name, request.variant, mapping)
        return cls(mapping, timeout)

    @property
    def mapping(self) -> SegmentMapping:
        """The segment. Keep it for as long as its memory is in use: any thread may call `close`."""
        mapping = self._mapping
        if mapping is None:
            raise InvalidRequest(f"{self} is closed. Open it again with client.{self.KIND}().")
        if clock.now() > self._trusted_until:
            self._revalidate(mapping)
        return mapping

    def parameter(self, name: str) -> str:
        """One of the parameters that `spec` was given, as text."""
        return _parameters(self.mapping)[name]

    def close(self) -> None:
        """Let go. The object lives on while another handle, process or `keep` holds it.

        Later calls on this handle raise InvalidRequest, and so do its waits in other threads.
        """
        with process.no_fork:
            mapping, self._mapping = self._mapping, None
            if not mapping:
                return
            # The entry has gone if the collector is about to free the mapping with our caller.
            (handles := _handles.get(mapping, weakref.WeakSet())).discard(self)
            if self._is_owned(mapping):
                return
            if mapping.forgotten and not handles:
                mapping.mark = None  # at once, though a traceback may still have the mapping
            _release(self.name, mapping)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild.handle, (
            type(self),
            tuple(shipment.current().lend(self.mapping)),
            self.timeout,
        )

    @classmethod
    def _received(cls: type[H], mapping: SegmentMapping, timeout: float) -> H:
        if (theirs := layout_of(mapping)) not in (cls.LAYOUT, *cls.FORMER_LAYOUTS):
            raise Mismatch(
                f'{cls.KIND} "{mapping.segment.name}" has layout {theirs}, and this process knows '
                f"layout {cls.LAYOUT}. Use one release of shmd in both processes."
            )
        return cls(mapping, timeout)

    def __str__(self) -> str:
        return f'{self.KIND} "{self.name}"'

    def __repr__(self) -> str:
        return f"<shmd {self}>"

    @staticmethod
    def _is_idle(mapping: SegmentMapping) -> bool:
        """For a kind with a RECENT: whether one with no handle here can be let go."""
        return True

    @staticmethod
    def _is_owned(mapping: SegmentMapping) -> bool:
        """Whether this process counts on keeping all others out, even with no handle open."""
        return False

    @classmethod
    def _has_state(cls, mapping: SegmentMapping) -> bool:
        """Whether a new object in place of a lost daemon's would lose what the program relies on.

        If so, only the program can give up the name. Otherwise a plain retry would hide the loss.
        """
        return not cls.RECENT

    def _let_go_of_old_ones(self, link: Link, keep: int) -> None:
        recent = _recent[self.KIND]
        opens = next(reversed(recent.values()), 0) + 1
        recent.pop((link, self.name), None)
        recent[link, self.name] = opens
        # Two for the one that was added, so that those in use do not hold up the rest.
        for key, seen in list(itertools.islice(recent.items(), 2)):
            if opens - seen < keep:
                return
            recent.pop(key, None)
            # It may have been closed since, and its name taken for another kind.
            if (mapping := held(*key)) and mapping.segment.spec.kind == self.KIND:
                if _handles.get(mapping) or not self._is_idle(mapping):
                    recent[key] = opens
                else:
                    _release(key[1], mapping)

    def _seconds(self, timeout: float | None) -> float:
        return self.timeout if timeout is None else arguments.parse_timeout(timeout)

    def _revalidate(self, mapping: SegmentMapping) -> None:
        """Runs at first use, after a fork, and a few times a second of use."""
        mapping.link.notice_replacement()
        if mapping.forgotten:
            if self._is_owned(mapping):
                advice = "This process still holds it. Release it, and open"
            elif self._has_state(mapping):
                advice = "To start afresh, close() it and open"
            else:
                # No handle here can use it again, so it need not keep anyone from the name.
                mapping.mark, advice = None, "Open"
            raise NotFound(
                f"{self} belonged to a daemon that has been replaced. {advice} it again with "
                f"client.{self.KIND}(), which gives a new one once its other holders have let go."
            )
        self._trusted_until = clock.now() + _TRUST_SECONDS


def layout_of(mapping: SegmentMapping) -> int:
    return int(_parameters(mapping)["layout"])


def _parameters(mapping: SegmentMapping) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in mapping.segment.spec.parameters.split())


def _distrust_all() -> None:
    with process.no_fork:
        for handle in itertools.chain(*_handles.values()):
            handle._trusted_until = 0.0


Link.on_new_daemon.append(lambda link: _distrust_all())
process.register(process.AfterFork.DISTRUST_HANDLES, _distrust_all)
