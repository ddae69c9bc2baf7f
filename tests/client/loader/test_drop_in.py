"""The same program gives the same results with either DataLoader."""

import collections
import inspect
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import shmd

pytestmark = [
    pytest.mark.usefixtures("some_daemon"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

LARGE = 200_000
Pair = collections.namedtuple("Pair", "left right")


class Noisy(data.Dataset):
    """Shows every generator that a worker seeds, and which worker made each sample."""

    def __len__(self):
        return 13

    def __getitem__(self, index):
        worker = data.get_worker_info()
        return {
            "index": int(index),
            "large": torch.rand(LARGE),
            "numpy": np.random.rand(3),
            "python": Pair(random.random(), str(index)),
            "worker": [worker.id, worker.seed] if worker else [-1, -1],
        }


class Uneven(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return (torch.rand(LARGE) + worker.id for _ in range(3 + 4 * worker.id))


class Calls(data.Dataset):
    def __init__(self, function, length=6):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def forking_loader(*arguments, **options):
    """torch's loader takes a lambda only by forking, which Python 3.14 no longer does unasked."""
    return data.DataLoader(*arguments, multiprocessing_context="fork", **options)


def pad(samples):
    rows = [sample["large"][: 1000 * sample["index"] + 150_000] for sample in samples]
    return torch.nn.utils.rnn.pad_sequence(rows), data.default_collate(samples)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        assert ours == theirs


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Noisy, {"batch_size": 4, "shuffle": True}),
        (Noisy, {"batch_size": 4, "shuffle": True, "persistent_workers": True, "drop_last": True}),
        (Noisy, {"batch_size": None, "prefetch_factor": 5, "sampler": torch.tensor([3, 1, 2])}),
        (Noisy, {"batch_sampler": [[5], [1, 2, 3], [0, 0]], "worker_init_fn": np.random.seed}),
        (Noisy, {"batch_size": 3, "collate_fn": pad, "num_workers": 3}),
        (Noisy, {"batch_size": 3, "collate_fn": list}),
        (Noisy, {"batch_size": 3, "shuffle": True, "num_workers": 0}),
        (Uneven, {"batch_size": 2}),
        (Uneven, {"batch_size": 2, "persistent_workers": True, "drop_last": True}),
    ],
)
def test_order_seeding_and_values_are_torchs(dataset, options):
    def run(kind):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(1)
        loader = kind(dataset(), **{"num_workers": 2, **options})
        return list(loader), list(loader), torch.rand(1)

    assert_same(run(shmd.DataLoader), run(data.DataLoader))


@pytest.mark.parametrize(
    "sample",
    [
        lambda i: torch.rand(3, 333, 333),
        lambda i: np.random.randint(0, 255, 1_100_001, np.uint8),
        lambda i: torch.rand(600, 600).t() if i == 2 else torch.rand(600, 600),
        lambda i: torch.rand(300_000, dtype=torch.float64 if i == 2 else torch.float32),
        lambda i: (torch.conj if i == 2 else torch.clone)(torch.rand(300_000, dtype=torch.cfloat)),
    ],
)
def test_batches_of_several_megabytes_are_torchs(sample):
    def run(kind):
        return list(kind(Calls(sample, 12), 4, num_workers=1, generator=torch.Generator()))

    assert_same(run(shmd.DataLoader), run(forking_loader))


@pytest.mark.parametrize("length", [10, LARGE])
def test_masking_labels_that_were_made_from_the_inputs_array_leaves_the_inputs(length):
    def sample(index):
        tokens = data.default_collate([torch.arange(length)]).numpy()
        return {"inputs": tokens, "labels": tokens}

    def run(kind):
        (batch,) = kind(Calls(sample, 1), None, num_workers=1)
        batch["labels"][:, :5] = -100
        return batch

    assert_same(run(shmd.DataLoader), run(forking_loader))


def test_it_is_a_dataloader_with_torchs_arguments():
    loader = shmd.DataLoader(range(5), 2, num_workers=1)
    assert isinstance(loader, data.DataLoader) and len(list(loader)) == len(loader) == 3
    assert inspect.signature(shmd.DataLoader) == inspect.signature(data.DataLoader)
    assert loader.multiprocessing_context == shmd.loader_context()


def test_out_of_order_a_slow_batch_holds_up_no_other(client):
    gate = client.acquire("gate", 1)

    def sample(index):
        while index == 0 and not gate:
            time.sleep(0.005)
        return index

    batches = iter(shmd.DataLoader(Calls(sample), None, num_workers=2, in_order=False, timeout=20))
    assert [next(batches), next(batches)] == [1, 3]
    gate += 1
    assert sorted(batches) == [0, 2, 4, 5]


def test_a_samples_exception_arrives_in_its_place_and_the_epoch_goes_on():
    batches = iter(shmd.DataLoader(Calls(lambda i: 6 // (i - 1), 4), None, num_workers=2))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError, match=r"(?s)in DataLoader worker process 1.*6 // "):
        next(batches)
    assert list(batches) == [6, 3]


@pytest.mark.parametrize("length", [2, LARGE, 4 * LARGE])
def test_samples_of_unequal_size_raise(length):
    with pytest.raises(RuntimeError, match=r"equal size|not resizable"):
        list(shmd.DataLoader(Calls(lambda i: torch.zeros(length - i % 2)), 2, num_workers=1))


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (threading.Lock, TypeError, "cannot pickle"),
        (lambda: torch.ones(1, requires_grad=True) * 2, RuntimeError, "non-leaf"),
        (Unloadable, ValueError, "not a number"),
    ],
)
def test_a_batch_that_cannot_travel_raises_and_the_epoch_goes_on(make, error, message):
    batches = iter(shmd.DataLoader(Calls(lambda i: i or make(), 3), None, num_workers=1))
    with pytest.raises(error, match=message):
        next(batches)
    assert list(batches) == [1, 2]


def test_a_timeout_is_torchs(client):
    gate = client.acquire("gate", 1)

    def sample(index):
        while not gate:
            time.sleep(0.005)
        return index

    batches = iter(shmd.DataLoader(Calls(sample, 2), None, num_workers=1, timeout=0.3))
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.3 seconds"):
        next(batches)
    gate += 1


def test_large_tasks_and_large_results_do_not_deadlock():
    indices = [list(range(start, start + 400_000)) for start in range(6)]
    loader = shmd.DataLoader(
        range(10**6), batch_sampler=indices, collate_fn=list, num_workers=1, prefetch_factor=4
    )
    assert list(loader) == indices


class Pinnable:
    def __init__(self, samples):
        self.tensor, self.pinned_by = data.default_collate(samples), None

    def pin_memory(self):
        self.pinned_by = threading.current_thread()
        return self


@pytest.mark.parametrize("persistent", [False, True])
def test_pin_memory_runs_in_torchs_thread_which_ends_promptly(monkeypatch, persistent):
    if not torch.accelerator.is_available():
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
        # What torch 2.6 asks instead.
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    # Without a wake-up, the thread would sit out this wait.
    monkeypatch.setattr(data._utils.pin_memory, "MP_STATUS_CHECK_INTERVAL", 1000)
    threads = torch.get_num_threads()
    dataset = Calls(lambda i: torch.full((LARGE,), i))
    options = {"pin_memory": True, "persistent_workers": persistent}
    loader = shmd.DataLoader(dataset, 2, num_workers=2, collate_fn=Pinnable, **options)
    batches = list(loader) + list(loader)
    del loader
    torch.set_num_threads(threads)
    assert [batch.tensor[:, -1].tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5]] * 2
    assert not any(batch.pinned_by.is_alive() for batch in batches)
