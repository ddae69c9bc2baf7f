"""Saves a step. Each rank puts its file in memory, and rank 0 then the metadata.

So a save that has its metadata has had all its parts, and each went to a writer. `save` takes the
ranks through that with a planner of our own, and `StepWriter` lets `dcp.save` do so with any.
"""

import contextlib
import dataclasses
import os
from typing import Any, NamedTuple

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shmd_client.checkpoints import disk, saving
from shmd_client.checkpoints.disk import Save
from shmd_client.checkpoints.image import Image
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.ranks import Ranks
from shmd_client.checkpoints.run import Inventory, Run, inventory_of, latest_of_each_step
from shmd_client.checkpoints.saving import Planner
from shmd_client.memory.arguments import parse_count
from shmd_protos.errors import InvalidRequest, ShmdError


class _Request(NamedTuple):
    step: int
    persist: bool
    folder: str
    inventory: Inventory


# Rank 0's answer to a request: that rank's part, and the saves that are whole.
_Order = tuple[Part, list[Save]]


class Saver:
    """One rank's side of one save. Its methods are in the order in which they are called."""

    def __init__(self, run: Run, step: int, persist: bool) -> None:
        self.run, self._step, self._persist = run, step, bool(persist)
        self._found: list[Part] = []
        self._order: _Order | None = None
        # If there is one, the writer does not start on this save until it is closed.
        self.delay: contextlib.ExitStack | None = None

    def request(self) -> _Request:
        step = parse_step(self._step)
        self.run.store.queue.check()
        self._found = self.run.look()
        return _Request(step, self._persist, self.run.folder.path, inventory_of(self._found))

    def answer(self, requests: list[_Request]) -> list[_Order]:
        """On rank 0."""
        first = requests[0]
        for rank, request in enumerate(requests):
            if request[:3] != first[:3]:
                raise InvalidRequest(
                    "all ranks must save the same step, with the same `persist`, to one folder: "
                    f"rank 0 has {first[:3]}, and rank {rank} has {request[:3]}"
                )
        part, whole = self.run.begin(first.step, first.persist, [r.inventory for r in requests])
        return [(part._replace(file=disk.file_of(rank)), whole) for rank in range(part.ranks)]

    def write(self, order: _Order, image: Image) -> None:
        part, whole = self._order = order
        run = self.run
        image.add_bytes(disk.ending(part.save))
        if part.persist and not disk.is_staged(part):
            raise disk.CheckpointError(
                f"{part.folder} was deleted during the save, or is not the same folder on "
                "every node. With several nodes it must be on a shared file system."
            )
        # The newest stay until this save is whole. A whole one is written before it is dropped.
        staying = self._newest(whole)
        unwanted = [old for old in run.ours_among(self._found) if old.save not in staying]
        run.store.drop(old for old in unwanted if Save.of(old) not in whole)
        run.store.make_room([old for old in unwanted if Save.of(old) in whole])
        run.saves = (run.saves & staying) | {part.save}
        run.store.put(part, image, self.delay)

    def finish(self, metadata: bytes) -> None:
        """On rank 0, once every rank has written."""
        assert self._order
        part, image = self._order[0]._replace(file=disk.METADATA), Image()
        image.add_bytes(disk.stamped(metadata, Save.of(part)))
        self.run.store.put(part, image, self.delay)

    def trim(self) -> None:
        """Once all ranks know that the save is whole. What is not yet written stays for now."""
        assert self._order
        part, whole = self._order
        staying, before = self._newest([*whole, Save.of(part)]), self._newest(whole)
        ours = self.run.ours_among(old for old in self._found if old.save in before)
        with contextlib.suppress(ShmdError):  # the next save would do it too
            self.run.store.drop_written(old for old in ours if old.save not in staying)

    def undo(self, order: _Order) -> None:
        """Once all ranks know that the save has failed."""
        part, store = order[0], self.run.store
        with contextlib.suppress(ShmdError, OSError):  # the next save would do it too
            self.run.folder.discard(Save.of(part))
            store.drop([own for own in store.own if own.save == part.save])

    def _newest(self, saves: list[Save]) -> set[str]:
        return {save.id for save in latest_of_each_step(saves)[-self.run.history :]}


def save(saver: Saver, state: dict[str, Any], planner: Planner, ranks: Ranks) -> None:
    def propose() -> tuple[object, _Request]:
        return planner.propose(state, ranks.rank, ranks.size), saver.request()

    def answer(sent: list[Any]) -> list[tuple[Any, _Order]]:
        proposals, requests = map(list, zip(*sent, strict=True))
        return list(zip(planner.share_out(proposals), saver.answer(requests), strict=True))

    def write() -> object:
        image, places = planner.image()
        saver.write(order, image)
        return places

    def finish(places: list[Any]) -> list[None]:
        saver.finish(planner.pickled_metadata(places))
        return [None] * ranks.size

    # The writer waits until the end, so that it takes no core from the rest of the save.
    with contextlib.ExitStack() as saver.delay:
        saver.delay.callback(planner.release)
        share, order = ranks.coordinate(propose, answer)
        planner.compare(share, ranks, lambda: saver.undo(order))
        ranks.coordinate(write, finish, lambda: saver.undo(order))
        saver.trim()


class StepWriter(dcp.StorageWriter):
    """A Saver, for `dcp.save`. `dcp.async_save` calls it from another thread.

    Requests and orders travel in dcp's plans, each in a list that its reader empties. dcp's cache
    of plans drops them, or brings back old ones. Then no rank gets an order, and they ask again.
    """

    def __init__(self, saver: Saver, ranks: Ranks) -> None:
        self._saver, self._lock, self._ranks = saver, saver.run.lock, ranks

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            raise InvalidRequest("a writer has its folder and its step: leave checkpoint_id out")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidRequest("ranks must agree on a step, so use_collectives cannot be False")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        with self._lock.held():
            return dataclasses.replace(plan, storage_data=[self._saver.request()])

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        requests = [request for plan in plans if (request := _taken_from(plan))]
        orders: list[Any] = [None] * len(plans)
        if len(requests) == len(plans):
            with self._lock.held():
                orders = [[order] for order in self._saver.answer(requests)]
        return [dataclasses.replace(p, storage_data=o) for p, o in zip(plans, orders, strict=True)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        with self._lock.held():
            saver = self._saver
            order = _taken_from(plan) or self._ranks.coordinate(saver.request, saver.answer)
            image, places = saving.image_of(plan.items, planner)
            saver.write(order, image)
        # One result for the whole file. One for each item would take longer to send than to save.
        result: Future[list[WriteResult]] = Future()
        result.set_result([WriteResult(MetadataIndex(""), sum(p[3] for p in places), places)])
        return result

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        with self._lock.held():
            places = [result.storage_data for (result,) in results]
            self._saver.finish(saving.pickled(metadata, places))


def _taken_from(plan: dcp.SavePlan) -> Any:
    return (
        plan.storage_data.pop() if type(plan.storage_data) is list and plan.storage_data else None
    )


def parse_step(step: object) -> int:
    return parse_count(step, "a step", 0, 2**63 - 1)
