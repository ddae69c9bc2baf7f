"""Timing, and the rows of the table."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    peer: str
    result: str
    target: str
    # None where there is no target.
    met: bool | None
    # The peer's name and its time over ours, where the peer is another way to do the work.
    speedup: tuple[str, float] | None = None


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def medians(*contenders: Callable[[], object], rounds: int, calls: int = 1) -> list[float]:
    """Median seconds a call. They take turns, so that a noisy moment hits all of them alike."""
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, times in zip(contenders, samples, strict=True):
            began = time.perf_counter()
            for _ in range(calls):
                contender()
            times.append((time.perf_counter() - began) / calls)
    return [statistics.median(times[1:]) for times in samples]


def faster(work: str, ours: float, peer: str, theirs: float, at_least: float | None) -> Row:
    """How many times faster than the peer."""
    ratio = theirs / ours
    target, met = ("", None) if at_least is None else (f">= {at_least:g}x", ratio >= at_least)
    result = f"{ratio:.2f}x faster"
    against = f"{peer} {duration(theirs)}"
    return Row(work, duration(ours), against, result, target, met, (peer, ratio))


def within(work: str, ours: float, peer: str, theirs: float, at_most: float | None) -> Row:
    """How many times the peer's time."""
    ratio = ours / theirs
    target, met = ("", None) if at_most is None else (f"<= {at_most:g}x", ratio <= at_most)
    result = f"{ratio:.2f}x the time"
    return Row(work, duration(ours), f"{peer} {duration(theirs)}", result, target, met)
