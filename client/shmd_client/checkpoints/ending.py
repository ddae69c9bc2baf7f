"""Sees that a run's last step reaches the disk when its process ends cleanly.

Each rank does that for its own parts, since the process group is gone by then. It cannot be left to
the `Checkpoints` object, which is usually dropped earlier, as the function that trains returns.
"""

import logging
import os
import weakref

from shmd_client import process
from shmd_client.checkpoints import disk
from shmd_client.checkpoints.disk import Folder, Save
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.store import Store
from shmd_protos.errors import DaemonUnavailable, ShmdError

log = logging.getLogger("shmd")


class _Ending:
    def __init__(self, store: Store, last: list[Part]) -> None:
        self.pid, self.store, self._new_store = os.getpid(), weakref.ref(store), store.another
        self.last = [part for part in last if part.after and not part.persist]
        self.link = store.link
        # Their writes are tried again, in case they have failed.
        self.pending = store.queue.pending
        # So that the last step outlasts the object, however short its `keep`.
        self._labels = [store.labels.get(part.label) for part in self.last]

    def carry_out(self, wait: bool) -> None:
        if not (wanted := [*self.pending, *self.last]):
            return
        doing = f"write checkpoints in {wanted[-1].folder}"
        with disk.explained(doing), disk.folder_of(wanted[-1], wait) as folder:
            if folder:
                self._write(folder, wait)

    def _write(self, folder: Folder, wait: bool) -> None:
        staged = folder.staged()
        due = [p for p in self.pending if p.file not in staged.get(Save.of(p), {p.file})]
        last = [p for p in self.last if folder.id_of(p.step) < p.save]
        last = [part for part in last if not folder.was_deleted(Save.of(part))]
        if not (due or last):
            return
        if os.path.isabs(address := self.link.address.location) and not os.path.exists(address):
            raise DaemonUnavailable(f"the daemon at {address} has gone")  # and so has its memory
        store, labels = self._new_store(), {part.label for part in (*due, *last)}
        found = [part for part in store.find("", everywhere=True) if part.label in labels]
        for save in {Save.of(part) for part in found if not part.persist}:
            folder.stage(save)
        found = [part._replace(folder=folder.path) for part in found]
        store.adopt(found, {save.id for save in folder.staged()})
        if wait:
            store.queue.wait()


# By folder.
_endings: dict[str, _Ending] = {}


def note(folder: str, store: Store, last: list[Part]) -> None:
    """`last` is this rank's parts of the run's newest step."""
    if folder not in _endings:
        # A process that goes from run to run must not hold a step of each.
        dropped = [
            f for f, old in list(_endings.items()) if old.link is store.link and not old.store()
        ]
        _carry_out(dropped, wait=False)
    _endings[folder] = _Ending(store, last)


def note_written(folder: str) -> None:
    if folder in _endings:
        _endings[folder].pending = []


def is_noted(folder: str) -> bool:
    return folder in _endings


def _carry_out(folders: list[str], wait: bool) -> None:
    for folder in folders:
        if (ending := _endings.pop(folder, None)) and ending.pid == os.getpid():
            try:
                ending.carry_out(wait)
            except ShmdError as error:
                log.error("the last steps of %s are not on disk: %s", folder, error)


# This runs after the writers have been waited for, since their module registers first.
process.register(process.AtExit.FINISH_CHECKPOINTS, lambda: _carry_out(list(_endings), wait=True))
