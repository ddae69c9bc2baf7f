"""`records` and `CachedDataset`, on small and large inputs, through each way to read them."""

import collections
import contextlib
import itertools
import json
import multiprocessing
import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import shmd
from benchmarks.measure import Row, faster, listed, medians
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank

ROUNDS = 5
READERS: dict[str, Callable[[Any], Any]] = {
    "by index": lambda data: map(data.__getitem__, range(len(data))),
    "torch's loader": lambda data: torch.utils.data.DataLoader(data, 24, num_workers=2),
    "shmd's loader": lambda data: shmd.DataLoader(data, 24, num_workers=2),
}


class Sentences(torch.utils.data.Dataset):
    """Small dicts that are cheap to make."""

    title = "3,000 tokenised sentences"

    def __init__(self, folder: Path) -> None:
        self.lines = [" ".join(str(n * k % 977) for k in range(45)) for n in range(3000)]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Any:
        ids = torch.tensor([int(word) for word in self.lines[index].split()])
        return {"input_ids": ids, "attention_mask": ids > 0, "label": index % 3}


class Spectrograms(torch.utils.data.Dataset):
    """Large tensors, each from its own file."""

    title = "240 spectrograms of 1.2 MB"

    def __init__(self, folder: Path) -> None:
        self.paths = [folder / f"{n}.npy" for n in range(240)]
        for n, path in enumerate(self.paths):
            np.save(path, np.random.default_rng(n).integers(-999, 999, 240_000, np.int16))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        sound, window = torch.from_numpy(np.load(self.paths[index])).float(), torch.hann_window(400)
        return torch.stft(sound, 400, 160, window=window, return_complex=True).abs().log1p(), index


def rows() -> Iterator[Row]:
    cases = [(records, 700), (records, 400_000), (cache, Sentences), (cache, Spectrograms)]
    for measure, case in cases:
        with (
            Daemon() as daemon,
            tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
            contextlib.closing(Rank(daemon.address)) as rank,
        ):
            yield from rank.run(listed, measure, case, Path(folder))


def records(me: Any, count: int, folder: Path) -> Iterator[Row]:
    made = (
        {"id": n, "path": f"images/{n:09}.jpg", "box": [n % 7, 1.5, 9, 3]} for n in range(count)
    )
    (path := folder / "index.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in made))

    def plain() -> list[Any]:
        with path.open() as lines:
            return list(map(json.loads, lines))

    names = map(str, itertools.count())
    ours, theirs = medians(lambda: me.client.records(next(names), plain), plain, rounds=3)
    yield faster(f"First `records` of {count:,} lines of JSON", ours, "the build", theirs, None)
    shared = partial(me.client.records, "held", plain)
    assert list(_held := shared()) == plain()
    (saved := folder / "index.pickle").write_bytes(pickle.dumps(plain(), 5))
    ours, theirs = medians(shared, lambda: pickle.loads(saved.read_bytes()), rounds=3)
    peer = "a pickle that was saved beforehand"
    yield faster(f"`records` that is there, {count:,} lines", ours, peer, theirs, None)


def cache(me: Any, kind: Any, folder: Path) -> Iterator[Row]:
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    plain, names = kind(folder), map(str, itertools.count())
    warm, in_a_list = shmd.CachedDataset(plain, "warm", "1GiB"), [*READERS["by index"](plain)]
    for _ in range(2):
        torch.testing.assert_close([*READERS["by index"](warm)], in_a_list, rtol=0, atol=0)

    def epoch(how: str, data: Any) -> None:
        collections.deque(READERS[how](data), maxlen=0)

    def first(how: str) -> None:
        epoch(how, cold := shmd.CachedDataset(plain, next(names), "1GiB"))
        cold.cache.close()

    for how in READERS:
        uncached, cached, inherited = (partial(epoch, how, d) for d in (plain, warm, in_a_list))
        ours, theirs = medians(partial(first, how), uncached, rounds=3)
        yield faster(f"First epoch of {kind.title}, {how}", ours, "no cache", theirs, None)
        ours, best = medians(cached, inherited, rounds=ROUNDS)
        work = f"Warm epoch of {kind.title}, {how}"
        yield faster(work, ours, "no cache", theirs, None)
        if how != "by index":  # which would do nothing at all with a list
            yield faster(work, ours, "a list that forked workers inherit", best, None)
