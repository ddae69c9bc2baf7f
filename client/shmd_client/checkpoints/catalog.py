"""Works out which steps are whole, from what each rank's node has and what is on disk."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shmd_client.checkpoints import disk
from shmd_client.checkpoints.disk import Folder, Save

# What one rank's node has in memory: the files of each save, by run and save.
Inventory = dict[tuple[str, Save], set[str]]


class Whole(NamedTuple):
    """A save all of whose files are somewhere. Files of different saves are never combined."""

    save: Save
    # For each file that is not on disk, a rank whose node has it.
    holders: dict[str, int]
    # Whether some rank has to get one of those from another node.
    needs_sending: bool


def in_progress(
    folder: Folder, run: str, inventories: Sequence[Inventory], staged: dict[Save, set[str]]
) -> dict[Save, Whole]:
    """The whole saves among those that are in memory or staged."""
    holders: dict[Save, dict[str, list[int]]] = {save: defaultdict(list) for save in staged}
    for rank, inventory in enumerate(inventories):
        for (its_run, save), files in inventory.items():
            for file in files if its_run == run else ():
                holders.setdefault(save, defaultdict(list))[file].append(rank)
    whole = {}
    for save, ranks in holders.items():
        # After `staged` was read, so that a commit in between is not missed.
        missing = set() if folder.save_of(save.step) == save else save.files
        missing -= staged.get(save, set())
        if all(ranks[file] for file in missing):
            scarce = any(len(ranks[file]) < len(inventories) for file in missing)
            whole[save] = Whole(save, {file: ranks[file][0] for file in missing}, scarce)
    return whole


def latest_of_each_step(saves: Sequence[Save]) -> list[Save]:
    """Oldest first, by when they were saved: after a rewind, a lower step is the newer."""
    return sorted({save.step: save for save in sorted(saves)}.values())


def survey(folder: Folder, inventories: Sequence[Inventory]) -> list[Whole]:
    """All steps, oldest first. What is on disk has not been checked for damage."""
    with disk.explained(f"read {folder.path}"):
        whole = in_progress(folder, folder.run(), inventories, folder.staged())
        saves = latest_of_each_step([*whole, *folder.committed()])
    if not saves and os.path.exists(os.path.join(folder.path, disk.METADATA)):
        raise disk.CheckpointError(
            f"{folder.path} is itself a checkpoint. Give the folder that has step-<N> in it."
        )
    return [whole.get(save) or Whole(save, {}, False) for save in saves]
