"""shmd's loader copies a batch of hits only once, and gives what torch's gives with no cache."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torch.utils.data._utils.collate import default_collate_fn_map

import shmd
from shmd_client.loader import gathering
from shmd_client.pickling import values


def grid(n):
    return torch.arange(12.0).reshape(3, 4) + n


# Each makes sample n. The first are gathered, and the others left to torch.
GATHERED = [
    grid,
    lambda n: (torch.full((3, 300, 300), n, dtype=torch.int32), n * 10**n),
    lambda n: {"x": grid(n).bfloat16(), "y": [np.full((2, 1), n), n / 2], "path": "p" * n},
    lambda n: [np.array(n > 1), torch.tensor(n), np.float32(n), b"raw", grid(n)[:, 1]],
]
OTHERS = [
    lambda n: grid(n).t(),
    lambda n: np.asfortranarray(grid(n).numpy()),
    lambda n: grid(n).to(torch.float64 if n % 2 else torch.float32),
    lambda n: {"a": grid(n), "b": -grid(n)} if n % 2 else {"b": -grid(n), "a": grid(n)},
    lambda n: (torch.empty(0, 2), n),
    lambda n: n,
]


class Mixed:
    """Four samples of each kind."""

    def __len__(self):
        return 4 * len(GATHERED + OTHERS)

    def __getitem__(self, index):
        return (GATHERED + OTHERS)[index // 4](index % 4)


def described(batch):
    if torch.is_tensor(batch):
        return (
            batch.dtype,
            batch.shape,
            batch.stride(),
            batch.flatten()[::997].tolist(),
            batch.sum(),
        )
    if isinstance(batch, dict):
        return {key: described(value) for key, value in batch.items()}
    return type(batch)(map(described, batch)) if isinstance(batch, list | tuple) else batch


@pytest.fixture
def cached(client, monkeypatch):
    monkeypatch.setenv("SHMD_ADDRESS", client.address)
    return lambda dataset, **options: shmd.CachedDataset(
        dataset, "c", "64MiB", client=client, **options
    )


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_batches_are_those_of_the_plain_loader(client, cached, monkeypatch, workers):
    def counted(*arguments):
        joined = join(*arguments)
        gathered.add(joined is not None)
        return joined

    gathered, join = client.counter("gathered"), gathering._join
    monkeypatch.setattr(gathering, "_join", counted)
    dataset, order = cached(Mixed()), np.arange(len(Mixed())) ^ 1
    expected = list(map(described, DataLoader(Subset(Mixed(), order), 4)))
    for _ in range(3):
        batches = list(shmd.DataLoader(Subset(dataset, order), 4, **workers))
        assert list(map(described, batches)) == expected
        batches[0].zero_()
    assert gathered.add(0) == 2 * len(GATHERED)
    assert dataset.cache.stats().hits == 2 * len(dataset)


def test_the_users_own_code_sees_real_samples(cached, monkeypatch):
    rows = [(grid(n), n) for n in range(2)]
    assert next(iter(shmd.DataLoader(dataset := cached(rows), 2)))[1].tolist() == [0, 1]
    assert next(iter(shmd.DataLoader(dataset, 2, collate_fn=len))) == 2
    assert next(iter(shmd.DataLoader(dataset, None)))[0].shape == (3, 4)
    assert next(iter(shmd.DataLoader(cached(rows, transform=len), 2))).tolist() == [2, 2]
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: len(batch))
    assert next(iter(shmd.DataLoader(dataset, 2)))[0] == 2


def test_samples_that_do_not_go_together_get_torchs_error(cached):
    dataset = cached([(grid(0), 0), (0, grid(1))])
    for _ in range(2):
        with pytest.raises(TypeError, match="expected Tensor as element 1"):
            list(shmd.DataLoader(dataset, 2))


def test_a_batch_that_is_cut_in_mid_copy_is_read_again(daemon, monkeypatch):
    def interrupted(data):
        monkeypatch.undo()
        assert client._link.shrink(0, 1 << 30, 0)
        return values.tail_of(data)

    client, rows = daemon.client(), torch.rand(4, 100_000)
    loader = shmd.DataLoader(shmd.CachedDataset(rows, "c", "64MiB", client=client), 4)
    list(loader)
    monkeypatch.setattr(values, "tail_of", interrupted)
    assert torch.equal(next(iter(loader)), rows)
    assert loader.dataset.cache.stats().hits == 0
