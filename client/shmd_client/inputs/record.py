"""The inputs of one copy: how they are found, stored with it, and compared with a caller's."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import field
from types import CodeType
from typing import Any, NamedTuple

from shmd_client.inputs import attributes, calls, code, files, folders, indirect, ranks
from shmd_client.inputs.bulk import digest
from shmd_client.inputs.earlier import Earlier
from shmd_client.inputs.values import Values

_LOOKS_LIKE_PATH = re.compile(r"[^\s:]*(/[^\s:]+|\w\.[a-z]\w{0,11})")
_PART_OF_LABEL = re.compile(r"[.\[#]|$")
# Pids repeat between containers. A forked child has this too, but another pid.
_PROCESS = os.urandom(4).hex()
# Enough of a long list's paths to find the folders that they are in.
_MAX_LISTED = 1000


class Difference(NamedTuple):
    """Why a copy will not do. It is `outdated` if it will not do for its own builder either."""

    reason: str
    outdated: bool = False


@dataclasses.dataclass
class Record:
    """Plain data, which is stored as JSON. `choosing.FORMAT` is its version."""

    python: str = str(sys.implementation.cache_tag)
    values: dict[str, str] = field(default_factory=dict)
    # The digest of all values once the build had run, since it may count its calls or fill a table.
    values_after: str = ""
    # The labels that reading a dataset changes, such as a file that it opens at first use.
    volatile: list[str] = field(default_factory=list)
    # What `indirect.py` found, and its digests from before the build and from after it.
    indirect: list[str] = field(default_factory=list)
    indirect_values: list[dict[str, str]] = field(default_factory=list)
    ranks: dict[str, Any] = field(default_factory=dict)
    own_numbers: tuple[list[int], bool] = ([], False)
    thread: str = ""
    # What torch's generator was seeded with. A copy has it only if its build drew from that.
    seed: int | None = None
    folder: str = ""
    files: dict[str, str] = field(default_factory=dict)
    # By index: a few of a dataset's samples, as the digests of their own files and of themselves.
    samples: dict[str, list[str]] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        return digest(sorted(self.values.items()))

    def difference(self, theirs: "Record") -> Difference | None:
        """For a caller's record, which need not have its files yet."""
        stale = files.changed(theirs.files)
        # From another folder, a relative path says nothing about the builder's file.
        outdated = stale is not None and (os.path.isabs(stale) or self.folder == theirs.folder)
        if reason := self.other_values(theirs) or self._other_rank(theirs):
            return Difference(reason, outdated)
        if self._other_seed(theirs):
            return Difference("torch's seed is different", outdated)
        if stale is not None:
            return Difference(f"{files.describe(stale)} has changed", outdated)
        return self._other_samples(theirs)

    def other_values(self, theirs: "Record") -> str:
        if self.python != theirs.python and (self.values or theirs.values):
            return f"its code was compiled by {theirs.python}, and this process is {self.python}"
        if self.values == theirs.values or self.digest == theirs.values_after:
            return ""
        volatile = {*self.volatile, *theirs.volatile}
        labels = [
            label
            for label in self.values | theirs.values
            if self.values.get(label) != theirs.values.get(label)
            if not any(label[: end.start()] in volatile for end in _PART_OF_LABEL.finditer(label))
        ]
        return _differ(labels) if labels else ""

    def _other_rank(self, theirs: "Record") -> str:
        for label in self.ranks.keys() & theirs.ranks.keys():
            (mine, certain), (other, _) = self.ranks[label], theirs.ranks[label]
            if mine == other:
                continue
            own = certain or ranks.are_ranks(
                (mine, *self.own_numbers), (other, *theirs.own_numbers)
            )
            if self.thread == theirs.thread or not own or _has_own_file(theirs, other, mine):
                return _differ([label])
        return ""

    def _other_seed(self, theirs: "Record") -> bool:
        """The ranks of a job may each have their own, so it counts only in a loop or a lone run."""
        alone = not (self.own_numbers[0] or theirs.own_numbers[0])
        differ = None not in (self.seed, theirs.seed) and self.seed != theirs.seed
        return differ and (alone or self.thread == theirs.thread)

    def _other_samples(self, theirs: "Record") -> Difference | None:
        """One whose own files have changed is simply read again, unless that goes for them all."""
        pairs = {i: (s, theirs.samples[i]) for i, s in self.samples.items() if i in theirs.samples}
        changed = {i: a[0] == b[0] for i, (a, b) in pairs.items() if a[1] != b[1]}
        if unexplained := [index for index, same_files in changed.items() if same_files]:
            return Difference(f"sample {unexplained[0]} has changed")
        if changed and len(changed) == len(pairs):
            return Difference("its samples' files have changed", self.folder == theirs.folder)
        return None


