"""The ranks that save together, or a process by itself. One rank's error is raised in all."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch.distributed as dist

from shmd_protos.errors import InvalidRequest

T = TypeVar("T")
U = TypeVar("U")


class _Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    # Where the error was raised, which pickling it would lose. Empty if there was none.
    origin: str = ""


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        """With None, the default group if there is one, as in dcp."""
        alone = not (dist.is_available() and dist.is_initialized())
        self.group: Any = None if alone else group or dist.group.WORLD
        self.rank = 0 if alone else dist.get_rank(group)
        self.size = 1 if alone else dist.get_world_size(group)
        if self.rank < 0:
            raise InvalidRequest("this rank is not in the process group of these checkpoints")

    def each(self, work: Callable[[], T]) -> T:
        """Every rank does the work, and keeps its own result."""
        if self.size == 1:
            return work()
        own = self._attempt(work)
        outcomes = [own] * self.size
        dist.all_gather_object(outcomes, own._replace(result=None), self.group)
        return cast(T, _result(_first_failure([own, *outcomes]) or own))

    def one(self, work: Callable[[], T], rank: int = 0) -> T:
        """Only that rank does the work, and all get its result."""
        if self.size == 1:
            return work()
        outcome = [self._attempt(work) if rank == self.rank else _Outcome()]
        dist.broadcast_object_list(outcome, dist.get_global_rank(self.group, rank), self.group)
        return cast(T, _result(outcome.pop()))

    def coordinate(
        self,
        work: Callable[[], T],
        answer: Callable[[list[T]], Sequence[U]],
        undo: Callable[[], object] = int,
    ) -> U:
        """Every rank does the work. From all the results, rank 0 makes an answer for each rank.

        `undo` runs if all ranks raise. It does not if the group itself fails, since other ranks may
        have had their answers by then.
        """
        own = self._attempt(work)
        outcomes, leads = [own] * self.size, self.rank == 0
        if self.size > 1:
            first = dist.get_global_rank(self.group, 0)
            dist.gather_object(own, outcomes if leads else None, first, self.group)
        if leads:
            results = [outcome.result for outcome in outcomes]
            made = _first_failure(outcomes) or self._attempt(lambda: answer(results))
            outcomes = [made] * self.size if made.origin else list(map(_Outcome, made.result))
        received = outcomes[:1]
        if self.size > 1:
            dist.scatter_object_list(received, outcomes if leads else None, first, self.group)
        if received[0].origin:
            undo()
        return cast(U, _result(own if own.origin else received[0]))

    def _attempt(self, work: Callable[[], object]) -> _Outcome:
        try:
            return _Outcome(work())
        except BaseException as error:
            frames = "".join(traceback.format_tb(error.__traceback__, -3)).rstrip()
            return _Outcome(None, error, f"Raised in rank {self.rank}, at:\n{frames}")


def _first_failure(outcomes: list[_Outcome]) -> _Outcome | None:
    return next((outcome for outcome in outcomes if outcome.origin), None)


def _result(outcome: _Outcome) -> Any:
    if outcome.error is None:
        return outcome.result
    if outcome.error.__traceback__ is None:
        vars(outcome.error).setdefault("__notes__", []).append(outcome.origin)
    raise outcome.error
