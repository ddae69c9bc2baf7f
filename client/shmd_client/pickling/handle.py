"""A named object that this process holds until `close()` or exit."""

import itertools
import time
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from shmd_client import process
from shmd_client.link import link as links
from shmd_client.link import marks
from shmd_client.link.link import Link
from shmd_client.memory import arguments, segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling.reducers import reduce_mapping
from shmd_protos.errors import DaemonUnavailable, InvalidRequest, Mismatch, NotFound
from shmd_protos.v1 import shmd_pb2 as pb

H = TypeVar("H", bound="Handle")

# How long a handle in use goes without looking for a replaced daemon.
_TRUST_SECONDS = 0.25

# Holds each object until `close()`. Otherwise `client.counter("n").add()`, which keeps no handle,
# would free the counter at once.
_held: dict[tuple[Link, str], SegmentMapping] = {}
# For each kind that has a RECENT: what `_held` has of it, least recently opened first.
_recent: defaultdict[str, dict[tuple[Link, str], "_Use"]] = defaultdict(dict)
_opens: Counter[str] = Counter()
_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()


@dataclass
class _Use:
    # How many of its kind this process had opened when it was last seen in use.
    seen: int = 0
    handles: "weakref.WeakSet[Handle]" = field(default_factory=weakref.WeakSet)


class Handle:
    """Pickles by reference, and raises once it is closed or its daemon has been replaced.

    Opening a name always asks the daemon, since another process may have removed it.
    """

    KIND: ClassVar[str]
    # Numbers the arrangement of the segment's bytes. Processes that differ in it get Mismatch.
    LAYOUT: ClassVar[int]
    # For a kind that has no state while it is idle. An idle one with no handle is let go once this
    # many others have been opened, so that a loop which names one for each step can run for ever.
    RECENT: ClassVar[int | None] = None

    def __init__(self, mapping: SegmentMapping, timeout: float) -> None:
        self.name = mapping.segment.name
        self.timeout = timeout
        self._mapping: SegmentMapping | None = mapping
        self._trusted_until = 0.0
        with process.no_fork:
            _handles.add(self)
            # An unpickled handle may be of a name since removed, and must not displace the new one.
            _held.setdefault((mapping.link, self.name), mapping)
            if self.RECENT:
                self._let_go_of_old_ones((mapping.link, self.name), self.RECENT)

    @classmethod
    def spec(cls, nbytes: int, **parameters: object) -> pb.Spec:
        """Everyone who opens the name must give the same `parameters`."""
        pairs = {**parameters, "layout": cls.LAYOUT}.items()
        text = " ".join(f"{name}={value}" for name, value in pairs)
        return pb.Spec(kind=cls.KIND, pool="cpu", nbytes=nbytes, parameters=text)

    @classmethod
    def open(cls: type[H], link: Link, request: pb.AcquireRequest, timeout: float) -> H:
        """`timeout` is the client's, for waits that are given none."""
        try:
            mapping = _held[link, request.name] = segments.obtain(link, request)
        except DaemonUnavailable as error:
            old = _held.get((link, request.name))
            if not (marks.is_refusal(error) and old and old.forgotten):
                raise
            # The name may have been of another kind, whose state this class cannot read.
            if old.segment.spec.kind != cls.KIND:
                raise
            if cls._is_owned(old):
                return cls(old, timeout)  # which is the only way to release it
            # With no handle to close, it would otherwise keep its name from use for good.
            if not cls._has_state(old) and not _is_open(old):
                let_go(link, request.name)
            raise
        return cls(mapping, timeout)

    @property
    def mapping(self) -> SegmentMapping:
        """Keep the result for as long as its memory is in use: any thread may call `close`."""
        mapping = self._mapping
        if mapping is None:
            raise InvalidRequest(f"{self} is closed. Open it again with client.{self.KIND}().")
        if time.monotonic() > self._trusted_until:
            self._revalidate(mapping)
        return mapping

    def parameter(self, name: str) -> str:
        """As given to `spec`."""
        return _parameters(self.mapping)[name]

    def close(self) -> None:
        """Let go. The object lives on while another handle, process or `keep` holds it."""
        with process.no_fork:
            mapping, self._mapping = self._mapping, None
            if not mapping or self._is_owned(mapping):
                return
            if mapping.forgotten and not _is_open(mapping):
                mapping.mark = None  # at once, though a traceback may still have the mapping
            if _held.get((mapping.link, self.name)) is mapping:
                del _held[mapping.link, self.name]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), reduce_mapping(self.mapping), self.timeout)

    def __str__(self) -> str:
        return f'{self.KIND} "{self.name}"'

    def __repr__(self) -> str:
        return f"<shmd {self}>"

    @staticmethod
    def _is_idle(mapping: SegmentMapping) -> bool:
        return False

    @staticmethod
    def _is_owned(mapping: SegmentMapping) -> bool:
        """Whether this process counts on keeping all others out, even with no handle open."""
        return False

    @staticmethod
    def _has_state(mapping: SegmentMapping) -> bool:
        """Whether a new object in place of a lost daemon's would lose what the program relies on.

        If so, only the program can give up the name. Otherwise a plain retry would hide the loss.
        """
        return True

    def _let_go_of_old_ones(self, own: tuple[Link, str], keep: int) -> None:
        recent = _recent[self.KIND]
        _opens[self.KIND] += 1
        recent[own] = use = recent.pop(own, None) or _Use()
        use.seen = now = _opens[self.KIND]
        use.handles.add(self)
        # Two for the one that was added, so that those in use do not hold up the rest.
        for key, use in list(itertools.islice(recent.items(), 2)):
            if now - use.seen < keep:
                return
            recent.pop(key, None)
            # It may have been closed since, and its name taken for another kind.
            if not (mapping := _held.get(key)) or mapping.segment.spec.kind != self.KIND:
                continue
            if self._is_idle(mapping) and not any(handle._mapping for handle in use.handles):
                _held.pop(key, None)
            else:
                recent[key], use.seen = use, now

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
        self._trusted_until = time.monotonic() + _TRUST_SECONDS


def held(link: Link, name: str) -> SegmentMapping | None:
    return _held.get((link, name))


def let_go(link: Link, name: str) -> None:
    """After `remove`: from now on only handles keep the object in this process."""
    if (old := _held.pop((link, name), None)) and old.forgotten:
        old.mark = None


def _is_open(mapping: SegmentMapping) -> bool:
    with process.no_fork:
        return any(handle._mapping is mapping for handle in _handles)


def _parameters(mapping: SegmentMapping) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in mapping.segment.spec.parameters.split())


def _rebuild(kind: type[H], reduced: tuple[Any, ...], timeout: float) -> H:
    mapping: SegmentMapping = reduced[0](*reduced[1])
    if (theirs := _parameters(mapping)["layout"]) != str(kind.LAYOUT):
        raise Mismatch(
            f'{kind.KIND} "{mapping.segment.name}" has layout {theirs}, and this process knows '
            f"layout {kind.LAYOUT}. Use one release of shmd in both processes."
        )
    return kind(mapping, timeout)


def _distrust_all() -> None:
    with process.no_fork:
        for handle in _handles:
            handle._trusted_until = 0.0


links.on_new_daemon.append(lambda link: _distrust_all())
process.register(process.AfterFork.DISTRUST_HANDLES, _distrust_all)
