"""Timing, and the rows of the table."""

import functools
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shmd_protos.units import format_size


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    # The peer's name and settings. With `work`, it identifies the row.
    peer: str
    result: str
    target: str
    # None where there is no target.
    met: bool | None
    # The peer's figure.
    theirs: str = ""
    # The peer's time over ours, where the peer is another way to do the work.
    speedup: float | None = None

    def cells(self) -> dict[str, str]:
        """The row's text, by the heading of its column."""
        verdict = {True: ": met", False: ": **missed**", None: ""}[self.met]
        return {
            "Work": self.work,
            "Peer": self.peer,
            "shmd": self.ours,
            "The peer": self.theirs,
            "Result": self.result,
            "Target": self.target + verdict,
        }


def listed(me: object, rows: Callable[..., Iterable[Row]], *arguments: object) -> list[Row]:
    """For `Rank.run`, which cannot return a generator."""
    return list(rows(me, *arguments))


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if seconds * scale >= 0.9995:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def seconds_of(work: Callable[[], object], calls: int = 1) -> float:
    """Mean seconds a call."""
    began = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - began) / calls


def in_turns(*contenders: Callable[[], float], rounds: int, warm_up: int = 1) -> list[float]:
    """The median of what each returns. They take turns, so that noise hits all of them alike."""
    samples = [[contender() for contender in contenders] for _ in range(warm_up + rounds)]
    return [statistics.median(figures) for figures in zip(*samples[warm_up:], strict=True)]


def medians(*contenders: Callable[[], object], rounds: int, calls: int = 1) -> list[float]:
    """Median seconds a call, taken in turns."""
    return in_turns(*(functools.partial(seconds_of, c, calls) for c in contenders), rounds=rounds)


def faster(work: str, ours: float, peer: str, theirs: float, at_least: float | None) -> Row:
    """How many times faster than the peer."""
    ratio = theirs / ours
    target, met = ("", None) if at_least is None else (f">= {at_least:g}x", ratio >= at_least)
    result = f"{_multiple(ratio)} {'faster' if ratio >= 1 else 'as fast'}"
    return Row(work, duration(ours), peer, result, target, met, duration(theirs), ratio)


def within(work: str, ours: float, peer: str, theirs: float, at_most: float | None) -> Row:
    """How many times the peer's time."""
    ratio = ours / theirs
    target, met = ("", None) if at_most is None else (f"<= {at_most:g}x", ratio <= at_most)
    result = f"{_multiple(ratio)} the time"
    return Row(work, duration(ours), peer, result, target, met, duration(theirs))


def memory(work: str, ours: float, peer: str, theirs: float, under: float | None = None) -> Row:
    """How many times the peer's bytes."""
    ratio = ours / theirs
    target, met = ("", None) if under is None else (f"< {under:g}x", ratio < under)
    result = f"{_multiple(ratio)} the memory"
    return Row(work, format_size(int(ours)), peer, result, target, met, format_size(int(theirs)))


def _multiple(ratio: float) -> str:
    decimals = 0 if ratio >= 100 else 1 if ratio >= 10 else 2 if ratio >= 0.1 else 3
    return f"{ratio:.{decimals}f}x"
