"""A dataset's inputs: its code and attributes, its files, and each sample's own files.

A million files cannot be looked at when a cache is opened. So a sample is stored with the stamps of
its own files, and only the rest belong to the dataset's record. Reading a few samples tells the two
kinds apart, and shows whether the dataset is random.
"""

import inspect
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from shmd_client.inputs import files, folders
from shmd_client.inputs.bulk import digest
from shmd_client.inputs.columns import Columns
from shmd_client.inputs.randomness import Generators, quick_states
from shmd_client.inputs.record import Inputs
from shmd_client.inputs.snapshot import Snapshot
from shmd_client.inputs.values import Values
from shmd_client.process.clock import Deadline
from shmd_protos.errors import InvalidRequest

T = TypeVar("T")

# So many samples are read at each opening, unless that takes longer than this.
_TRIALS, _TRIAL_SECONDS = 4, 2.0
# A generator that is made for one sample shows only in the result, perhaps as one toss of a coin.
_MORE_TRIALS = 32
_STATELESS = {"SystemRandom", "secrets"}
_GENERATORS = {"default_rng", "RandomState", "Generator", "Random", *_STATELESS}


class Reader:
    """Reads a dataset's samples, and says which files each came from."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        # The files in the dataset's record, which no sample need repeat.
        self._common: set[str] = set()
        self._seeds_itself = False
        # The dataset's own, by their labels.
        self._generators: dict[str, Any] = {}
        # How many misses are still to be read twice, where `examine` could not read a sample.
        self._untried = 0
        self._columns = Columns(dataset)

    def examine(self) -> tuple[Inputs, Snapshot]:
        """Raises InvalidRequest for a random dataset.

        It undoes what the reads open. A dataset that opens its file at first use counts on doing
        that in each worker, and not before they are forked.
        """
        inputs = Inputs("dataset", self._dataset)
        values, record, last = inputs.values, inputs.record, len(self._dataset) - 1
        snapshot = Snapshot([self._dataset, *values.variables], values.globals, values.code())
        generators, self._generators = Generators(values.generators), values.generators
        states, own = generators.states(), {}
        count = _MORE_TRIALS if _has_unseen_generator(self._dataset, values.code()) else _TRIALS
        indices = sorted({last * n // (count - 1) for n in range(count) if last >= 0})
        listed = [path for index in indices for path in self._columns.files_of(index)]
        try:
            with inputs.recording(listed) as watch:
                deadline = Deadline(_TRIAL_SECONDS)
                for index in indices:
                    if not deadline.expired and (tried := self._try(index, generators)):
                        own[index], sample = tried
                        record.samples[str(index)] = [digest(sorted(own[index].items())), sample]
        finally:
            snapshot.undo_reads()
            generators.restore(states)
        record.values_after = ""
        both = record.values | inputs.after
        record.volatile = [k for k in both if record.values.get(k) != inputs.after.get(k)]
        if len(watch.files) >= folders.MAX_FILES:  # so the record cannot have them all
            unseen = watch.read.keys() - set[str]().union(*own.values())
            self._columns.learn(own, unseen)
        record.files = _common_files(inputs, watch, list(own.values()))
        self._common, self._untried = set(record.files), 0 if own else _TRIALS
        return inputs, snapshot

    def read(self, read: Callable[[], T], indices: list[Any]) -> tuple[T, files.Stamps]:
        """Calls `read`, which reads these samples. A dataset may be random at only some indices."""
        # Among threads there is no telling which of them drew.
        watched = not self._seeds_itself and threading.current_thread() is threading.main_thread()
        before = watched and quick_states(self._generators)
        result, stamps = self._with_files(read, indices)
        if watched and quick_states(self._generators) != before:
            after = (generators := Generators(self._generators)).states()
            if name := generators.read_twice(read)[2]:
                raise _refusal(f"draws from {name}", result)
            generators.restore(after)
            self._seeds_itself = True
        if self._untried > 0:
            if Values().plain(result) != Values().plain(read()):
                raise _refusal(f"gave two different samples for index {indices[0]!r}", result)
            self._untried -= 1
        return result, {path: old for path, old in stamps.items() if path not in self._common}

    def _with_files(self, read: Callable[[], T], indices: list[Any]) -> tuple[T, files.Stamps]:
        with files.Recorder() as recorder:
            for index in indices:
                recorder.add(self._columns.files_of(index))
            return read(), recorder.stamps() if recorder.read or recorder.listed else {}

    def _try(self, index: int, generators: Generators) -> tuple[files.Stamps, str] | None:
        """The sample's own files and its digest. None if it cannot be read here."""

        def read() -> tuple[str, files.Stamps, Any]:
            sample, stamps = self._with_files(lambda: self._dataset[index], [index])
            return Values().plain(sample), stamps, sample

        try:
            first, second, name = generators.read_twice(read)
        except Exception:
            # Its keys may not be numbers, or it may work only in a worker. A real read will say.
            return None
        if name or first[0] != second[0]:
            how = f"draws from {name}" if name else f"gave two different samples for index {index}"
            raise _refusal(how, first[2])
        # What only the first read opened is kept open, and may serve any sample.
        return second[1], second[0]


def _has_unseen_generator(dataset: object, functions: list[object]) -> bool:
    """One with a state that its `__init__` made has gone, or is among those that are compared."""
    inits = {id(vars(kind).get("__init__")) for kind in type(dataset).__mro__}
    return any(
        set(function.__code__.co_names) & (_STATELESS if id(function) in inits else _GENERATORS)
        for function in filter(inspect.isfunction, functions)
    )


def _common_files(inputs: Inputs, watch: folders.Watch, own: list[files.Stamps]) -> files.Stamps:
    """The files that any sample may come from, given the `own` files of those that were tried."""
    everywhere = set.intersection(*map(set, own)) if len(own) > 1 else set()
    theirs = set[str]().union(*own) - everywhere
    accounted = {os.path.realpath(key) for key in theirs if "\0" not in key}
    common = {
        key: old
        for key, old in inputs.record.files.items()
        if key in everywhere or ("\0" not in key and os.path.realpath(key) not in accounted)
    }
    named = {path for path in map(folders.as_path, inputs.values.texts) if os.path.isfile(path)}
    # Where one such file was read unseen, other samples may be read from others like it.
    unseen = {files.ending_of(key) for key, old in common.items() if old and key not in everywhere}
    unseen -= {".py"}
    seen = set(map(files.ending_of, accounted)) - unseen
    more = [p for p in (*watch.files, *inputs.listed_paths()) if files.ending_of(p) in unseen]
    more += [path for path in named if files.ending_of(path) not in {*seen, ".py", ".log"}]
    return {path: files.stamp(path) for path in more if path not in watch.changed} | common


def _refusal(how: str, sample: Any) -> InvalidRequest:
    call = "lambda s: (augment(s[0]), *s[1:])" if isinstance(sample, tuple) else "augment"
    return InvalidRequest(
        f"The dataset {how}, so a cache would give every epoch the first one's samples. Take the "
        "augmentation out of the dataset, and apply it to what the cache returns:\n\n"
        f"    shmd.CachedDataset(dataset, name, capacity, transform={call})\n\n"
        "To keep the first samples all the same, pass check=False."
    )
