import copy
import os
import pickle
import platform
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

import shmd
from tests.client.cache.datasets import Batched, Images, augment
from tests.harness.clock import driven
from tests.harness.needs import need
from tests.harness.programs import run


@pytest.fixture
def cached(client, monkeypatch):
    monkeypatch.setenv("SHMD_ADDRESS", client.address)

    def make(dataset, capacity="64MiB", **options):
        return shmd.CachedDataset(dataset, "images", capacity, client=client, **options)

    return make


def labels_of(loader):
    seen = []
    for images, labels in loader:
        assert images[:, 0, :2, 0].tolist() == [[n + 100, n] for n in labels.tolist()]
        seen += labels.tolist()
    return sorted(seen)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("loader", [DataLoader, shmd.DataLoader], ids=["torch", "shmd"])
def test_each_sample_is_read_once_and_transformed_each_time(client, cached, loader, method):
    images = Images(client)
    dataset = cached(images, transform=augment)
    assert images.reads.add(-8) == 0, "opening it reads four samples twice"
    options = {"num_workers": 1 + (method == "fork"), "persistent_workers": method != "fork"}
    batches = loader(dataset, 5, shuffle=True, multiprocessing_context=method, **options)
    assert labels_of(batches) == labels_of(batches) == list(range(24))
    stats = dataset.cache.stats()
    assert (images.reads.add(0), stats.misses, stats.hits, stats.items) == (24, 24, 24, 24)


def test_under_subsets_and_distributed_samplers(client, cached):
    images = Images(client)
    dataset = cached(images, transform=augment)
    images.reads.add(-8)
    for indices in ([3, 1, 4], np.array([3, 1, 4]), torch.tensor([3, 1, 4])):
        assert labels_of(DataLoader(Subset(dataset, indices), 2)) == [1, 3, 4]
    assert images.reads.add(0) == 3
    for epoch in range(2):
        samplers = [DistributedSampler(dataset, 2, rank, seed=epoch) for rank in range(2)]
        halves = [labels_of(DataLoader(dataset, 4, sampler=sampler)) for sampler in samplers]
        assert sorted(halves[0] + halves[1]) == list(range(24))
    assert (images.reads.add(0), len(dataset + dataset), len(list(dataset))) == (24, 48, 24)


@pytest.mark.parametrize("batched", [False, True])
def test_an_index_means_one_sample_whatever_its_type(cached, batched):
    rows = torch.arange(12).reshape(4, 3)
    dataset = cached(Subset(rows, torch.arange(4)) if batched else rows)
    # Each of these indices is a tensor of shape (1,), for which `rows` would give shape (1, 3).
    odd = Subset(dataset, (torch.arange(4) % 2).nonzero())
    assert next(iter(DataLoader(odd, 2))).tolist() == rows[1::2].tolist()
    assert [dataset[index].tolist() for index in (0, 1, 2, 3, -1)] == rows[[0, 1, 2, 3, 3]].tolist()
    for index in (4, -5):
        with pytest.raises(IndexError):
            dataset[index]


def test_a_dataset_that_reads_batches_is_asked_once_for_what_is_missing(client, cached):
    images = Batched(client)
    dataset = cached(images, transform=augment)
    for batch in ([1, 2], [2, 3, 1, 5, 3], [5, 1]):
        assert labels_of(DataLoader(dataset, batch_sampler=[batch])) == sorted(batch)
    assert images.asked == [[1, 2], [3, 5, 3]]
    assert (dataset.cache.stats().hits, dataset.cache.stats().misses) == (5, 4)
    assert labels_of(DataLoader(dataset, batch_sampler=[iter([1, 4])])) == [1, 4]


def test_a_batch_that_the_dataset_has_collated_is_not_stored_as_samples(cached):
    class Collating(torch.utils.data.TensorDataset):
        def __getitems__(self, indices):
            return self[indices]

    dataset = cached(Collating(torch.arange(4), torch.arange(4) + 10))
    for _ in range(2):
        assert dataset.__getitems__([0, 3]) == [(0, 10), (3, 13)]


