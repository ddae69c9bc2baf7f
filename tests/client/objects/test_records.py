import collections.abc
import copy
import itertools
import pickle
import threading
import warnings

import numpy as np
import pytest
import torch

import shmd
from tests.harness.memory import memory_of
from tests.harness.rank import context

MIB = 1 << 20


def test_it_is_a_sequence(client):
    items = [{"n": n} for n in range(10)]
    records = client.records("r", lambda: iter(items))
    assert isinstance(records, collections.abc.Sequence)
    assert (len(records), list(records), list(reversed(records))) == (10, items, items[::-1])
    for index in (0, -1, -10, True, np.int64(3), torch.tensor(4), slice(2, 7, 2), slice(9, 0, -4)):
        assert records[index] == items[index]
    assert (records[20:], records.index({"n": 4}), {"n": 11} in records) == ([], 4, False)
    for index in (10, -11, 2**70, torch.tensor(10)):
        with pytest.raises(IndexError, match="has 10 records"):
            records[index]
    for index in ("a", 1.0, (1, 2), None, [1]):
        with pytest.raises(TypeError, match="an int or a slice"):
            records[index]
    assert list(client.records("none", list)) == []


def test_each_read_is_a_private_ordinary_copy_of_the_item_as_it_was_yielded(client):
    def build():
        tensor, array = torch.zeros(3), np.zeros(3)
        for _ in range(2):
            frozen = array.view()
            frozen.flags.writeable = False
            yield {"t": tensor, "a": frozen}
            tensor += 1
            array += 1

    records = client.records("r", build)
    item = records[0]
    item["t"].resize_(100).fill_(9).share_memory_()
    item["a"] += 9
    assert [(r["t"].tolist(), r["a"].tolist()) for r in records] == [([n] * 3,) * 2 for n in (0, 1)]


def test_no_item_refers_to_an_earlier_one(client):
    word, tensor = "shared by all", torch.ones(2)
    items = [
        [word, word],
        {word: tensor},
        [word],
        [word, *map(str, range(999))],
        (word, tensor),
    ] * 2
    assert repr(list(client.records("mixed", lambda: items))) == repr(items)


def test_large_tensors_and_arrays_of_any_order(client):
    data = torch.rand(300, 200)
    items = [data, data.t(), data.numpy(), data.numpy().T, data.numpy()[::-1]]
    for item, record in zip(items, client.records("r", lambda: items), strict=True):
        assert np.array_equal(item, record)


def test_a_view_stores_only_its_elements(daemon):
    matrix = torch.arange(250_000.0).reshape(500, 500)

    def build():
        return ((matrix[n], matrix[n, :9], matrix[:, n], matrix.numpy()[:, n]) for n in range(100))

    records = daemon.client().records("r", build)
    assert daemon.used() < MIB
    assert records[7][2].tolist() == records[7][3].tolist() == matrix[:, 7].tolist()


def test_a_map_style_dataset_is_read_up_to_its_length(client):
    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index * index

    assert list(client.records("r", Squares)) == [0, 1, 4, 9]


def test_records_cross_multiprocessing_by_reference_and_pickle_by_value(daemon):
    records = daemon.client().records("r", lambda: ["x" * 1000] * 1000)
    code = "assert len(records[999]) == 1000; import shmd; assert not shmd.private_bytes(records)"
    child = context.Process(target=exec, args=(code, {"records": records}))
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert copy.deepcopy(records) is records
    stored = pickle.dumps(records)
    del records, child
    daemon.wait_until_empty()
    assert pickle.loads(stored)[999] == "x" * 1000


def test_eight_ranks_of_four_workers_read_one_copy_and_do_not_grow(daemon, rank):
    count = 80_000

    def open_records(me):
        items = ({"n": n, "path": f"{n:0200}"} for n in range(count))
        me.records = me.client.records("r", lambda: items)
        # Mapped here too, or a page that one worker alone has read would count as its own.
        me.records._block.max()

    def read_with_workers(me):
        class Scan(torch.utils.data.IterableDataset):
            def __iter__(self):
                mine = range(torch.utils.data.get_worker_info().id, count, 4)
                before = memory_of()["Private_Dirty"]
                right = all(me.records[n]["n"] == n for n in mine)
                yield right, memory_of()["Private_Dirty"] - before

        options = {"batch_size": None, "num_workers": 4, "multiprocessing_context": "fork"}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # more workers than cores
            return list(torch.utils.data.DataLoader(Scan(), **options))

    ranks = [rank().start(open_records).start(read_with_workers) for _ in range(8)]
    workers = [worker for each in ranks for worker in each.result() or each.result()]
    assert [right for right, _ in workers] == [True] * 32
    assert max(grown for _, grown in workers) < 2 * MIB
    assert [len(info.holders) for info in daemon.client().list()] == [8]


def test_a_long_stream_is_never_in_memory_twice(rank):
    def build_and_check(me):
        me.client.records("warm", lambda: [np.ones(3)])
        before = memory_of()["Rss"]
        records = me.client.records("r", lambda: (np.full(100_001, n) for n in range(320)))
        with open("/proc/self/status") as status:
            peak = int(status.read().split("VmHWM:")[1].split()[0]) << 10
        assert all((record == n).all() for n, record in enumerate(records))
        return (peak - before) / (320 * 800_008)

    assert 1 <= rank().run(build_and_check) < 1.3


def test_a_stream_that_fails_or_never_ends_leaves_nothing(start_daemon):
    daemon = start_daemon("--capacity", "8MiB")
    failures = [
        (lambda: (1 / n for n in (1, 0)), ZeroDivisionError, "division"),
        (lambda: [1, {"f": threading.Lock()}], shmd.InvalidRequest, r"Item 1 of .* obj\['f'\]"),
        (lambda: None, shmd.InvalidRequest, "must return an iterable"),
        (lambda: [bytes(MIB)] * 9, shmd.OutOfMemory, '"/default/r" needs 9.0 MiB'),
        (lambda: itertools.repeat(bytes(MIB)), shmd.OutOfMemory, "its first 15 records"),
    ]
    for build, kind, words in failures:
        with pytest.raises(kind, match=words):
            daemon.client().records("r", build, keep="forever")
        assert daemon.client().list() == []


def test_a_dataset_that_raises_stop_iteration_is_not_cut_short_in_silence(client):
    class Faulty(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return next(n for n in range(3) if n == index)

    with pytest.raises(RuntimeError, match="StopIteration"):
        client.records("x", Faulty)
