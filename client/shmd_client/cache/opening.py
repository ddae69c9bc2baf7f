"""What keeps a dataset's samples right while its cache is open, in a process and in its workers."""

import collections
import json
import mmap
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.utils.data

from shmd_client.cache.cache import Cache, Key
from shmd_client.inputs import files
from shmd_client.inputs.bulk import is_generator
from shmd_client.inputs.choosing import StaleWarning
from shmd_client.inputs.samples import Reader
from shmd_client.inputs.snapshot import Change, Snapshot
from shmd_client.inputs.values import Values
from shmd_client.process.interrupts import ignoring_os_errors
from shmd_protos.system import memfd

T = TypeVar("T")

# Samples past this many are remembered by each process for itself.
_MAX_FLAGS = 1 << 27
# After so many, it is taken for a counter or the like, and the inputs are not read again for it.
_FALSE_ALARMS = 3


class Opening:
    """One opening of a cache. Each sample's files are looked at once in it, before its first hit.

    Whether that has been done is a byte in a file that the workers share. A copy of this object
    finds the file through /proc, and only while the original is alive.
    """

    def __init__(self, length: int, reader: Reader, snapshot: Snapshot) -> None:
        self.reader, self.snapshot = reader, snapshot
        label = f"shmd-checked-{os.urandom(8).hex()}"
        self._file = os.fdopen(memfd.create(label), "r+b", buffering=0)
        # A negative index is another key than the one that it stands for.
        self._file.truncate(2 * min(length, _MAX_FLAGS) + 1)
        self._place = f"/proc/{os.getpid()}/fd/{self._file.fileno()}", f"/memfd:{label} (deleted)"
        self._start(mmap.mmap(self._file.fileno(), 0))

    def _start(self, checked: mmap.mmap | None) -> None:
        self._checked: Any = checked
        self._others: set[Key] = set()
        # How often each attribute or variable has been set, and the inputs turned out the same.
        self.harmless = collections.Counter[object]()
        self._reading, self._has_warned = 0, False

    def __del__(self) -> None:
        if "_file" in vars(self):
            self._file.close()

    def __getstate__(self) -> tuple[Any, ...]:
        return self.reader, self._place

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.reader, self._place = state
        self._start(None)

    def join(self) -> bool:
        """For a copy: whether the original is still open."""
        path, target = self._place
        with ignoring_os_errors():
            if os.readlink(path) == target:
                with open(path, "r+b", buffering=0) as file:
                    self._checked = mmap.mmap(file.fileno(), 0)
        return self._checked is not None

    def edits(self, between_epochs: bool = False) -> list[Change]:
        """What has been changed in the dataset, other than by reading it."""
        if self._reading or not (changes := self.snapshot.changes(between_epochs)):
            return []
        if torch.utils.data.get_worker_info():
            # A worker_init_fn opens files, which were None or absent until then.
            changes = [
                c for c in changes if c[1] is not None or callable(c[2]) or is_generator(c[2])
            ]
        if any(self.harmless[place] < _FALSE_ALARMS for place, _, _ in changes):
            return changes
        self.snapshot.accept_changes()
        return []

    def note_false_alarm(self, earlier: "Opening", edits: list[Change]) -> None:
        """These edits left the inputs the same. That proves nothing where the value is equal."""
        unread = (place for place, old, new in edits if Values().plain(old) != Values().plain(new))
        self.harmless = earlier.harmless + collections.Counter(unread)

    def check(self, cache: Cache, keys: Sequence[Any]) -> None:
        """Drops the samples whose own files have changed."""
        try:
            if all(map(self._checked.__getitem__, keys)):
                return
        except (TypeError, IndexError):
            pass
        for key in keys:
            try:
                if not self._checked[key]:
                    self._check(cache, key)
                    self._checked[key] = 1
            except (TypeError, IndexError):
                if not (isinstance(key, (str, bytes, tuple, int)) and key in self._others):
                    self._check(cache, key)
                    self._others.add(key)

    def read(self, read: Callable[[], T], indices: list[Any]) -> tuple[T, files.Stamps]:
        """As `Reader.read`. What the dataset does to itself meanwhile is no edit."""
        self._reading += 1
        try:
            return self.reader.read(read, indices)
        finally:
            self.snapshot.accept_read()
            self._reading -= 1

    def _check(self, cache: Cache, key: Key) -> None:
        if (note := cache.note_of(key)) and (path := files.changed(json.loads(note))) is not None:
            cache.discard(key)
            if not self._has_warned:
                self._has_warned = True
                message = f"{files.describe(path)} has changed, so {cache} reads its sample again"
                warnings.warn(f"{message}, as it will others like it", StaleWarning, stacklevel=4)


def note_for(stamps: files.Stamps) -> bytes:
    return json.dumps(stamps, separators=(",", ":")).encode() if stamps else b""
