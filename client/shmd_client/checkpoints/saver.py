"""Saves a step. Each rank puts its file in memory, and rank 0 then the metadata.

So a save that has its metadata has had all its parts, and each went to a writer. `save` takes the
ranks through that with a planner of our own, and `StepWriter` lets `dcp.save` do so with any.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shmd_client.checkpoints import disk, ending, mounts, retention, saving, stamps
from shmd_client.checkpoints.disk import Save
from shmd_client.checkpoints.image import Image
from shmd_client.checkpoints.overlap import Overlap
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.ranks import Ranks
from shmd_client.checkpoints.run import Order, Run
from shmd_client.checkpoints.saving import Planner
from shmd_client.checkpoints.survey import Inventory
from shmd_client.link.link import new_id
from shmd_client.memory.arguments import parse_count
from shmd_client.process.collector import without_collection
from shmd_protos.errors import InvalidRequest, ShmdError


class _Request(NamedTuple):
    step: int
    persist: bool
    folder: str
    inventory: Inventory
    loss: float | None


class Saver:
    """One rank's side of one save. Its methods are in the order in which they are called."""

    def __init__(self, run: Run, step: int, persist: bool, loss: Any = None) -> None:
        self.run, self.step, self._persist, self.loss = run, step, bool(persist), loss
        self._found: list[Part] = []
        self._order: Order | None = None
        # If there is one, the writer does not start on this save until it is closed.
        self.delay: contextlib.ExitStack | None = None

    def request(self) -> _Request:
        step, loss = parse_step(self.step), retention.parse_loss(self.loss)
        self._found = self.run.look(saving=True)
        inventory = self.run.inventory(self._found)
        return _Request(step, self._persist, self.run.folder.path, inventory, loss)

    def answer(self, requests: list[_Request]) -> list[Order]:
        """On rank 0."""
        first = requests[0]
        for rank, request in enumerate(requests):
            if request[:3] != first[:3]:
                raise InvalidRequest(
                    "all ranks must save the same step, with the same `persist`, to one folder: "
                    f"rank 0 has {first[:3]}, and rank {rank} has {request[:3]}"
                )
        self.loss = retention.mean_of(request.loss for request in requests)
        order = self.run.begin(first.step, first.persist, [r.inventory for r in requests])
        files = map(disk.file_of, range(len(requests)))
        return [order._replace(part=order.part._replace(file=file)) for file in files]

    def write(self, order: Order, image: Image) -> None:
        run, queue = self.run, self.run.store.queue
        self._order = order = order._replace(part=order.part._replace(volume=run.volume))
        part, self._found = order.part, run.settle(self._found, order.verdict, saving=True)
        image.add_bytes(stamps.ending(part.save))
        if part.persist:
            if not (run.folder.is_url and run.saves):  # a bucket is slow to ask
                self._check_folder(part)
            queue.check()
            # Or a disk that is always slower than the saves would fill the pool.
            oldest = sorted({old.save for old in queue.pending})[: -run.history]
            queue.wait_for_room([old for old in queue.pending if old.save in oldest])
        queue.keep_going()
        # The newest stay until this save is whole, and any other until it is written.
        staying = run.staying(order.verdict.whole)
        run.store.drop_written(old for old in self._found if old.save not in staying)
        run.saves.add(part.save)
        unwanted = [old for old in queue.pending if old.save not in staying]
        self._written = run.store.put(part, image, self.delay, unwanted), image.gpus

    def finish(self, metadata: bytes) -> None:
        """On rank 0, once every rank has written."""
        assert self._order
        part, image = self._order.part._replace(file=disk.METADATA), Image()
        keep = self.run.rule if self.run.rule != retention.Rule() else None
        image.add_bytes(stamps.stamped(metadata, part.save, part.ranks, loss=self.loss, keep=keep))
        staying = self.run.staying(self._order.verdict.whole) | {part.save}
        unwanted = [old for old in self.run.store.queue.pending if old.save not in staying]
        self.run.store.put(part, image, self.delay, unwanted)
        if part.persist:
            self.run.sent_to_disk(Save.of(part))

    def note_as_last(self) -> None:
        assert self._order
        part, store = self._order.part, self.run.store
        last = [own for own in store.own.values() if own.save == part.save]
        ending.note(part.folder, store, last)

    def trim(self) -> None:
        """Once all ranks know that the save is whole. What is not yet written stays for now."""
        assert self._order
        self.note_as_last()
        whole, run = self._order.verdict.whole, self.run
        unwanted = run.staying(whole) - run.staying([*whole, Save.of(self._order.part)])
        with contextlib.suppress(ShmdError):  # the next save would do it too
            run.store.drop_written(old for old in self._found if old.save in unwanted)
        if len({own.save for own in run.store.own.values()}) <= run.history:
            run.store.make_spare(*self._written)

    def undo(self, order: Order) -> None:
        """Once all ranks know that the save has failed."""
        part, store = order.part, self.run.store
        self.run.saves.discard(part.save)
        with contextlib.suppress(ShmdError, OSError):  # the next save would do it too
            store.drop([own for own in store.own.values() if own.save == part.save])
        if part.persist:
            with contextlib.suppress(OSError):
                self.run.folder.discard(Save.of(part))
            self.run.read_again()  # if the folder is away, a later save clears this one up

    def _check_folder(self, part: Part) -> None:
        with disk.explained(f"save checkpoints in {part.folder}"):
            if not any(disk.is_staged(part) for _ in mounts.attempts()):
                raise disk.CheckpointError(
                    f"{part.folder} was deleted during the save, or is not the same folder on "
                    "every node. With several nodes it must be on a shared file system."
                )


