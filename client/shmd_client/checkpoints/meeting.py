"""Gets the ranks of a job to save into rank 0's work folder, with no collective.

A barrier could hang, because programs also save on rank 0 alone. So rank 0 offers its folder in the
process group's store, and each side waits for the other only for a while. A rank that misses the
offer writes straight to the checkpoint's own path. If it is late it waits for the commit, and if it
is early rank 0 does. So the folder is whole or absent once all have returned, as without shmd.
"""

import contextlib
import hashlib
import json
import os
import traceback
from collections.abc import Callable, Iterator

from shmd_client.checkpoints.disk import CheckpointError
from shmd_client.process import greenlets
from shmd_client.process.clock import Deadline
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import Timeout

_OFFER = "shmd/folder"
# Added to the count of ranks that came in when no more may, and of those that left if one failed.
_FLAG = 1 << 32
# How long ranks wait at a new place in the program. Rank 0 is often alone, or the last to come.
_LEADER_SECONDS, _FOLLOWER_SECONDS = 1, 10
# And at a place where the other side came last time.
_USUAL_SECONDS = 60
# As long as torch lets a collective take.
_LONGEST_SECONDS = 1800

# For each place in the program: whether the other side came last time, even if too late.
_came: dict[object, Callable[[], object]] = {}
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
def leading(target: str, work: str, others: int) -> Iterator[Callable[[], int]]:
    """It ends once each rank that came has saved. It gives a count of those that were too early."""
    early = 0
    if not others:
        yield int
        return
    offer(target, work)
    try:
        yield lambda: early
        _meet(
            lambda: _count(work, "in") + _count(target, "early") >= others,
            _LEADER_SECONDS,
            lambda: early or _count(work, "in") > _FLAG,
        )
    finally:
        came = _count(work, "in", _FLAG) - _FLAG
        _count(target, "early", -(early := _count(target, "early")))
    wait_until(lambda: _count(work, "out") >= came, target)
    if _count(work, "out") >= _FLAG:
        raise CheckpointError(f"another rank has failed to save {target}")


@contextlib.contextmanager
def following(target: str) -> Iterator[str | None]:
    """Gives rank 0's work folder, if it is saving too."""
    work, tried = "", len(_tried)

    def enter() -> bool:
        nonlocal work
        offered, work = last_offer()
        if offered != target or work in _tried:
            return False
        _tried.add(work)  # if it is closed, it may be that of an earlier save by rank 0 alone
        return _count(work, "in", 1) < _FLAG

    if not _meet(enter, _FOLLOWER_SECONDS, lambda: not _count(target, "early")):
        _count(target, "early", int(len(_tried) == tried))
        if not enter():  # once more, since rank 0 may have missed that count
            yield None
            return
    outcome = _FLAG
    try:
        yield work
        outcome = 1
    finally:
        _count(work, "out", outcome)


def _count(path: str, what: str, more: int = 0) -> int:
    key = hashlib.sha256(os.fsencode(path)).hexdigest()
    return int(torch_private.default_store().add(f"shmd/{key}/{what}", more))


def _meet(condition: Callable[[], bool], first: float, came: Callable[[], object]) -> bool:
    site = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))
    seconds = _USUAL_SECONDS * bool(_came[site]()) if site in _came else first
    _came[site] = came
    return _comes_true(condition, seconds)


def _comes_true(condition: Callable[[], object], seconds: float) -> bool:
    deadline = Deadline(seconds)
    while not condition():
        if deadline.expired:
            return False
        greenlets.sleep(min(0.001 + deadline.spent / 10, 0.1))
    return True
