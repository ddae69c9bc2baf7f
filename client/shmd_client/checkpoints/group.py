"""The ranks that save together, or a process by itself."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from shmd_protos.errors import InvalidRequest

T = TypeVar("T")


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        """With None, the default group if there is one, as in dcp."""
        self.group = group
        self.alone = not (dist.is_available() and dist.is_initialized())
        self.rank = 0 if self.alone else dist.get_rank(group)
        self.size = 1 if self.alone else dist.get_world_size(group)
        if self.rank < 0:
            raise InvalidRequest("this rank is not in the process group of these checkpoints")

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If any raises, all do."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            result = work()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, error), self.group)
            raise
        dist.all_gather_object(outcomes, (result, None), self.group)
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for result, _ in outcomes]

    def one(self, work: Callable[[], T], rank: int = 0) -> T:
        """Only that rank does the work. All get its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == rank:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[1] = error
        source = rank if self.group is None else dist.get_global_rank(self.group, rank)
        dist.broadcast_object_list(outcome, source, self.group)
        if outcome[1]:
            raise outcome.pop()
        result: T = outcome[0]
        return result
