"""The ranks that save together, or a process by itself. One rank's error is raised in all."""

import pickle
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from shmd_client.torch_glue import private as torch_private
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
        outcomes = self._gather(own) if self.size > 1 else [own]
        if self.rank == 0:
            results = [outcome.result for outcome in outcomes]
            made = _first_failure(outcomes) or self._attempt(lambda: answer(results))
            outcomes = [made] * self.size if made.origin else list(map(_Outcome, made.result))
        received = self._scatter(outcomes) if self.size > 1 else outcomes[0]
        if received.origin:
            undo()
        return cast(U, _result(own if own.origin else received))

    def for_another_thread(self, name: str) -> "Ranks":
        """Collective. The program goes on using its group, so these have connections of their own.

        They can only `coordinate`. `name` is new, and the same in all ranks.
        """
        if self.size > 1 and self.group not in _connected:
            _connected[self.group] = _Connected(self, name)
        return _connected[self.group] if self.size > 1 else self

    def _gather(self, own: _Outcome) -> list[_Outcome]:
        outcomes, first = [own] * self.size, dist.get_global_rank(self.group, 0)
        dist.gather_object(own, None if self.rank else outcomes, first, self.group)
        return outcomes

    def _scatter(self, outcomes: list[_Outcome]) -> _Outcome:
        received, first = outcomes[:1], dist.get_global_rank(self.group, 0)
        dist.scatter_object_list(received, None if self.rank else outcomes, first, self.group)
        return received[0]

    def _attempt(self, work: Callable[[], object]) -> _Outcome:
        try:
            return _Outcome(work())
        except BaseException as error:
            frames = "".join(traceback.format_tb(error.__traceback__, -3)).rstrip()
            return _Outcome(None, error, f"Raised in rank {self.rank}, at:\n{frames}")


class _Connected(Ranks):
    """Over a gloo backend that torch does not know of, so it outlasts `destroy_process_group`."""

    def __init__(self, ranks: Ranks, name: str) -> None:
        self.rank, self.size, library = ranks.rank, ranks.size, cast(Any, dist)
        store = library.PrefixStore(name, torch_private.finished_groups[ranks.group][1])
        self._gloo = library.ProcessGroupGloo(store, self.rank, self.size, dist.default_pg_timeout)

    def _gather(self, own: _Outcome) -> list[_Outcome]:
        if self.rank:
            self._send(own, 0)
        return [own, *map(self._receive, () if self.rank else range(1, self.size))]

    def _scatter(self, outcomes: list[_Outcome]) -> _Outcome:
        for peer in range(1, len(outcomes)):
            self._send(outcomes[peer], peer)
        return self._receive(0) if self.rank else outcomes[0]

    def _send(self, outcome: _Outcome, peer: int) -> None:
        content = pickle.dumps(outcome)
        for part in (len(content).to_bytes(8, "little"), content):
            self._gloo.send([torch.frombuffer(bytearray(part), dtype=torch.uint8)], peer, 0).wait()

    def _receive(self, peer: int) -> _Outcome:
        def part(length: int) -> bytearray:
            content = bytearray(length)
            self._gloo.recv([torch.frombuffer(content, dtype=torch.uint8)], peer, 0).wait()
            return content

        return cast(_Outcome, pickle.loads(part(int.from_bytes(part(8), "little"))))


_connected: "weakref.WeakKeyDictionary[Any, Ranks]" = weakref.WeakKeyDictionary()


def _first_failure(outcomes: list[_Outcome]) -> _Outcome | None:
    return next((outcome for outcome in outcomes if outcome.origin), None)


def _result(outcome: _Outcome) -> Any:
    if outcome.error is None:
        return outcome.result
    if outcome.error.__traceback__ is None:
        vars(outcome.error).setdefault("__notes__", []).append(outcome.origin)
    raise outcome.error
