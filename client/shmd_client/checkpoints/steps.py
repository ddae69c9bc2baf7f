"""shmd.Checkpoints"""

import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from shmd_client.checkpoints import parts, saver, saving, source
from shmd_client.checkpoints.disk import CheckpointError as CheckpointError
from shmd_client.checkpoints.disk import Folder
from shmd_client.checkpoints.loading import StepReader
from shmd_client.checkpoints.ranks import Ranks
from shmd_client.checkpoints.run import Inventory, Placement, Run, inventory_of
from shmd_client.checkpoints.saver import Saver, parse_step
from shmd_client.checkpoints.store import Store
from shmd_client.client import Client
from shmd_client.memory import arguments
from shmd_client.process.collector import without_collection
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest, NotFound

log = logging.getLogger("shmd")

MAX_HISTORY = 1000
# A job that loads what another is saving may find a step gone by the time that it gets to it.
_ATTEMPTS = 5


class Checkpoints:
    """A run's checkpoints: the newest in shared memory, and all that persist in `folder`.

    With a process group every rank makes each call, and one rank's error is raised in all. During a
    call, the program's handlers of SIGTERM, SIGUSR1, SIGUSR2, SIGHUP and SIGINT are put off.

    Args:
        folder: A local or mounted folder, which all nodes share. Its real path identifies the run.
        history: How many steps stay in memory, from 1 to 1,000. A running job has one copy more.
        keep: Seconds that they stay there after the job's end. None is 0, and "forever" has no end.
        group: The process group. By default the default group, if there is one.
        client: The `Client` whose daemon and timeout are used. By default a new one.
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
        self._history = arguments.parse_count(history, "history", 1, MAX_HISTORY)
        self._keep, self._group = arguments.parse_keep(keep), group
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise InvalidRequest(f"group is a process group that this rank is in, not {group!r}")
        if not (client is None or isinstance(client, Client)):
            raise InvalidRequest(f"client is a shmd.Client, not {client!r}")
        self._client = Client() if client is None else client
        self._start()

    def _start(self) -> None:
        store = Store(self._client._link, self._keep, self._client.timeout)
        self._run = Run(self._folder, store, self._history)
        # The planner of the last save, if that succeeded, by its group. A strong reference would
        # keep the group's threads past `destroy_process_group`, to be stopped while Python exits.
        self._planners: dict[weakref.ref[Any] | None, saving.Planner] = {}

    @property
    def folder(self) -> str:
        """The folder's real path."""
        return self._folder.path

    @releasing_on_failure
    def save(self, step: int, state: dict[str, Any], *, persist: bool = True) -> None:
        """Copy `state` to shared memory. With `persist`, another process then writes it to disk.

        `step` is an integer from 0 up, and saving a number again replaces that step. `state` is a
        dict of tensors, DTensors, objects with `state_dict` and `load_state_dict`, and values that
        can be pickled. A key that several ranks have is stored once.

        Raises:
            InvalidRequest: The ranks differ in step, `persist` or folder, or an argument is bad.
            OutOfMemory: The pool is full. Earlier steps are intact.
            CheckpointError: The folder cannot be written, or an earlier step's write has failed.
            Timeout: The oldest step in memory was not on disk within the client's timeout.
        """
        with self._call() as ranks:
            group = ranks.group and weakref.ref(ranks.group)
            planner, self._planners = self._planners.get(group) or saving.Planner(), {}
            saver.save(Saver(self._run, step, persist), state, planner, ranks)
            self._planners = {group: planner}

    @releasing_on_failure
    def load(self, state: dict[str, Any]) -> int | None:
        """Fill `state` in place from the whole step that was saved last. Returns that, or None.

        `state` is as for `save`, and may leave out top-level keys. The number of ranks may differ
        from the saved job's. It also resumes the writes that a dead job left on these nodes.

        Raises:
            Mismatch: `state` does not fit the step. Nothing was loaded.
            CheckpointError: The step is damaged, or is no checkpoint. Nothing was loaded.
        """
        with self._call() as ranks:
            attempt = functools.partial(self._load, state, ranks)
            for _ in range(_ATTEMPTS - 1):
                with contextlib.suppress(source.Vanished):
                    return cast("int | None", without_collection(attempt))
            return attempt()

    def steps(self) -> list[int]:
        """The whole steps, in memory or on disk, in the order in which they were saved.

        It leaves out, with a warning, one that has a file that is missing, short or another save's.
        """

        def sound(inventories: list[Inventory]) -> list[list[int]]:
            in_memory = {save for inventory in inventories for _, save in inventory}
            saves = [placement.save for placement in self._run.survey(inventories)]
            steps = [s.step for s in saves if s in in_memory or source.is_sound(self._run, s)]
            return [steps] * len(inventories)

        with self._call() as ranks:
            return ranks.coordinate(lambda: inventory_of(self._run.look(resume=False)), sound)

    def wait(self, timeout: float | None = None) -> None:
        """Wait until all that is to persist is on disk, a dead job's steps on these nodes included.

        Raises:
            Timeout: It took more than `timeout` seconds. None is the client's timeout.
            CheckpointError: A write has failed, or the folder was deleted.
        """

        def written() -> None:
            seconds = None if timeout is None else arguments.parse_timeout(timeout)
            self._run.resume(self._run.store.find(self.folder))
            self._run.store.queue.wait(timeout=seconds)

        with self._call() as ranks:
            ranks.each(written)
            ranks.one(self._run.confirm)

    def writer(self, step: int, *, persist: bool = True) -> dcp.StorageWriter:
        """For `dcp.save(state, storage_writer=...)`, which then saves that step as `save` does.

        Give `dcp.save` the same process group. It wraps errors in its `CheckpointException`.
        """
        torch_private.let_any_group_save()
        with self._call() as ranks:
            return saver.StepWriter(Saver(self._run, parse_step(step), persist), ranks)

    def reader(self, step: int) -> dcp.StorageReader:
        """For `dcp.load(state, storage_reader=...)`, which can load part of any whole step.

        Give `dcp.load` the same process group. Raises `NotFound` if there is no such step.
        """
        torch_private.let_any_group_save()
        with self._call() as ranks:
            placements, found = self._survey(ranks, lambda: parse_step(step))
            by_step, step = {one.save.step: one for one in placements}, parse_step(step)
            if step not in by_step:
                newest = ", ".join(map(str, list(by_step)[-5:]))
                others = f"Its newest are {newest}." if by_step else "It has none."
                raise NotFound(f"{self.folder} has no whole step {step}. {others}")
            return StepReader(source.OpenStep(self._run, by_step[step], found, ranks))

    def __reduce__(self) -> tuple[Any, ...]:
        options: Any = {"history": self._history, "keep": self._keep, "group": self._group}
        return functools.partial(type(self), client=self._client, **options), (self.folder,)

    def __repr__(self) -> str:
        return f"shmd.Checkpoints({self.folder!r}, history={self._history})"

    @contextlib.contextmanager
    def _call(self) -> Iterator[Ranks]:
        if self._run.store.pid != os.getpid():
            self._start()  # the parts and the writer are our parent's
        with self._run.lock.held():
            yield Ranks(self._group)

    def _survey(
        self, ranks: Ranks, check_arguments: Callable[[], object]
    ) -> tuple[list[Placement], list[parts.Part]]:
        """All steps, oldest first, and the parts on this node."""
        found: list[parts.Part] = []

        def look() -> Inventory:
            check_arguments()
            found.extend(self._run.look())
            return inventory_of(found)

        def survey(inventories: list[Inventory]) -> list[list[Placement]]:
            # The last writer may have been killed just short of this. A load can do without it.
            with contextlib.suppress(OSError):
                self._folder.commit_all()
            return [self._run.survey(inventories)] * ranks.size

        return ranks.coordinate(look, survey), found

    def _load(self, state: dict[str, Any], ranks: Ranks) -> int | None:
        placements, found = self._survey(ranks, lambda: saving.check_state(state))
        if not (steps := [placement.save.step for placement in placements]):
            return None
        StepReader(source.OpenStep(self._run, placements[-1], found, ranks)).load(state)
        if steps[-1] < max(steps) and not ranks.rank:
            text = "loaded step %d of %s, since it was saved after step %d"
            log.warning(text, steps[-1], self.folder, max(steps))
        return steps[-1]
