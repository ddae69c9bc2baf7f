"""The sample cache on JPEG files, beside no cache, a dict in each worker, LMDB and np.memmap."""

import contextlib
import functools
import os
import pickle
import random
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import lmdb
import numpy as np
import torch

import shmd
from benchmarks.measure import Row, duration, faster, medians, memory, within
from benchmarks.peers import keep_freed_pages
from benchmarks.photos import FILES, Photos, make_photos
from tests.harness.daemon import Daemon
from tests.harness.memory import memory_of
from tests.harness.rank import Rank

SAMPLES, BATCH, WORKERS = 512, 32, 2
ROWS = 16_384
SAMPLE_BYTES = 224 * 224 * 3


class InDict(Photos):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, SAMPLES)
        self.samples: dict[int, tuple[torch.Tensor, int]] = {}

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if index not in self.samples:
            self.samples[index] = super().__getitem__(index)
        pixels, label = self.samples[index]
        return pixels.clone(), label


class InLmdb(Photos):
    """Each sample as a pickle of an array and a label, read with one transaction and one copy."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, SAMPLES)
        self.path = str(folder / type(self).__name__)
        photos = [Photos(folder, FILES)[index][0].numpy() for index in range(FILES)]
        with lmdb.open(self.path, map_size=1 << 32) as store, store.begin(write=True) as writer:
            for index in range(SAMPLES):
                writer.put(b"%d" % index, self.encode(photos[index % FILES], index))

    @functools.cached_property
    def reader(self) -> lmdb.Transaction:
        return lmdb.open(self.path, readonly=True, lock=False).begin(buffers=True)

    def encode(self, pixels: np.ndarray, label: int) -> bytes:
        return pickle.dumps((pixels, label), 5)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        pixels, label = pickle.loads(self.reader.get(b"%d" % index))
        return torch.from_numpy(pixels), label


class RawInLmdb(InLmdb):
    """Only the pixels, for a reader that knows every sample's shape and label already."""

    def encode(self, pixels: np.ndarray, label: int) -> bytes:
        return pixels.tobytes()

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        pixels = np.ndarray((224, 224, 3), np.uint8, self.reader.get(b"%d" % index))
        return torch.from_numpy(pixels.copy()), index


class ViewsOfLmdb(RawInLmdb):
    """Views of LMDB's own mapping, so that collation makes the only copy."""

    @functools.cached_property
    def reader(self) -> lmdb.Transaction:
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return super().reader

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        pixels = np.ndarray((224, 224, 3), np.uint8, self.reader.get(b"%d" % index))
        return torch.from_numpy(pixels), index