def save(saver: Saver, state: dict[str, Any], planner: Planner, ranks: Ranks) -> None:
    # The writer waits until the end, so that it takes no core from the rest of the save.
    with contextlib.ExitStack() as saver.delay:
        without_collection(lambda: _complete(saver, planner, ranks, lambda: planner.take(state)))


def start(saver: Saver, state: dict[str, Any], planner: Planner, ranks: Ranks) -> Overlap:
    """As `save`, but a thread does all that comes after the ranks have taken their states apart."""
    taken: list[tuple[int, Overlap]] = []

    def take() -> None:
        saver.loss = retention.parse_loss(saver.loss)  # now, since a tensor may change
        taken.append((parse_step(saver.step), Overlap(planner.take(state))))

    def agree(sent: list[Any]) -> list[str]:
        _check_overlap(sent)
        return [new_id()] * ranks.size

    name = without_collection(lambda: ranks.coordinate(take, agree))
    (step, overlap), side = taken.pop(), ranks.for_another_thread(name)
    overlap.start(step, lambda: _complete(saver, planner, side, check=overlap.check))
    return overlap


def _complete(
    saver: Saver,
    planner: Planner,
    ranks: Ranks,
    take: Callable[[], object] = int,
    check: Callable[[], object] = int,
) -> None:
    def propose() -> tuple[object, _Request]:
        take()
        return planner.propose(), saver.request()

    def answer(sent: list[Any]) -> list[tuple[Any, Order]]:
        _check_overlap(sent)
        proposals, requests = map(list, zip(*sent, strict=True))
        return list(zip(planner.share_out(proposals), saver.answer(requests), strict=True))

    def write() -> object:
        image, places = planner.image()
        image.check = check
        saver.write(order, image)
        return places

    def finish(places: list[Any]) -> list[None]:
        saver.finish(planner.pickled_metadata(places))
        return [None] * ranks.size

    try:
        share, order = ranks.coordinate(propose, answer)
        planner.compare(share, ranks, lambda: saver.undo(order))
        ranks.coordinate(write, finish, lambda: saver.undo(order))
        saver.trim()
    finally:
        planner.release()


def _check_overlap(sent: list[Any]) -> None:
    """A rank that overlaps begins by sending None."""
    if 0 < sent.count(None) < len(sent):
        raise InvalidRequest(f"rank {sent.index(None)} has overlap=True, so all ranks must have it")


class StepWriter(dcp.StorageWriter):
    """A Saver, for `dcp.save`. `dcp.async_save` calls it from another thread.

    Requests and orders travel in dcp's plans, each in a list that its reader empties. dcp's cache
    of plans drops them, or brings back old ones. Then no rank gets an order, and they ask again.
    """

    def __init__(self, saver: Saver, ranks: Ranks, again: tuple[Any, ...]) -> None:
        """`again` makes one in another process, for the process mode of `dcp.async_save`."""
        self._saver, self._lock, self._ranks, self._again = saver, saver.run.lock, ranks, again

    def __reduce__(self) -> tuple[Any, ...]:
        return self._again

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
            saver.note_as_last()  # only rank 0 hears how the save ends
        # One result for the whole file. One for each item would take longer to send than to save.
        result: Future[list[WriteResult]] = Future()
        result.set_result([WriteResult(MetadataIndex(""), sum(p[3] for p in places), places)])
        return result

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        with self._lock.held():
            places = [result.storage_data for (result,) in results]
            self._saver.finish(saving.pickled(metadata, places))
            self._saver.note_as_last()


def _taken_from(plan: dcp.SavePlan) -> Any:
    return (
        plan.storage_data.pop() if type(plan.storage_data) is list and plan.storage_data else None
    )


def parse_step(step: object) -> int:
    return parse_count(step, "a step", 0, 2**63 - 1)
