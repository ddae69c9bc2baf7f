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

from shmd_client.checkpoints import buckets, claim, ending, mounts, parts, saver, saving, source
from shmd_client.checkpoints.disk import CheckpointError as CheckpointError
from shmd_client.checkpoints.disk import Folder, Save
from shmd_client.checkpoints.loading import StepReader
from shmd_client.checkpoints.overlap import Overlap
from shmd_client.checkpoints.ranks import Ranks
from shmd_client.checkpoints.retention import Rule, parse_loss
from shmd_client.checkpoints.run import Run
from shmd_client.checkpoints.saver import Saver, parse_step
from shmd_client.checkpoints.store import Store
from shmd_client.checkpoints.survey import Placement, Survey
from shmd_client.client import Client
from shmd_client.memory import arguments
from shmd_client.objects.progress import Progress
from shmd_client.process.collector import without_collection
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_client.torch_glue import private as torch_private
from shmd_protos.errors import InvalidRequest

log = logging.getLogger("shmd")

MAX_HISTORY = 1000
# A job that loads what another is saving may find a step gone by the time that it gets to it.
_ATTEMPTS = 5


class Checkpoints:
    """A run's checkpoints: the newest in shared memory, and all that persist in `folder`.

    With a process group every rank makes each call, and one rank's error is raised in all. During a
    call, the program's handlers of SIGTERM, SIGUSR1, SIGUSR2, SIGHUP and SIGINT are put off. If any
    step of the run is on disk, a process that exits cleanly also writes the last that it saved.

    Args:
        folder: A folder that all nodes share, or an fsspec URL such as `s3://bucket/run`. One job
            at a time may save to it.
        history: How many steps stay in memory, from 1 to 1,000. A running job has one copy more.
        keep: Seconds that they stay there after the job's end. None is 0, and "forever" has no end.
        group: The process group. By default the default group, if there is one.
        client: The `Client` whose daemon and timeout are used. By default a new one.
        keep_last: So many of the steps on disk that were saved last stay there.
        keep_every: Steps whose number is a multiple of this stay on disk.
        keep_best: So many of the steps on disk with the lowest `loss` stay there. With any of these
            three, all other steps but the newest are deleted each time that one has been written.
        storage_options: For fsspec, if `folder` is a URL.

    Raises:
        InvalidRequest: An argument is bad, or the package for the URL is not installed.
        CheckpointError: The URL's bucket is missing, refuses the key, or does not answer.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        history: int = 2,
        keep: float | str | None = 3600,
        group: "dist.ProcessGroup | None" = None,
        client: Client | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._folder = Folder(parts.real_path(folder))
        self._history = arguments.parse_count(history, "history", 1, MAX_HISTORY)
        self._keep, self._group = arguments.parse_keep(keep), group
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise InvalidRequest(f"group is a process group that this rank is in, not {group!r}")
        if not (client is None or isinstance(client, Client)):
            raise InvalidRequest(f"client is a shmd.Client, not {client!r}")
        self._rule = Rule(
            _parse_limit(keep_last, "keep_last", 0),
            _parse_limit(keep_every, "keep_every", 1),
            _parse_limit(keep_best, "keep_best", 0),
        )
        self._storage_options = storage_options or {}
        self._bucket = mounts.connect(self.folder, self._storage_options)
        self._client = Client() if client is None else client
        # Its copies in other processes count as the same saver.
        self._key = claim.own_key()
        self._start()

    def _start(self) -> None:
        store = Store(self._client._link, self._keep, self._client.timeout)
        self._run = Run(self._folder, store, self._history, self._key, self._rule)
        # Whether the job may be training without calling `save`, or have no step left to save.
        self._trains = False
        # The planner of the last save, if that succeeded, by its group. A strong reference would
        # keep the group's threads past `destroy_process_group`, to be stopped while Python exits.
        self._planners: dict[weakref.ref[Any] | None, saving.Planner] = {}
        self._overlap: Overlap | None = None

    @property
    def folder(self) -> str:
        """The folder's real path, or its URL."""
        return self._folder.path

    @releasing_on_failure
    def save(
        self,
        step: int,
        state: dict[str, Any],
        *,
        persist: bool = True,
        loss: Any = None,
        overlap: bool = False,
    ) -> None:
        """Copy `state` to shared memory. With `persist`, another process then writes it to disk.

        `step` is an integer from 0 up, and saving a number again replaces that step, on disk too
        if it is there. `state` is a dict of tensors, DTensors, objects with `state_dict` and
        `load_state_dict`, and values that can be pickled. Each rank gets its own back, and what
        ranks agree on is stored once.

        `loss` is a number or a tensor of one, for `keep_best`. The mean over the ranks that give
        one counts. A step with none, or with NaN, is never among the best.

        With `overlap`, it returns before tensors of 128 KiB or more are copied, except for modules'
        buffers and whatever has no version counter. The next step of any optimizer waits for the
        copy, as do those tensors' `.data` and `.numpy()`. So does the next call here, which raises
        what this one would have. If a tensor changes in another way meanwhile, the step is dropped
        and that call raises `CheckpointError`. A write that torch does not count, such as a
        collective's or a custom kernel's, is seen only if it touches a sample of 512 elements.

        Raises:
            InvalidRequest: The ranks differ in step, `persist` or folder, an argument is bad, or a
                part of the state could not be restored.
            OutOfMemory: The pool is full. Earlier steps are intact.
            CheckpointError: Another job is saving to the folder. Or, with `persist` or a full pool,
                the folder cannot be written, or an earlier step's write has failed.
            Timeout: An earlier step was not on disk within the client's timeout. A save waits for
                one if the pool is full, or, with `persist`, if more than `history` are pending.
        """
        with self._call() as ranks:
            group = ranks.group and weakref.ref(ranks.group)
            planner, self._planners = self._planners.get(group) or saving.Planner(), {}
            save = saver.start if overlap else saver.save
            self._overlap = save(Saver(self._run, step, persist, loss), state, planner, ranks)
            self._planners = {group: planner}

    @releasing_on_failure
    def load(self, state: dict[str, Any], *, step: int | None = None) -> int | None:
        """Fill `state` from `step`, or from the whole step that was saved last.

        Returns the step, or None if the run has none. `state` is as for `save`, and may leave out
        top-level keys. The number of ranks may differ from the saved job's. It also resumes the
        writes that a dead job left on these nodes.

        Raises:
            NotFound: `step` is given, and is not whole.
            Mismatch: `state` does not fit the step. Nothing was loaded.
            CheckpointError: The step is damaged, or is no checkpoint. Or the newest step is only in
                memory, and the one before it was deleted from the folder. Nothing was loaded.
        """
        with self._call() as ranks, Progress(self.folder, "loading") as self._run.progress:
            attempt = functools.partial(self._load, state, step, ranks)
            for _ in range(_ATTEMPTS - 1):
                with contextlib.suppress(source.Vanished):
                    return without_collection(attempt)
            return attempt()

    def steps(self, *, on_disk: bool = False) -> list[int]:
        """The whole steps, in memory or on disk, in the order in which they were saved.

        With `on_disk`, only those that have been written. It leaves out, with a warning, one that
        has a file that is missing, short or another save's.
        """

        def sound(survey: Survey) -> list[int]:
            saves = sorted(survey.committed) if on_disk else [one.save for one in survey.steps]
            in_memory = () if on_disk else survey.held
            return [s.step for s in saves if s in in_memory or source.is_sound(self._run, s)]

        with self._call() as ranks:
            steps, _ = self._run.meet(ranks, lambda: bool(on_disk), sound, resume=False)
            return cast("list[int]", steps)

    def wait(self, timeout: float | None = None) -> None:
        """Wait until all that is to persist is on disk, a dead job's steps on these nodes included.

        Raises:
            Timeout: It took more than `timeout` seconds. None is the client's timeout.
            CheckpointError: A write has failed, or the folder is away or was deleted.
        """

        def written() -> None:
            run.store.queue.wait(timeout=None if timeout is None else float(timeout))
            ending.note_written(self.folder)
            # These were only kept for the disk's sake.
            own, staying = list(run.store.own.values()), run.staying(whole)
            run.store.drop([part for part in own if part.persist and part.save not in staying])

        def check() -> None:
            arguments.parse_timeout(0 if timeout is None else timeout)

        with self._call() as ranks:
            run = self._run
            (whole, newest), found = run.meet(ranks, check, self._last_in_memory)
            if self._trains and newest and newest.id not in run.saves:
                self._end_with(newest, found)
            ranks.each(written)
            ranks.one(run.confirm)

    def persist(self, step: int) -> None:
        """Send a step that is only in memory to disk, as if it had been saved with `persist`.

        It does nothing for a step that is there already. `wait` waits for the write.

        Raises:
            NotFound: There is no such whole step.
            CheckpointError: The folder cannot be written, or the step's copy there is damaged.
        """

        def persist(run: Run, survey: Survey, step: int) -> None:
            save = survey.find(step).save
            if save in survey.committed and not source.is_sound(run, save):
                raise CheckpointError(
                    f"step {step} of {self.folder} is damaged on disk. If it is still in memory, "
                    "load it and save it again."
                )
            run.persist(survey, step)

        self._change(persist, step)

    def delete(self, step: int) -> None:
        """Delete a step from memory and from disk. A write of it that is pending is given up.

        Raises:
            NotFound: There is no such step.
            CheckpointError: The folder cannot be written.
        """
        self._change(Run.delete, step)

    def rewind(self, step: int) -> None:
        """Delete all steps that were saved after `step`, so that `load` gives that one.

        Nodes outside the process group learn of it from the folder.

        Raises:
            NotFound: There is no such whole step. Nothing was deleted.
            CheckpointError: Another job is saving to the folder, or it cannot be written.
        """

        def settle_doubt(run: Run, survey: Survey, step: int) -> None:
            if survey.doubt():  # a step before it was deleted, and the user has now chosen
                run.persist(survey, step)

        self._change(Run.rewind, step)
        self._change(settle_doubt, step)

    def writer(self, step: int, *, persist: bool = True, loss: Any = None) -> dcp.StorageWriter:
        """For `dcp.save(state, storage_writer=...)`, which then saves that step as `save` does.

        Give `dcp.save` the same process group. It wraps errors in its `CheckpointException`.
        `dcp.async_save` can use it too, from a thread or from a process.
        """
        torch_private.let_any_group_save()
        with self._call() as ranks:
            self._trains, step, loss = True, parse_step(step), parse_loss(loss)
            made = self.folder, self._options(), self._key
            again = _writer_in_another_process, (*made, step, persist, loss)
            return saver.StepWriter(Saver(self._run, step, persist, loss), ranks, again)

    def reader(self, step: int) -> dcp.StorageReader:
        """For `dcp.load(state, storage_reader=...)`, which can load part of any whole step.

        Give `dcp.load` the same process group. Raises `NotFound` if there is no such step.
        """
        torch_private.let_any_group_save()
        with self._call() as ranks:
            request = functools.partial(parse_step, step)
            placement, found = self._run.meet(ranks, request, lambda survey: survey.find(request()))
            return StepReader(self._run, placement, found, ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(type(self), group=self._group, **self._options())
        return make, (self.folder,), self._key

    def _options(self) -> dict[str, Any]:
        options = {"history": self._history, "keep": self._keep, "client": self._client}
        return {**options, **self._rule._asdict(), "storage_options": self._storage_options}

    def __setstate__(self, key: int) -> None:
        self._key = self._run.key = key

    def __repr__(self) -> str:
        return f"shmd.Checkpoints({self.folder!r}, history={self._history})"

    @contextlib.contextmanager
    def _call(self) -> Iterator[Ranks]:
        if self._run.store.pid != os.getpid():
            self._start()  # the parts and the writer are our parent's
        with self._run.lock.held():
            if self._overlap and self._overlap.errors:
                self._planners = {}
                raise self._overlap.errors.pop()
            if self._bucket:  # another object may have this URL on another server
                buckets.known[self.folder] = self._bucket
            yield Ranks(self._group)

    def _load(self, state: dict[str, Any], step: int | None, ranks: Ranks) -> int | None:
        def request() -> int | None:
            saving.check_state(state)
            return None if step is None else parse_step(step)

        def choose(survey: Survey) -> tuple[Placement | None, Save | None]:
            self._run.read_again()
            if step is not None:
                return survey.find(parse_step(step)), None
            if doubt := survey.doubt():
                raise CheckpointError(doubt)
            if (steps := [one.save.step for one in survey.steps]) and steps[-1] < max(steps):
                text = "loaded step %d of %s, since it was saved after step %d"
                log.warning(text, steps[-1], self.folder, max(steps))
            return survey.steps[-1] if steps else None, self._last_in_memory(survey)[1]

        (placement, newest), found = self._run.meet(ranks, request, choose)
        if not placement:
            return None
        StepReader(self._run, placement, found, ranks).load(state)
        self._trains |= step is None
        # A job that was killed after its last save has nothing left to do when it restarts.
        if newest and newest.id not in self._run.saves:
            self._end_with(newest, found)
        return int(placement.save.step)

    def _change(self, change: Callable[[Run, Survey, int], None], step: int) -> None:
        with self._call() as ranks:
            (_, newest), found = self._run.meet(
                ranks,
                lambda: (change.__name__, parse_step(step)),
                self._last_in_memory,
                lambda survey: change(self._run, survey, parse_step(step)),
            )
            if ending.is_noted(self.folder):
                self._end_with(newest, found)

    def _last_in_memory(self, survey: Survey) -> tuple[list[Save], Save | None]:
        """The whole saves in memory, and the run's newest, if this job may end with it."""
        whole = survey.verdict.whole
        newest = max([*whole, *survey.committed], default=None)
        settled = newest in whole and (newest.id in self._run.saves or not survey.doubt())
        return whole, newest if settled and self._run.may_finish() else None

    def _end_with(self, save: Save | None, found: list[parts.Part]) -> None:
        last = [part for part in self._run.ours_among(found) if Save.of(part) == save]
        ending.note(self.folder, self._run.store, last)


def _parse_limit(count: int | None, name: str, least: int) -> int | None:
    return None if count is None else arguments.parse_count(count, name, least, 2**63 - 1)


# One for all of a run's saves, so that they reuse its pages and its writer.
_in_this_process: dict[tuple[str, int], Checkpoints] = {}


def _writer_in_another_process(
    folder: str, options: dict[str, Any], key: int, step: int, persist: bool, loss: float | None
) -> dcp.StorageWriter:
    if (folder, key) not in _in_this_process:
        _in_this_process[folder, key] = Checkpoints(folder, **options)
        _in_this_process[folder, key].__setstate__(key)
    return _in_this_process[folder, key].writer(step, persist=persist, loss=loss)
