"""Gets the ranks of a job to save into rank 0's work folder, with no collective.

A barrier could hang, because programs also save on rank 0 alone. So rank 0 offers its folder in the
process group's store, and each side waits for the other only for a while. A rank that misses the
offer writes straight to the checkpoint's own path, as it would without shmd.
"""

import contextlib
import json
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from shmd_client.checkpoints.disk import CheckpointError
from shmd_client.process import greenlets
from shmd_client.process.clock import Deadline
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import Timeout

_OFFER = "shmd/folder"
# Added to the count of ranks that came in when no more may, and of those that left if one failed.
_FLAG = 1 << 32
# How long ranks wait for each other at a new place in the program, and where they have met before.
_FIRST_SECONDS, _USUAL_SECONDS = 10, 60
# As long as torch lets a collective take.
_LONGEST_SECONDS = 1800

_patience: dict[object, float] = {}
_tried = set[str]()


def wait_until(condition: Callable[[], object], what: str) -> None:
    if not _comes_true(condition, _LONGEST_SECONDS):
        raise Timeout(f"another process has not finished writing {what}")


def last_offer() -> tuple[str, str]:
    """A checkpoint's path and its work folder, or two empty strings."""
    store = torch_private.default_store()
    target, work = json.loads(store.get(_OFFER)) if store.check([_OFFER]) else ("", "")
    return target, work


def offer(target: str = "", work: str = "") -> None:
    """With no arguments it withdraws the last, which torchrun's store keeps through a restart."""
    torch_private.default_store().set(_OFFER, json.dumps([target, work]))


@contextlib.contextmanager
def leading(target: str, work: str, others: int) -> Iterator[None]:
    """It ends once each rank that came has saved its files."""
    if not others:
        yield
        return
    offer(target, work)
    try:
        yield
        _meet(lambda: _count(work, "in") == others)
    finally:
        came = _count(work, "in", _FLAG) - _FLAG
    wait_until(lambda: _count(work, "out") >= came, target)
    if _count(work, "out") >= _FLAG:
        raise CheckpointError(f"another rank has failed to save {target}")


@contextlib.contextmanager
def following(target: str) -> Iterator[str | None]:
    """Gives rank 0's work folder, if it is saving too."""
    work = ""

    def enter() -> bool:
        nonlocal work
        offered, work = last_offer()
        if offered != target or work in _tried:
            return False
        _tried.add(work)
        return bool(_count(work, "in", 1) < _FLAG)

    if not _meet(enter):
        yield None
        return
    outcome = _FLAG
    try:
        yield work
        outcome = 1
    finally:
        _count(work, "out", outcome)


def _count(work: str, what: str, more: int = 0) -> Any:
    return torch_private.default_store().add(f"shmd/{work[-33:]}/{what}", more)


def _meet(condition: Callable[[], bool]) -> bool:
    """At a place in the program where the ranks have never met, only the first call waits."""
    site = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))
    met = _comes_true(condition, _patience.get(site, _FIRST_SECONDS))
    _patience[site] = _USUAL_SECONDS if met else _patience.get(site, 0)
    return met


def _comes_true(condition: Callable[[], object], seconds: float) -> bool:
    deadline = Deadline(seconds)
    while not condition():
        if deadline.expired:
            return False
        greenlets.sleep(min(0.001 + deadline.spent / 10, 0.1))
    return True