def test_a_loader_calls_each_override_as_often_as_it_would_with_no_cache(client):
    class Plain:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index

        def __getitems__(self, indices):
            return list(indices)

    class Shifted(Plain):
        def __getitem__(self, index):
            return super().__getitem__(index) + 10

    class Augmented(shmd.CachedDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) + 100

    class AugmentedBatches(Augmented):
        def __getitems__(self, indices):
            return [sample + 100 for sample in super().__getitems__(indices)]

    def read(dataset):
        return dataset[0], next(iter(DataLoader(dataset, 2))).tolist(), dataset[1]

    for _ in range(2):
        shifted = shmd.CachedDataset(Shifted(), "shifted", "1MiB", client=client)
        assert read(shifted) == read(Shifted()) == (10, [0, 1], 11)
        for kind in (Augmented, AugmentedBatches):
            assert read(kind(Plain(), "plain", "1MiB", client=client)) == (100, [100, 101], 101)


def test_it_has_the_datasets_attributes(client, cached):
    dataset = cached(Images(client))
    assert dataset.length == copy.copy(dataset).length == 24
    assert not hasattr(dataset, "classes")


def test_a_copy_opens_the_cache_at_first_use_on_whichever_daemon_there_is(
    client, start_daemon, monkeypatch
):
    other = start_daemon()
    dataset = shmd.CachedDataset(["a", "b"], "/letters", "1MiB", client=shmd.Client(other.address))
    assert dataset[0] == copy.deepcopy(dataset)[0] == "a"
    assert dataset.cache.stats().hits == 1
    stored = pickle.dumps(dataset)
    other.stop()
    monkeypatch.setenv("SHMD_ADDRESS", client.address)
    moved, stranded = pickle.loads(stored), pickle.loads(stored)
    assert client.list("/letters") == []
    with driven(speed=5):
        assert list(moved) == moved.__getitems__([0, 1]) == ["a", "b"]
        assert client.cache("/letters", "1MiB").stats().hits == 2
        monkeypatch.setenv("SHMD_ADDRESS", str(other.address))
        with pytest.warns(shmd.CacheFullWarning, match="cannot be opened.*no daemon answers"):
            assert list(stranded) == stranded.__getitems__([0, 1]) == ["a", "b"]


def test_a_batchs_copies_reuse_the_pages_of_the_last(client):
    need(platform.libc_ver()[0] == "glibc", "glibc")
    # In a new process, since this one's malloc has long been told to keep more.
    program = """if True:
        import resource, numpy, shmd
        dataset = shmd.CachedDataset([numpy.ones(20_000)] * 64, "/faults", "64MiB")
        for _ in range(6):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            dataset.__getitems__(range(64))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    env = {**os.environ, "SHMD_ADDRESS": client.address}
    assert int(run([sys.executable, "-c", program], env)) < 200, "of 2,500 pages"


def test_unchecked_another_length_is_a_mismatch_and_harms_nothing(client, cached):
    first = cached(["a", "b"])
    assert first[0] == "a"
    for other in ([], ["x", "y", "z"]):
        with pytest.raises(shmd.Mismatch, match=f"dataset of 2, and this dataset has {len(other)}"):
            cached(other, check=False)
    assert (first[1], cached(["x"], version=2)[0]) == ("b", "x")
    assert len(client.cache("images", "64MiB")) == 2
    with pytest.raises(shmd.Mismatch, match=f"`shmd rm /{client.namespace}/images`"):
        cached([], check=False)


def test_bad_arguments_leave_no_cache(client, cached):
    for dataset in (iter([1]), None, torch.utils.data.ChainDataset([])):
        with pytest.raises(shmd.InvalidRequest, match="has __len__ and __getitem__"):
            cached(dataset)
    with pytest.raises(shmd.InvalidRequest, match="transform is a function"):
        cached([1], transform=[augment])
    assert client.list("images") == []


def test_with_room_for_half_it_hits_half_and_workers_warn_once_in_all(client, cached, capfd):
    def show_warnings(worker):
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, *_: os.write(2, f"{text}\n".encode())

    dataset = cached(Images(client, 100), 50 * 64 * 48 * 3, transform=augment)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "worker_init_fn": show_warnings}
    loader = DataLoader(dataset, 10, shuffle=True, **options)
    assert labels_of(loader) == labels_of(loader) == list(range(100))
    assert 47 <= dataset.cache.stats().hits == len(dataset.cache) < 50
    assert capfd.readouterr().err.count("has no room") == 1
