"""A batch's pages are filled again, but never while anyone could see that."""

import multiprocessing
import os

import pytest
import torch
from torch.utils import data

import shmd
from tests.harness.mappings import mapping_of
from tests.harness.waiting import wait_for

MIB = 1 << 20
# Each row is a batch of 2 MiB, filled with its number.
ROWS = torch.arange(40.0)[:, None].expand(-1, MIB // 2)


def number_in(batch):
    lowest, highest = batch.aminmax()
    assert lowest == highest
    return int(lowest)


@pytest.mark.parametrize("collate", [data.default_collate, torch.stack])
def test_a_few_segments_pages_serve_a_whole_epoch(daemon, collate):
    def inode_of(batch):
        with open("/proc/self/maps") as maps:
            start = f"{mapping_of(batch).address:x}-"
            return next(line.split()[4] for line in maps if line.startswith(start))

    loader = shmd.DataLoader(ROWS, num_workers=1, collate_fn=collate, persistent_workers=True)
    for _ in range(2):
        seen = [(number_in(batch), inode_of(batch)) for batch in loader]
        numbers, files = zip(*seen, strict=True)
        assert numbers == tuple(range(40))
        # What the manual says to allow: num_workers * (prefetch_factor + 1) + 1.
        assert len(set(files)) <= 4
        wait_for(lambda: daemon.used() < MIB)


@pytest.mark.parametrize(
    "keep",
    [lambda x: x[0, 5:], torch.Tensor.numpy, torch.from_dlpack, torch.Tensor.untyped_storage],
)
def test_a_batch_that_is_kept_through_any_view_never_changes(some_daemon, keep):
    loader = shmd.DataLoader(ROWS, num_workers=1)
    kept = {number: keep(batch) for number, batch in enumerate(loader) if number % 7 == 0}
    for number, view in kept.items():
        is_storage = isinstance(view, torch.UntypedStorage)
        assert (
            number_in(torch.empty(0).set_(view) if is_storage else torch.as_tensor(view)) == number
        )


def test_a_batch_that_was_passed_on_never_changes(client, some_daemon):
    queue = client.queue("batches")
    for number, batch in enumerate(shmd.DataLoader(ROWS, num_workers=1)):
        if number % 7 == 0:
            queue.put(batch)
    assert [number_in(queue.get()) for _ in range(6)] == list(range(0, 40, 7))


def fork_a_reader(batch, expected):
    """Returns a function that says whether the child, by then, still sees `expected`."""
    ours, theirs = multiprocessing.Pipe()
    if (child := os.fork()) == 0:
        theirs.poll(60)
        os._exit(int(not (batch.numpy() == expected).all()))

    def check():
        ours.send(None)
        return os.waitpid(child, 0)[1] == 0

    return check


def test_a_batch_that_a_forked_child_has_never_changes(some_daemon):
    for number, batch in enumerate(shmd.DataLoader(ROWS, num_workers=1)):
        if number == 10:
            is_intact = fork_a_reader(batch, 10)
    assert is_intact()


@pytest.mark.parametrize("how", ["keeps", "passes on", "forks"])
@pytest.mark.parametrize("number", [0, 10])
def test_a_batch_that_the_collate_fn_holds_on_to_never_changes(client, some_daemon, how, number):
    queue, checks = client.queue("batches"), []

    def collate(samples):
        batch = data.default_collate(samples)
        if samples[0][0] == number and how == "keeps":
            checks.append(lambda: number_in(batch) == number)
        elif samples[0][0] == number and how == "forks":
            checks.append(fork_a_reader(batch, number))
        elif samples[0][0] == number:
            queue.put(mapping_of(batch))
            checks.append(lambda: queue.get().whole().view("f4")[0] == number)
        return batch, samples[0][0] == 39 and bool(checks[0]())

    loader = shmd.DataLoader(ROWS, num_workers=1, collate_fn=collate)
    seen = [(number_in(batch), bool(intact)) for batch, intact in loader]
    assert seen == [(number, number == 39) for number in range(40)]


@pytest.mark.parametrize("prefetch", [1, 2, 5])
def test_batches_of_any_size_and_errors_may_follow_each_other(daemon, prefetch):
    lengths = [MIB // 2] * 9 + [1] + [MIB // 2] * 7 + [-1] + [MIB // 2, MIB, 2 * MIB] * 4

    def collate(index):
        return torch.full((lengths[index % len(lengths)],), float(index))

    options = {"num_workers": 2, "prefetch_factor": prefetch, "persistent_workers": True}
    loader = shmd.DataLoader(range(3 * len(lengths)), None, collate_fn=collate, **options)
    batches = iter(loader)
    for index, length in enumerate(3 * lengths):
        if length < 0:
            with pytest.raises(RuntimeError, match="negative"):
                next(batches)
        else:
            assert torch.equal(next(batches), collate(index))
    wait_for(lambda: daemon.used() < MIB)


def test_persistent_workers_hold_nothing_once_their_streams_have_ended(daemon):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(ROWS[: 10 + 10 * data.get_worker_info().id])

    loader = shmd.DataLoader(Stream(), num_workers=2, prefetch_factor=4, persistent_workers=True)
    for _ in range(2):
        assert sorted(map(number_in, loader)) == sorted([*range(10), *range(20)])
        wait_for(lambda: daemon.used() < MIB)
