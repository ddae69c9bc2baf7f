"""What one rank remembers about a run, and how it brings its node into line with rank 0's view."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shmd_client.checkpoints import claim, disk, errors, mounts, parts
from shmd_client.checkpoints.call_lock import CallLock
from shmd_client.checkpoints.claim import Home
from shmd_client.checkpoints.disk import CheckpointError, Deletion, Folder, Save
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.ranks import Ranks
from shmd_client.checkpoints.retention import Rule
from shmd_client.checkpoints.store import Store
from shmd_client.checkpoints.survey import Held, Inventory, Survey, Verdict, latest_of_each_step
from shmd_client.objects.progress import Progress
from shmd_protos.errors import InvalidRequest, NotFound

log = logging.getLogger("shmd")


class Order(NamedTuple):
    """Rank 0's answer to a request to save."""

    part: Part
    verdict: Verdict


class Run:
    def __init__(self, folder: Folder, store: Store, history: int, key: int, rule: Rule) -> None:
        self.folder, self.store, self.history, self.lock = folder, store, history, CallLock()
        self.key, self.volume, self.rule = key, "", rule
        self.progress = Progress(folder.path)
        # The saves in memory that this job made. Each rank drops its own parts of these.
        self.saves: set[str] = set()
        # The run that this rank last saved to, and whether it has parts from before a move.
        self._home, self._moved = Home(), False
        # Only rank 0 has the rest.
        self._open: claim.OpenRun | None = None
        # The greatest id so far, and whether a save has read the whole folder.
        self._newest, self._has_read = "", False
        # The last save that was sent to disk, and the run's id at the last that this job sent.
        self._after: Save | None = None
        self._persisted_in = ""
        # The numbers that the folder had then, and those that have been sent there since.
        self._numbers: set[int] = set()

    def look(self, saving: bool = False) -> list[Part]:
        """The parts on this node. Most saves need only look at those of this path."""
        if everywhere := not (saving and self._home.run) or self._moved:
            self.volume = mounts.volume_of(self.folder.path)
        return [part for part in self.store.find(self.folder.path, everywhere) if part.run]

    def inventory(self, found: list[Part]) -> Inventory:
        inventory = defaultdict(set)
        for part in found:
            volumes = ("", self.volume.partition("@")[0])  # 0.3.0 noted none
            here = part.folder == self.folder.path and part.volume.partition("@")[0] in volumes
            held = Held(Save.of(part), Home(part.run, part.inode), here, part.persist, part.after)
            inventory[held].add(part.file)
        return dict(inventory)

    def meet(
        self,
        ranks: Ranks,
        request: Callable[[], object],
        answer: Callable[[Survey], Any],
        change: Callable[[Survey], object] | None = None,
        resume: bool = True,
    ) -> tuple[Any, list[Part]]:
        """Every call but `save`. Returns rank 0's `answer`, and this run's parts on this node.

        `request` checks the arguments, and returns those that must be the same in all ranks. Rank 0
        makes the `change` to the folder before it answers.
        """
        found: list[Part] = []

        def look() -> tuple[object, Inventory]:
            asked = request()
            found.extend(self.look())
            # A daemon that was replaced has forgotten these. They count once they are on disk.
            forgotten = self.store.own.keys() - {part.label for part in found}
            self.store.queue.wait([self.store.own[label] for label in forgotten])
            return asked, self.inventory(found)

        def survey(sent: list[Any]) -> list[tuple[Any, Verdict]]:
            asked, inventories = map(list, zip(*sent, strict=True))
            if any(one != asked[0] for one in asked):
                raise InvalidRequest(f"all ranks must give the same arguments, not {asked}")
            with disk.explained(f"use {self.folder.path}"), self.reach() as (folder, home):
                # The last writer may have been killed just short of this. A load can do without.
                with contextlib.suppress(OSError):
                    if resume:
                        folder.commit_all()
                if change:
                    change(Survey(folder, home, inventories))
                survey = Survey(folder, home, inventories)
                result, verdict = answer(survey), survey.verdict
                # While there is doubt, the missing steps are the evidence.
                if verdict.missing and survey.doubt():
                    verdict = verdict._replace(missing=set())
            return [(result, verdict)] * ranks.size

        result, verdict = ranks.coordinate(look, survey)
        if resume:
            ranks.each(lambda: self.settle(found, verdict))
        return result, self._ours_in(found, verdict)

    def settle(self, found: list[Part], verdict: Verdict, saving: bool = False) -> list[Part]:
        """Drop what was deleted, and take over what earlier jobs left. Returns what is kept."""
        store, path = self.store, self.folder.path
        if not saving or verdict.home != self._home:
            self._sweep([p for p in found if p.save not in verdict.ours], verdict.home, saving)
        self._home = verdict.home if saving else self._home
        self._moved = any(part.folder != path for part in found if part.save in verdict.ours)
        self.saves &= verdict.ours | verdict.staged
        ours = self.ours_among(self._ours_in(found, verdict))
        # These are left to the writer, which looks for itself and reports a loss.
        pending = {part.label for part in store.queue.pending}
        spared = pending & store.own.keys() if saving else {p.label for p in ours if p.protected}
        missing = [p for p in ours if p.save in verdict.missing and p.label not in spared]
        store.drop(dead := missing + [part for part in ours if part.save in verdict.deleted])
        kept = [part for part in ours if part not in dead]
        listed = {part.label for part in found}
        store.adopt([part for part in kept if part.label in listed], verdict.staged)
        return kept

    def ours_among(self, found: list[Part]) -> list[Part]:
        """This rank's parts, and any that earlier jobs left on its node."""
        own = self.store.own
        listed = {p.label: p for p in found if p.label in own or p.save not in self.saves}
        return sorted((own | listed).values())

    def staying(self, whole: list[Save]) -> set[str]:
        return {save.id for save in latest_of_each_step(whole)[-self.history :]}

    def _ours_in(self, found: list[Part], verdict: Verdict) -> list[Part]:
        """The folder may have been moved since they were saved."""
        return [
            part._replace(folder=self.folder.path) for part in found if part.save in verdict.ours
        ]

    def _sweep(self, others: list[Part], home: Home, saving: bool) -> None:
        """Free the parts of runs whose folders have been deleted."""
        store, path = self.store, self.folder.path
        if ended := [part for part in store.own.values() if part.run != home.run]:
            if saving:
                log.warning("%s was deleted with its steps, so a new run begins there", path)
                store.queue.lost += [part for part in store.queue.pending if part in ended]
            store.drop(ended)
        deleted: dict[tuple[str, str], bool] = {}
        for part in others:
            replaced = saving and part.folder == path and part.run != home.run
            if replaced or part.protected:
                if (place := (part.folder, part.run)) not in deleted:
                    old = replaced and not part.volume  # as 0.3.0 did, which noted no volume
                    deleted[place] = old or disk.run_was_deleted(part)
                if deleted[place] and replaced:
                    store.drop([part])
                elif deleted[place]:  # for `keep`, in case the folder was only moved far away
                    parts.unprotect(store.link, part)
        # Its writes could never succeed, and would hold up this run's.
        store.queue.cancel([part for part in store.queue.pending if part.run != home.run])

    # Rank 0 does the rest.

    def begin(self, step: int, persist: bool, inventories: list[Inventory]) -> Order:
        """The order's part has what all of a new save's parts have in common."""
        with disk.explained(f"save checkpoints in {self.folder.path}"):
            if not self._is_routine(step, persist, inventories):
                try:
                    return self._begin_in_folder(step, persist, inventories)
                except OSError:
                    if persist or not self._claimed:
                        raise
            assert self._open
            survey = Survey(self.folder, self._open.home, inventories)
            order = self._order(survey, step, persist, len(inventories))
            if persist:
                self._stage(survey, Save.of(order.part), direct=True)
            return order

    def _is_routine(self, step: int, persist: bool, inventories: list[Inventory]) -> bool:
        """A bucket is slow to ask. Its one saver need not look there for a number that is new."""
        if not (isinstance(self._open, claim.OpenUrl) and self._has_read) or step in self._numbers:
            return False
        # Another object with the same key may have sent that number.
        sent = (held.save.step for inventory in inventories for held in inventory if held.persist)
        return step not in sent and (not persist or self._open.is_held())

    def _stage(self, survey: Survey, save: Save, direct: bool = False) -> None:
        self._numbers.add(save.step)
        survey.folder.stage(save, direct)
        self._persisted_in = survey.verdict.home.run

    def _begin_in_folder(self, step: int, persist: bool, inventories: list[Inventory]) -> Order:
        if (not self._open or self._open.deleted) and not self.folder.run():
            claim.start_run(self.folder.id_file)
        with self.reach(patient=persist or not self._claimed) as (folder, home):
            survey = self._lead(folder, home, inventories)
            # Or the old step of this number would be back once the new one left memory.
            to_disk = persist or any(s.step == step for s in survey.staged) or folder.has(step)
            order = self._order(survey, step, to_disk, len(inventories))
            if to_disk:
                self._stage(survey, Save.of(order.part))
            return order

    def sent_to_disk(self, save: Save) -> None:
        self._after = max(save, self._after or save)

    def read_again(self) -> None:
        """After a call by which the job may have gone back, its next save reads the folder."""
        self._has_read = False

    def may_finish(self) -> bool:
        """Whether no other job is saving to the run."""
        return bool(self._open and not self._open.other_savers())

    def persist(self, survey: Survey, step: int) -> None:
        if (save := survey.find(step).save) in survey.held and save not in survey.persisted:
            self._stage(survey, save)
            self.sent_to_disk(save)

    def delete(self, survey: Survey, step: int) -> None:
        newest, folder = survey.persisted[-1:], survey.folder
        survey.find(step)
        saves = {s for s in (*survey.committed, *survey.held, *survey.staged) if s.step == step}
        # An old step's absence from the folder says it all, so clearing those out leaves no trace.
        followed = [Save.named(held.after) for held in survey.held.values() if not held.persist]
        old = saves <= set(survey.committed) and saves.isdisjoint([*newest, *followed])
        self._delete(folder, saves, None if old else Deletion("0", survey.new_id(), str(step)))

    def rewind(self, survey: Survey, step: int) -> None:
        last, folder = survey.find(step).save, survey.folder
        saves = {s for s in (*survey.committed, *survey.held, *survey.staged) if s[:2] > last[:2]}
        if held := self._open and folder.open_run(self.key):
            held.claim()  # only for this call: whoever rewinds may then launch the job
        deletion = Deletion(last.id or "0", survey.new_id(), "all")
        if not self._delete(folder, saves, deletion, last if last in survey.persisted else None):
            raise NotFound(f"step {step} of {folder.path} has just expired. Nothing was deleted.")

    def confirm(self) -> None:
        """Once every rank's writer is done: raise unless all that was to persist is on disk."""
        path = self.folder.path
        with disk.explained(f"write checkpoints in {path}"), self.reach() as (folder, home):
            run, self._persisted_in = self._persisted_in, ""
            if run and run != home.run:
                raise CheckpointError(f"{path} was deleted, with the steps saved in it")
            # Writers commit, but on a network file system each may have missed the other's file.
            folder.commit_all()
            for save, files in folder.staged().items():
                ours = save.id in self.saves or (run and save == self._after)
                if ours and files != save.files and folder.id_of(save.step) < save.id:
                    target = self.folder.step(save.step)
                    raise CheckpointError(f"{target} cannot be written: a part of it is missing")

    @property
    def _claimed(self) -> bool:
        return bool(self._open and self._open.claimed)

    @contextlib.contextmanager
    def reach(self, patient: bool = True) -> Iterator[tuple[Folder, Home]]:
        """The pinned folder. Raises if the run that this job has been using is away."""
        for _ in mounts.attempts(patient):
            with self.folder.pinned() as folder:
                home, known = folder.home(), self._open
                # A job that only loads follows whichever run is at the path.
                other = known and home.run != known.home.run and (known.claimed or not home.run)
                if known and other and not known.deleted:
                    continue
                if not known or home != known.home:
                    self._open = folder.open_run(self.key) if home.run else None
                    self.read_again()
                yield folder, home
                return
        raise errors.away(self.folder.path)

    def _lead(self, folder: Folder, home: Home, inventories: list[Inventory]) -> Survey:
        """Become the run's one saver, and at first clear up after the last."""
        if not self._open:
            raise errors.away(folder.path)
        self._open.claim()
        survey = Survey(folder, home, inventories)
        if not self._has_read:
            with contextlib.suppress(OSError):  # a save to memory can do without
                for save in survey.staged.keys() - survey.whole.keys():
                    if save.id not in self.saves:
                        folder.discard(save)  # a rank died in the middle of it, or a node was lost
                folder.commit_all()
                if folder.is_url:
                    folder.clear_remains(survey.committed)
            survey = Survey(folder, home, inventories)
            self._numbers = {*folder.steps(), *(save.step for save in survey.staged)}
            self._after = max((save for save in survey.persisted if save.ranks), default=None)
            self._newest, self._has_read = max(self._newest, survey.new_id()), True
        return survey

    def _order(self, survey: Survey, step: int, persist: bool, ranks: int) -> Order:
        ids = [self._newest, *survey.verdict.ours, *(one.until for one in survey.deletions)]
        self._newest, folder, after = parts.new_save(max(ids)), survey.folder, self._after
        run, inode = survey.verdict.home
        part = Part(self._newest, folder.path, "", persist, run, step, ranks, inode=inode)
        return Order(part._replace(after=after.name if after else ""), survey.verdict)

    def _delete(
        self, folder: Folder, saves: set[Save], deletion: Deletion | None, keep: Save | None = None
    ) -> bool:
        self.read_again()
        # If only dcp has saved here, no node has anything in memory.
        return folder.delete(list(saves), deletion if self._open else None, keep)
