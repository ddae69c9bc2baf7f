"""Works out, on rank 0, which of a run's steps are whole, from what the nodes and the disk have.

The folder is the truth, and memory is ahead of it. So a save that was sent to disk, and is neither
staged nor committed there, has been deleted, and no longer counts in memory.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from shmd_client.checkpoints import disk, mounts, parts
from shmd_client.checkpoints.claim import Home
from shmd_client.checkpoints.disk import CheckpointError, Folder, Save
from shmd_protos.errors import NotFound


class Held(NamedTuple):
    """What a node's labels say of a save."""

    save: Save
    home: Home
    # Whether it was saved to this path, on the volume that is there now.
    here: bool
    persist: bool
    after: str


# The files of each save that one rank's node has in memory.
Inventory = dict[Held, set[str]]


class Placement(NamedTuple):
    """Where a whole save's files are. Files of different saves are never combined."""

    save: Save
    # For each file that is not on disk, a rank whose node has it.
    holders: dict[str, int]
    # Whether some rank has to get one of those from another node.
    needs_sending: bool = False


class Verdict(NamedTuple):
    """What every rank is told about the saves in memory. The sets hold ids."""

    home: Home
    whole: list[Save]
    ours: set[str]
    staged: set[str]
    # By `delete` or `rewind`, and in any other way.
    deleted: set[str]
    missing: set[str]


class Survey:
    def __init__(self, folder: Folder, home: Home, inventories: list[Inventory]) -> None:
        """`folder` is pinned. If not, it is away, and only memory is looked at."""
        self.folder, present = folder, folder.is_pinned
        self.staged = folder.staged() if present else {}
        self.deletions = folder.deletions() if present else []
        self.whole: dict[Save, Placement] = {}
        self.held: dict[Save, Held] = {}
        holders: dict[Save, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, inventory in enumerate(inventories):
            for held, files in inventory.items():
                # A copy of the folder has the same id, but is another run, unless it is put back.
                if held.home == home or (held.home.run == home.run and held.here):
                    self.held[held.save] = held if held.persist else self.held.get(held.save, held)
                    for file in files:
                        holders[held.save][file].append(rank)
        deleted, missing = set(), set()
        for save in {*self.staged, *self.held}:
            ranks, wanted = holders[save], save.files - self.staged.get(save, set())
            # This is read after `staged`, so that a commit in between is not missed.
            there = folder.id_of(save.step) if present else ""
            if there == save.id and (save not in self.staged or folder.save_of(save.step)):
                self.whole[save] = Placement(save, {})
            elif any(deletion.covers(save) for deletion in self.deletions):
                deleted.add(save.id)
            elif present and save not in self.staged and self.held[save].persist:
                missing.add(save.id)
            elif all(ranks[file] for file in wanted):
                scarce = any(len(ranks[file]) < len(inventories) for file in wanted)
                self.whole[save] = Placement(
                    save, {name: ranks[name][0] for name in wanted}, scarce
                )
        ours, staged = ({save.id for save in saves} for saves in (self.held, self.staged))
        self.verdict = Verdict(home, sorted(self.whole), ours, staged, deleted, missing)

    @functools.cached_property
    def committed(self) -> list[Save]:
        """They have not been checked for damage."""
        return list(self.folder.committed())

    @functools.cached_property
    def steps(self) -> list[Placement]:
        """Oldest first."""
        known = {save[:2] for save in self.whole}
        saves = latest_of_each_step(
            [*self.whole, *(s for s in self.committed if s[:2] not in known)]
        )
        if not saves and mounts.is_file(f"{self.folder.path}/{disk.METADATA}"):
            raise CheckpointError(
                f"{self.folder.path} is itself a checkpoint. Give the folder that has step-<N> "
                "in it."
            )
        return [self.whole.get(save) or Placement(save, {}) for save in saves]

    @property
    def persisted(self) -> list[Save]:
        """The saves that are on disk or on their way there, oldest first."""
        return sorted([*self.committed, *(save for save in self.whole if save in self.staged)])

    def new_id(self) -> str:
        ids = [save.id for save in (*self.committed, *self.held, *self.staged)]
        return parts.new_save(max([*ids, *(one.until for one in self.deletions)], default=""))

    def find(self, step: int) -> Placement:
        by_step = {placement.save.step: placement for placement in self.steps}
        if step not in by_step:
            newest = ", ".join(map(str, list(by_step)[-5:]))
            others = f"Its newest are {newest}." if by_step else "It has none."
            raise NotFound(f"{self.folder.path} has no whole step {step}. {others}")
        return by_step[step]

    def doubt(self) -> str:
        """Why the newest step cannot be taken for the one to go on from, if that is so."""
        persisted, newest = self.persisted[-1:], self.steps[-1].save if self.steps else None
        if newest not in self.held or newest in self.persisted:
            return ""
        assert newest
        # Only the last that was sent to disk counts. An earlier one may well have expired.
        after = Save.named(self.held[newest].after)
        gone = [s for s in self.held if s.id in self.verdict.missing and s >= (after or s)]
        if after and not self.folder.accounts_for(after):
            gone.append(after)
        if not (gone := [save for save in gone if persisted < [save] < [newest]]):
            return ""
        ways = [f"delete({s.step})" for s in latest_of_each_step(self.whole)]
        back = f"rewind({persisted[0].step})" if persisted else " and ".join(ways)
        return (
            f"step {max(gone).step} of {self.folder.path} was deleted, but step {newest.step}, "
            f"which came after it, is still in memory. Nothing was loaded. To go back, call "
            f"{back}. To go on, call persist({newest.step}) or load(state, step={newest.step})."
        )


def latest_of_each_step(saves: Iterable[Save]) -> list[Save]:
    """Oldest first, by when they were saved: after going back, a lower step is the newer."""
    return sorted({save.step: save for save in sorted(saves)}.values())
