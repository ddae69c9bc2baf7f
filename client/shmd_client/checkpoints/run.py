"""Works out which of a run's steps are whole, from what the ranks' nodes and the disk have."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from shmd_client.checkpoints import disk, parts
from shmd_client.checkpoints.call_lock import CallLock
from shmd_client.checkpoints.disk import CheckpointError, Folder, Save
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.store import Store

# What one rank's node has in memory: the files of each save, by run and save.
Inventory = dict[tuple[str, Save], set[str]]


class Placement(NamedTuple):
    """Where a whole save's files are. Files of different saves are never combined."""

    save: Save
    # For each file that is not on disk, a rank whose node has it.
    holders: dict[str, int]
    # Whether some rank has to get one of those from another node.
    needs_sending: bool = False


class Run:
    """What one rank remembers about a folder from one call to the next."""

    def __init__(self, folder: Folder, store: Store, history: int) -> None:
        self.folder, self.store, self.history, self.lock = folder, store, history, CallLock()
        # The saves in memory that this job made. Each rank drops its own parts of these.
        self.saves: set[str] = set()
        # Only rank 0 has these: the greatest id of a save so far, and the run's id at the last save
        # that was to persist.
        self._newest: str | None = None
        self._persisted_in = ""

    def look(self, resume: bool = True) -> list[Part]:
        """The parts on this node. With `resume`, take over those that earlier jobs left."""
        found = self.store.find(self.folder.path)
        if resume:
            self.resume(found)
        # A daemon that was replaced has forgotten these. They count once they are on disk.
        self.store.queue.wait([part for part in self.store.own if part not in found])
        return [part for part in found if part.run]

    def resume(self, found: dict[Part, bool]) -> None:
        self.store.adopt({part: found[part] for part in self.ours_among(found) if part in found})

    def ours_among(self, found: Iterable[Part]) -> list[Part]:
        """This rank's parts, and any that earlier jobs left on its node."""
        left = (part for part in found if part.run and part.save not in self.saves)
        return sorted({*self.store.own, *left})

    # Rank 0 does the rest.

    def survey(self, inventories: list[Inventory]) -> list[Placement]:
        """All steps, oldest first. What is on disk has not been checked for damage."""
        folder = self.folder
        with disk.explained(f"read {folder.path}"):
            whole = self._in_progress(folder.run(), inventories, folder.staged())
            saves = latest_of_each_step([*whole, *folder.committed()])
        if not saves and os.path.exists(os.path.join(folder.path, disk.METADATA)):
            raise CheckpointError(
                f"{folder.path} is itself a checkpoint. Give the folder that has step-<N> in it."
            )
        return [whole.get(save) or Placement(save, {}) for save in saves]

    def begin(
        self, step: int, persist: bool, inventories: list[Inventory]
    ) -> tuple[Part, list[Save]]:
        """Returns what a new save's parts have in common, and the whole saves in memory."""
        folder = self.folder
        with disk.explained(f"save checkpoints in {folder.path}"):
            run, staged = folder.run() or folder.start_run(), folder.staged()
            whole = self._in_progress(run, inventories, staged)
            for save in staged.keys() - whole.keys():
                folder.discard(save)  # a rank died in the middle of it, or a node was lost
            if self._newest is None:
                folder.commit_all()
                self._newest = max((save.id for save in folder.committed()), default="")
            self._newest = parts.new_save(after=max([self._newest, *(save.id for save in whole)]))
            part = Part(self._newest, folder.path, "", persist, run, step, len(inventories))
            if persist:
                folder.stage(Save.of(part))
                self._persisted_in = run
        return part, list(whole)

    def confirm(self) -> None:
        """Once every rank's writer is done: raise unless all that was to persist is on disk."""
        folder = self.folder
        with disk.explained(f"write checkpoints in {folder.path}"):
            run, self._persisted_in = self._persisted_in, ""
            if run and run != folder.run():
                raise CheckpointError(f"{folder.path} was deleted, with the steps saved in it")
            # Writers commit, but on a network file system each may have missed the other's file.
            folder.commit_all()
            for save in folder.staged():
                if save.id in self.saves and os.path.exists(folder.staging(save)):
                    path = folder.step(save.step)
                    raise CheckpointError(f"{path} cannot be written: a part of it is missing")

    def _in_progress(
        self, run: str, inventories: list[Inventory], staged: dict[Save, set[str]]
    ) -> dict[Save, Placement]:
        """The whole saves among those that are in memory or staged."""
        holders: dict[Save, dict[str, list[int]]] = {save: defaultdict(list) for save in staged}
        for rank, inventory in enumerate(inventories):
            for (its_run, save), files in inventory.items():
                for file in files if its_run == run else ():
                    holders.setdefault(save, defaultdict(list))[file].append(rank)
        whole = {}
        for save, ranks in holders.items():
            # This is read after `staged`, so that a commit in between is not missed.
            missing = set() if self.folder.save_of(save.step) == save else save.files
            missing -= staged.get(save, set())
            if all(ranks[file] for file in missing):
                scarce = any(len(ranks[file]) < len(inventories) for file in missing)
                whole[save] = Placement(save, {file: ranks[file][0] for file in missing}, scarce)
        return whole


def inventory_of(found: Iterable[Part]) -> Inventory:
    inventory = defaultdict(set)
    for part in found:
        inventory[part.run, Save.of(part)].add(part.file)
    return dict(inventory)


def latest_of_each_step(saves: Iterable[Save]) -> list[Save]:
    """Oldest first, by when they were saved: after a rewind, a lower step is the newer."""
    return sorted({save.step: save for save in sorted(saves)}.values())
