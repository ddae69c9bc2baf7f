"""Finds a sample's files from a dataset's columns, since C code opens them without being seen.

A column is an attribute with an item for each sample. It may hold paths, or the parts from which
the dataset puts a path together.
"""

import bisect
import collections
import itertools
import numbers
import os
import re
from collections.abc import Collection, Iterable
from pathlib import PurePath
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from shmd_client.inputs import folders
from shmd_client.inputs.bulk import FEW

# Which of the datasets inside a ConcatDataset, and so on inwards.
Way = tuple[int, ...]
# The parts of a path: texts, and pairs of a field's place and the width that zeros pad it to.
Pattern = tuple[str | tuple[int, int], ...]


class Columns:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        # The attributes that list paths, each with its root.
        self._listed: dict[Way, list[tuple[str, str]]] = {}
        self._patterns: dict[Way, list[Pattern]] = {}

    def files_of(self, index: Any) -> list[str]:
        try:
            way, dataset, index = self._locate(index)
            if way not in self._listed:
                self._listed[way] = _path_columns(dataset, index)
            paths = [p for column in self._listed[way] for p in _paths_at(dataset, index, *column)]
            if patterns := self._patterns.get(way):
                fields = _fields_at(dataset, index)
                paths += filter(os.path.isfile, (_fill(pattern, fields) for pattern in patterns))
        except (LookupError, TypeError):
            return []
        return paths

    def learn(self, indices: Iterable[int], paths: Collection[str]) -> None:
        """Finds patterns that give one of these paths for each of these samples."""
        rows: dict[Way, list[list[str]]] = collections.defaultdict(list)
        try:
            for way, dataset, index in map(self._locate, indices):
                rows[way].append(_fields_at(dataset, index))
        except (LookupError, TypeError):
            return
        for way, samples in rows.items():
            guesses = {_guess(path, f) for path in itertools.islice(paths, FEW) for f in samples}
            for pattern in guesses:
                found = {_fill(pattern, fields) for fields in samples}
                if len(found) > 1 and all(path in paths for path in found):
                    self._patterns.setdefault(way, []).append(pattern)

    def _locate(self, index: Any) -> tuple[Way, Any, Any]:
        """The innermost dataset that has this sample, and its index there."""
        dataset: Any = self._dataset
        way: Way = ()
        while isinstance(dataset, (Subset, ConcatDataset)):
            part = 0
            if isinstance(dataset, Subset):
                index, dataset = dataset.indices[index], dataset.dataset
            else:
                index, ends = index % len(dataset), dataset.cumulative_sizes
                part = bisect.bisect_right(ends, index)
                dataset, index = dataset.datasets[part], index - [0, *ends][part]
            way += (part,)
        return way, dataset, index


def _guess(path: str, fields: list[str]) -> Pattern:
    """The path with each field that it contains replaced by that field's place."""
    texts = sorted(filter(None, fields), key=len, reverse=True)
    forms = (rf"(?<!\d)0*{t}(?!\d)" if t.isdecimal() else re.escape(t) for t in texts)
    parts: list[Any] = re.split(f"({'|'.join(forms)})", path)
    for at in range(1, len(parts), 2):
        width = 0 if parts[at] in fields else len(parts[at])
        parts[at] = [field.zfill(width) for field in fields].index(parts[at]), width
    return tuple(parts)


def _fill(pattern: Pattern, fields: list[str]) -> str:
    """Empty if this sample lacks one of the fields."""
    try:
        return "".join(p if isinstance(p, str) else fields[p[0]].zfill(p[1]) for p in pattern)
    except IndexError:
        return ""


def _fields_at(dataset: Any, index: Any) -> list[str]:
    """The texts and whole numbers that a sample's path may be made of, its index last."""
    parts = (part for name in _columns_of(dataset) for part in _parts_at(dataset, index, name))
    kinds = str, PurePath, numbers.Integral
    return [*(str(part) for part in parts if isinstance(part, kinds)), str(int(index))]


def _columns_of(dataset: Any) -> list[str]:
    return [
        name
        for name, value in getattr(dataset, "__dict__", {}).items()
        if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
        if len(value) == len(dataset)
    ]


def _path_columns(dataset: Any, index: int) -> list[tuple[str, str]]:
    roots = ["", *filter(os.path.isdir, _paths_in(getattr(dataset, "__dict__", {}).values()))]
    columns = itertools.product(_columns_of(dataset), roots)
    return [column for column in columns if _paths_at(dataset, index, *column)]


def _paths_at(dataset: Any, index: int, name: str, root: str) -> list[str]:
    paths = (os.path.join(root, path) for path in _paths_in(_parts_at(dataset, index, name)))
    return list(filter(os.path.isfile, paths))


def _paths_in(parts: Iterable[object]) -> Iterable[str]:
    texts = (str(part) for part in parts if isinstance(part, (str, PurePath)))
    return filter(None, map(folders.as_path, texts))


def _parts_at(dataset: Any, index: int, name: str) -> Iterable[Any]:
    column = getattr(dataset, name)
    if hasattr(column, "iloc") and column.ndim > 1:
        return list(column.iloc[index])
    item = getattr(column, "iloc", column)[index]
    if isinstance(item, dict):
        return item.values()
    holds_texts = getattr(item, "ndim", 0) and str(item.dtype)[:1] in tuple("os<")
    if isinstance(item, (list, tuple)) or holds_texts:
        return list(item)
    is_plain = isinstance(item, (str, PurePath)) or not hasattr(item, "__dict__")
    return [item] if is_plain else vars(item).values()