class Inputs:
    """A caller's own. `subject` is its build or dataset, which `label` names in messages."""

    def __init__(self, label: str = "", subject: object = None) -> None:
        self._label, self._subject = label, subject
        if label == "build":
            function = subject.func if isinstance(subject, functools.partial) else subject
            code.note_application(attributes.package_of(function))
        self.values = self._walk(Values()) if label else Values()
        self.record = Record(values=self.values.digests, ranks=self.values.ranks)
        # The values once `recording` has ended.
        self.after: dict[str, str] = {}
        self._indirect: dict[tuple[str, ...], dict[str, str]] = {}
        self.record.seed = _torch_generator()[0] if label == "build" else None
        if self.values.ranks or self.record.seed is not None:
            self.record.own_numbers = ranks.own_numbers()
        self.record.thread = f"{_PROCESS}.{os.getpid()}.{threading.get_ident()}"
        with contextlib.suppress(FileNotFoundError):
            self.record.folder = os.getcwd()

    def _walk(self, values: Values) -> Values:
        values.add(self._label, self._subject)
        if values.handles and self._label == "build":
            # A handle such as h5py's does not say which file it reads, but it has that one open.
            values.memo.mapped |= dict.fromkeys(held := files.held_open())
            values.digests["open files"] = digest(held)
            if len(held) > 1:
                values.ranks |= {label: (number, True) for label, number in values.handles.items()}
        return values

    @classmethod
    def of_files(cls, stamps: files.Stamps) -> "Inputs":
        inputs = cls()
        inputs.record.files = stamps
        return inputs

    def difference(self, theirs: Record) -> Difference | None:
        if difference := self.record.difference(theirs):
            return difference
        return Difference(reason) if (reason := self.other_indirect(theirs)) else None

    def other_indirect(self, theirs: Record) -> str:
        if not theirs.indirect:
            return ""
        mine = indirect.digests(theirs.indirect, self.values.memo)
        self._indirect[tuple(theirs.indirect)] = mine
        if mine in theirs.indirect_values:
            return ""
        return Record(values=mine).other_values(Record(values=theirs.indirect_values[0]))

    @contextlib.contextmanager
    def recording(self, more_texts: Iterable[str] = ()) -> Iterator[folders.Watch]:
        """Adds the files that the block reads, and what it has changed among the values."""
        values, modules, mapped = self.values, set(sys.modules), set(files.mappings())
        watch = folders.Watch([*values.texts, *more_texts, *self.listed_paths()])
        seed, state = _torch_generator()
        ran: dict[CodeType, bool] = {}
        # A dataset's samples show what its indirect code does.
        earlier = Earlier(sys.modules.copy()) if self._label == "build" else None
        with watch, files.Recorder(watch.follow) as recorder, calls.noting(ran):
            yield watch
        if (after := _torch_generator())[0] != seed or after[1] == state:
            self.record.seed = None
        seen = set(map(os.path.realpath, recorder.read)) | recorder.written
        unseen = {p: old for p, old in watch.read.items() if os.path.realpath(p) not in seen}
        recorder.read |= unseen
        recorder.listed |= watch.listed & set(map(os.path.dirname, unseen)) - set(sys.path)
        named = {os.path.abspath(path) for path in map(folders.as_path, values.texts) if path}
        for mapping in files.mappings():
            # One that was mapped earlier, as LMDB's is, can be read with no call at all.
            path = mapping[-1]
            if mapping not in mapped or {path, os.path.dirname(path)} & named:
                recorder.add([path])
        unnamed = ran.keys() - values.bodies
        sources = set(filter(_is_users, {body.co_filename for body in unnamed}))
        recorder.add(filter(os.path.isfile, sources))  # a notebook's cell has no file
        if earlier:
            bodies = {body for body in unnamed if ran[body] and body.co_filename in sources}
            self._add_indirect(indirect.names_of(bodies, modules), earlier)
        recorder.add(values.memo.mapped)
        recorder.add(self._imported(modules))
        # C code may have asked whether these exist.
        direct = (text for text, is_direct in values.texts.items() if is_direct)
        paths = [*filter(_LOOKS_LIKE_PATH.fullmatch, map(folders.as_path, direct)), *watch.missing]
        recorder.add(p for p in paths if not os.path.exists(p) and files.is_data(p))
        if values.has_cached_calls:  # which read these earlier
            recorder.add(p for p in named if os.path.isfile(p) and folders.may_be_read_unseen(p))
        self.record.files = recorder.stamps()
        files.pass_on(self.record.files)
        self.after = self._walk(Values(values.memo)).digests
        self.record.values_after = Record(values=self.after).digest

    def _add_indirect(self, names: list[str], earlier: Earlier) -> None:
        """If another copy had these names, they were walked before the build, which is exact."""
        if names:
            walk = functools.partial(indirect.digests, names, self.values.memo)
            before, after = self._indirect.get(tuple(names)) or walk(earlier), walk()
            self.record.indirect = names
            self.record.indirect_values = [after] if before == after else [before, after]

    def listed_paths(self) -> Iterator[str]:
        """From the long lists among the values, those that start with a file's path."""
        for column in self.values.memo.columns:
            if len(column) and os.path.isfile(folders.as_path(str(column[0]))):
                step = len(column) // _MAX_LISTED + 1
                yield from map(str, itertools.islice(column, 0, None, step))

    def _imported(self, before: set[str]) -> Iterator[str]:
        """The user's modules that the code imports as it runs, and that no variable leads to."""
        by_statement = any(
            (name in sys.modules and not code.is_library(name)) or not name
            for name in self.values.imports
        )
        modules = sys.modules.copy()
        for name in sorted(modules if by_statement else modules.keys() - before):
            path = getattr(modules[name], "__dict__", {}).get("__file__")
            skip = code.is_ours(name) or "__main__" in name.replace("mp_", "")
            if isinstance(path, str) and files.is_data(path) and not skip:
                yield path


