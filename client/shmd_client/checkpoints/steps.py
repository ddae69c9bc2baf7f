"""shmd.Checkpoints"""

import contextlib
import functools
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from shmd_client.checkpoints import catalog, disk, loading, parts, saving
from shmd_client.checkpoints.catalog import Whole
from shmd_client.checkpoints.disk import Folder
from shmd_client.checkpoints.group import Ranks
from shmd_client.checkpoints.loading import StepReader
from shmd_client.checkpoints.saving import Run, StepWriter
from shmd_client.checkpoints.store import Store
from shmd_client.checkpoints.turns import Turns
from shmd_client.client import Client
from shmd_client.memory import arguments
from shmd_client.memory.arguments import parse_count
from shmd_client.process.collector import without_collection
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest, NotFound, ShmdError

log = logging.getLogger("shmd")

MAX_HISTORY = 1000
# A job that loads what another is saving may find a step gone by the time that it gets to it.
_ATTEMPTS = 5


class Checkpoints:
    """A run's checkpoints: the newest `history` in shared memory, and all that persist in `folder`.

    With a process group, `group` or the default one, every call is collective.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        history: int = 2,
        keep: float | str | None = 3600,
        group: "dist.ProcessGroup | None" = None,
        client: Client | None = None,
    ) -> None:
        self._folder = Folder(parts.real_path(folder))
        self._history = parse_count(history, "history", 1, MAX_HISTORY)
        self._keep, self._group = arguments.parse_keep(keep), group
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise InvalidRequest(f"group is a process group that this rank is in, not {group!r}")
        if not (client is None or isinstance(client, Client)):
            raise InvalidRequest(f"client is a shmd.Client, not {client!r}")
        self._client = Client() if client is None else client
        self._link = self._client._link
        if group is not None:
            torch_private.let_any_group_save()
        self._start()

    def _start(self) -> None:
        store = Store(self._link, self._keep, self._client.timeout)
        self._run, self._turns = Run(self._folder, store, self._history), Turns()
        # The group for which the planner's memory of earlier saves holds. A strong reference would
        # keep its threads past `destroy_process_group`, to be stopped while Python exits.
        self._planned_for: weakref.ref[Any] | None = None
        # What this node had in memory at the last survey.
        self._found: dict[parts.Part, bool] = {}

    @property
    def folder(self) -> str:
        return self._folder.path

    @releasing_on_failure
    def save(self, step: int, state: dict[str, Any], *, persist: bool = True) -> None:
        """Copy `state` to shared memory. With `persist`, another process then writes it to disk."""
        with self._turn() as ranks:
            run = self._run
            group = None if ranks.alone else weakref.ref(ranks.group or dist.group.WORLD)
            planner = run.planner if group == self._planned_for else saving.Planner()
            # A planner is used again only after a save that has succeeded.
            run.planner, planner.state = saving.Planner(), state
            writer = StepWriter(run, step, bool(persist))
            try:
                with _alone_is_fine(ranks):
                    dcp.save({}, storage_writer=writer, planner=planner, process_group=ranks.group)
            except CheckpointException as error:
                with contextlib.suppress(ShmdError, OSError):  # the next save would do it too
                    writer.undo()
                raise _cause_of(error, ranks) from None
            else:
                run.planner, self._planned_for = planner, group
                with contextlib.suppress(ShmdError):  # as above, and the other ranks have succeeded
                    writer.trim()
            finally:
                planner.release()
                run.store.hold_writer(False)

    @releasing_on_failure
    def load(self, state: dict[str, Any]) -> int | None:
        """Fill `state`, in place, from the newest whole step. Returns that, or None if none is."""
        with self._turn() as ranks:
            attempt = functools.partial(self._load, state, ranks)
            for _ in range(_ATTEMPTS - 1):
                with contextlib.suppress(loading.Vanished):
                    return cast("int | None", without_collection(attempt))
            return attempt()

    def steps(self) -> list[int]:
        """Those that are whole, in memory or on disk, in the order in which they were saved."""

        def sound(found: list[Whole], inventories: list[catalog.Inventory]) -> list[int]:
            in_memory = {save for inventory in inventories for _, save in inventory}
            return [w.save.step for w in found if w.save in in_memory or self._is_sound(w)]

        with self._turn() as ranks:
            inventories = ranks.each(lambda: saving.inventory_of(self._run.parts()))
            return ranks.one(lambda: sound(catalog.survey(self._folder, inventories), inventories))

    def wait(self, timeout: float | None = None) -> None:
        """Until all that is to persist is on disk. With None, for the client's timeout."""

        def written() -> None:
            seconds = None if timeout is None else arguments.parse_timeout(timeout)
            with self._run.lock:
                self._run.resume(self._run.store.find(self.folder))
                self._run.store.wait(self._run.store.pending, seconds)

        with self._turn() as ranks:
            ranks.each(written)
            ranks.one(self._commit_all)

    def writer(self, step: int, *, persist: bool = True) -> dcp.StorageWriter:
        """For `dcp.save`, which must be given the same process group."""
        with self._turn():
            step = parse_count(step, "a step", 0, saving.MAX_STEP)
            return StepWriter(self._run, step, bool(persist))

    def reader(self, step: int) -> dcp.StorageReader:
        """For `dcp.load`, which must be given the same process group."""
        with self._turn() as ranks:
            check = functools.partial(parse_count, step, "a step", 0, saving.MAX_STEP)
            found = {whole.save.step: whole for whole in self._survey(ranks, check)}
            step = check()
            if step not in found:
                newest = ", ".join(map(str, list(found)[-5:]))
                others = f"Its newest are {newest}." if found else "It has none."
                raise NotFound(f"{self.folder} has no whole step {step}. {others}")
            return StepReader(self._link, self._folder, found[step], self._found, ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        options: dict[str, Any] = {
            "history": self._history,
            "keep": self._keep,
            "group": self._group,
        }
        return functools.partial(type(self), client=self._client, **options), (self.folder,)

    def __repr__(self) -> str:
        return f"shmd.Checkpoints({self.folder!r}, history={self._history})"

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Ranks]:
        if self._run.store.pid != os.getpid():
            self._start()  # the parts and the writer are our parent's
        with self._turns.take():
            yield Ranks(self._group)

    def _survey(self, ranks: Ranks, check: Callable[[], object]) -> list[Whole]:
        """Also takes over what an earlier job left on these nodes. `check` is for arguments."""
        run, folder = self._run, self._folder

        def inventory() -> catalog.Inventory:
            check()
            with run.lock:
                self._found = run.parts()
                run.resume(self._found)
            return saving.inventory_of(self._found)

        def survey() -> list[Whole]:
            # The last writer may have been killed just short of this. A load can do without it.
            with contextlib.suppress(OSError):
                for save in folder.staged():
                    folder.commit(save)
            return catalog.survey(folder, inventories)

        inventories = ranks.each(inventory)
        return ranks.one(survey)

    def _load(self, state: dict[str, Any], ranks: Ranks) -> int | None:
        if not (found := self._survey(ranks, lambda: saving.check_state(state))):
            return None
        StepReader(self._link, self._folder, found[-1], self._found, ranks).load(state)
        step, highest = found[-1].save.step, max(whole.save.step for whole in found)
        if step < highest and not ranks.rank:
            text = "loaded step %d of %s, since it was saved after step %d"
            log.warning(text, step, self.folder, highest)
        return step

    def _is_sound(self, whole: Whole) -> bool:
        try:
            loading.check_on_disk(self._link, self._folder, whole.save)
        except loading.Vanished:
            return False
        except disk.CheckpointError as error:
            log.warning("%s", error)
            return False
        return True

    def _commit_all(self) -> None:
        """Writers do this, but on a network file system each may have missed the other's file."""
        run, folder = self._run, self._folder
        with disk.explained(f"write checkpoints in {folder.path}"):
            owed, run.owed = run.owed, ""
            if owed and owed != folder.run():
                raise disk.CheckpointError(f"{folder.path} was deleted, with the steps saved in it")
            folder.sweep()
            for save in folder.staged():
                folder.commit(save)
                if save.id in run.saves and os.path.exists(folder.staging(save)):
                    raise disk.CheckpointError(
                        f"{folder.step(save.step)} cannot be written: a part of it is missing"
                    )


@contextlib.contextmanager
def _alone_is_fine(ranks: Ranks) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if ranks.alone:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "torch.distributed is .*unavailable")
        yield


def _cause_of(error: CheckpointException, ranks: Ranks) -> BaseException:
    """dcp's wrapper is no Exception, so `except Exception` would miss it."""
    failed = ranks.rank if ranks.rank in error.failures else min(error.failures)
    cause, frames = error.failures[failed]
    if cause.__traceback__ is None:  # it has been pickled
        note = f"Raised in rank {failed}, at:\n{''.join(frames.format()[-3:])}".rstrip()
        vars(cause).setdefault("__notes__", []).append(note)
    error.failures.clear()
    return cause