class InMemmap(Photos):
    """Views of one array in a file, so that collation makes the only copy."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, SAMPLES)
        photos = [Photos(folder, FILES)[index][0].numpy() for index in range(FILES)]
        np.stack([photos[index % FILES] for index in range(SAMPLES)]).tofile(folder / "array")
        shape = (SAMPLES, 224, 224, 3)
        # As a plain array, since indexing the subclass runs Python code.
        self.array = np.asarray(np.memmap(folder / "array", np.uint8, "c", shape=shape))

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.from_numpy(self.array[index]), index


class Rows(torch.utils.data.Dataset):
    """Views of the rows of a file, each of 128 floats."""

    def __init__(self, path: Path) -> None:
        np.random.default_rng(0).random((ROWS, 128), np.float32).tofile(path)
        self.array = np.asarray(np.memmap(path, np.float32, "c", shape=(ROWS, 128)))

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.from_numpy(self.array[index]), index


class Listed(torch.utils.data.Dataset):
    """Paths and labels, as ImageFolder has them. A few files stand for them all."""

    def __init__(self, folder: Path, count: int) -> None:
        names = sorted(path.name for path in folder.glob("*.jpg"))
        self.samples = [(f"{folder}/{names[n % len(names)]}", n) for n in range(count)]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        path, label = self.samples[index]
        return Path(path).read_bytes(), label


def epoch_of(dataset: torch.utils.data.Dataset, **options: object) -> Callable[[], None]:
    options = {"shuffle": True, "num_workers": WORKERS, **options}
    loader = shmd.DataLoader(dataset, BATCH, multiprocessing_context="fork", **options)

    def epoch() -> None:
        for _ in loader:
            pass

    return epoch


def rows() -> Iterator[Row]:
    with (
        Daemon() as daemon,
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, SHMD_ADDRESS=daemon.address),
    ):
        make_photos(folder := Path(scratch))
        yield from first_epoch(folder)
        yield from warm_epoch(folder)
        yield from warm_epoch_of_rows(folder)
        yield from copies(daemon, folder)
        yield from half(folder)
        yield from opening(folder)
        yield from hits()
        yield from many_items()


def first_epoch(folder: Path) -> Iterator[Row]:
    def cold() -> None:
        dataset = shmd.CachedDataset(Photos(folder, SAMPLES), "cold", "1GiB")
        epoch_of(dataset)()
        assert dataset.cache.stats().misses == len(dataset.cache) == SAMPLES
        shmd.Client().remove("cold")
        dataset.cache.close()

    ours, plain = medians(cold, epoch_of(Photos(folder, SAMPLES)), rounds=5)
    yield within(f"First epoch of {SAMPLES:,} JPEGs", ours, "no cache", plain, 1.15)


def warm_epoch(folder: Path) -> Iterator[Row]:
    dataset = shmd.CachedDataset(Photos(folder, SAMPLES), "warm", "1GiB")
    # By peer, its dataset and the target.
    peers = {
        "LMDB of pickles": (InLmdb(folder), 1),
        "LMDB of raw pixels, copied": (RawInLmdb(folder), 1),
        "views of LMDB, decoded beforehand, under shmd's loader": (ViewsOfLmdb(folder), None),
        "views of `np.memmap`, decoded beforehand, under shmd's loader": (InMemmap(folder), 1),
        "a dict in each worker": (InDict(folder), None),
    }
    sources = [source for source, _ in peers.values()]
    plain = Photos(folder, SAMPLES)
    assert len({checksum(source) for source in (plain, dataset, *sources)}) == 1

    # A dict is of no use unless its worker persists, so all workers do.
    cached = epoch_of(dataset, persistent_workers=True)
    uncached, *others = (
        epoch_of(source, persistent_workers=True, worker_init_fn=lambda _: keep_freed_pages())
        for source in (plain, *sources)
    )
    work = f"Warm epoch of {SAMPLES:,} cached JPEGs"
    ours, theirs = medians(cached, uncached, rounds=2)
    yield faster(work, ours, "decoding them again with Pillow, under shmd's loader", theirs, 5)
    # By then each worker's dict has nearly every sample.
    for _ in range(6):
        others[-1]()
    ours, *times = medians(cached, *others, rounds=31)
    for (peer, (_, target)), theirs in zip(peers.items(), times, strict=True):
        yield faster(work, ours, peer, theirs, target)
    dataset.cache.close()


def warm_epoch_of_rows(folder: Path) -> Iterator[Row]:
    plain = Rows(folder / "rows")
    dataset = shmd.CachedDataset(plain, "rows", "1GiB")
    assert checksum(dataset) == checksum(dataset) == checksum(plain)
    epochs = (epoch_of(source, persistent_workers=True) for source in (dataset, plain))
    ours, theirs = medians(*epochs, rounds=15)
    work = f"Warm epoch of {ROWS:,} cached rows of 512 bytes"
    yield faster(work, ours, "views of `np.memmap`, under shmd's loader", theirs, 1)
    dataset.cache.close()


def checksum(dataset: torch.utils.data.Dataset) -> int:
    """Of every pixel and label, in order."""
    total = 0
    for batch in shmd.DataLoader(
        dataset, BATCH, num_workers=WORKERS, multiprocessing_context="fork"
    ):
        for tensor in batch:
            total = zlib.crc32(tensor.numpy(), total)
    return total


def copies(daemon: Daemon, folder: Path) -> Iterator[Row]:
    def work(me, job: int, rank: int, length: int) -> None:
        torch.set_num_threads(1)
        dataset = shmd.CachedDataset(Photos(folder, length), "/sweep", "1GiB")
        sampler = torch.utils.data.DistributedSampler(dataset, 2, rank, seed=job)
        # Batches of one number a sample, so that what is measured is the cache.
        options = {"sampler": sampler, "shuffle": False, "collate_fn": len}
        me.epoch = epoch_of(dataset, persistent_workers=True, **options)
        for epoch in range(3):
            sampler.set_epoch(epoch)
            me.epoch()

    length = SAMPLES
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(contextlib.closing(Rank(daemon.address))) for _ in range(4)]
        for rank in [r.start(work, *divmod(n, 2), length) for n, r in enumerate(ranks)]:
            rank.result()
        pids = [str(rank.pid) for rank in ranks]
        for rank in ranks:
            pids += Path(f"/proc/{rank.pid}/task/{rank.pid}/children").read_text().split()
        assert len(pids) == 4 + 4 * WORKERS
        used = sum(memory_of(pid)["Pss_Shmem"] for pid in pids)
        for rank in ranks:
            rank.exit()
    title = "2 jobs of 2 ranks with 2 workers each, by PSS"
    yield memory(title, used, "one copy", length * SAMPLE_BYTES, under=1.1)


def half(folder: Path) -> Iterator[Row]:
    dataset = shmd.CachedDataset(Photos(folder, SAMPLES), "half", SAMPLES * SAMPLE_BYTES // 2)
    epoch = epoch_of(dataset)
    with dataset.cache as cache, warnings.catch_warnings():
        warnings.simplefilter("ignore", shmd.CacheFullWarning)
        epoch()
        before = cache.stats().hits
        epoch()
        rate = (cache.stats().hits - before) / SAMPLES
    yield Row("Capacity for half the data", "", "", f"{rate:.1%} hits", ">= 48%", rate >= 0.48)


def opening(folder: Path) -> Iterator[Row]:
    def open_with(count: int) -> Callable[[], object]:
        dataset = Listed(folder, count)
        return lambda: shmd.CachedDataset(dataset, f"listed-{count}", "1GiB").cache.close()

    many, few = medians(open_with(1_000_000), open_with(100_000), rounds=3)
    work = "Open a cache over a million paths"
    yield Row(work, duration(many), "", "", "< 1 s", many < 1)
    yield within(work, many, "over 100,000", few, 12)


def hits() -> Iterator[Row]:
    def loop(call: Callable[..., object], *arguments: object) -> Callable[[], None]:
        # Without the cost of a lambda or of a star, which would hide a part of the difference.
        first, second = (*arguments, None, None)[:2]

        def with_none() -> None:
            for _ in range(calls):
                call()

        def with_one() -> None:
            for _ in range(calls):
                call(first)

        def with_two() -> None:
            for _ in range(calls):
                call(first, second)

        return (with_none, with_one, with_two)[len(arguments)]

    calls = 2000
    with shmd.Client().cache("hits", "1GiB") as cache:
        tensor = cache.get(0, lambda: torch.ones(3, 224, 224, dtype=torch.uint8))
        ours, clone = medians(loop(cache.get, 0, None), loop(tensor.clone), rounds=11)
        yield within("Hit on a 150 KB tensor", ours / calls, "`clone()`", clone / calls, 3)
        small = {"100 bytes": bytes(100), "a dict of 100 bytes": {"path": "x" * 68, "label": 7}}
        for what, value in small.items():
            pickled = pickle.dumps(cache.get(what, lambda v=value: v))
            ours, loads = medians(
                loop(cache.get, what, None), loop(pickle.loads, pickled), rounds=51
            )
            yield within(f"Hit on {what}", ours / calls, "`pickle.loads`", loads / calls, 2)


def many_items() -> Iterator[Row]:
    def reader(cache: shmd.Cache, count: int) -> Callable[[], None]:
        get, build = cache.get, lambda: b"sixteen bytes..."
        for key in range(count):
            get(key, build)
        assert len(cache) == count
        chosen = [random.Random(n).choices(range(count), k=calls) for n in range(rounds + 1)]

        def read() -> None:
            for key in chosen.pop():
                get(key, None)

        return read

    calls, rounds, client = 50_000, 9, shmd.Client()
    with client.cache("1M", "2GiB") as small, client.cache("10M", "2GiB") as large:
        many, few = medians(reader(large, 10_000_000), reader(small, 1_000_000), rounds=rounds)
    work = "Random hit among 10 million small items"
    yield within(work, many / calls, "among 1 million", few / calls, 2)