def _is_users(path: str) -> bool:
    """Of a file of code."""
    return files.is_data(path) and not code.is_our_file(path)


def _torch_generator() -> tuple[int | None, str]:
    """Its seed, unless that is the large one that torch makes up, and a digest of its state."""
    if (torch := sys.modules.get("torch")) and torch.initial_seed() < 1 << 32:
        return torch.initial_seed(), Values().plain(torch.get_rng_state())
    return None, ""


def _differ(labels: list[str]) -> str:
    """An object's label comes before those of its parts, which say more."""
    first = labels[:50]
    parts = [a for a in first if not any(b.startswith((f"{a}.", f"{a}[")) for b in first)]
    names = [f"`{name}`" if name != "build" else "the code of `build`" for name in parts[:3]]
    more = " and more" if len(parts) > 3 else ""
    return f"{', '.join(names)}{more} {'is' if len(names) == 1 else 'are'} different"


def _has_own_file(theirs: Record, their_rank: int, rank: int) -> bool:
    """Whether the builder read a file such as shard-00.pt, and this rank has one like it."""
    number = re.compile(rf"(?<!\d)0*{their_rank}(?!\d)")
    for path in itertools.islice(theirs.files, _MAX_LISTED):
        for found in number.finditer(path):
            if "\0" not in path and theirs.files[path] and not path.endswith(".py"):
                mine = path[: found.start()] + str(rank).zfill(len(found[0])) + path[found.end() :]
                if mine not in theirs.files and os.path.isfile(mine):
                    return True
    return False
