"""A CachedDataset gives what its dataset would, through edits of its code, values and files."""

import copy
import os
import random
import types
import warnings

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.utils.data import DataLoader

import shmd
from shmd_client.inputs import folders
from tests.client.inputs import cells
from tests.harness.waiting import wait_for

LENGTH = 70
# The ways to get sample `i`'s number. All but the first read it from a file.
SOURCES = {
    "memory": "self.rows[i]",
    "python": "int(self.paths[i].read_text())",
    "rust, listed": "load_file(os.path.join(self.root, self.names[i][0]))['a'][0]",
    "rust, in a frame": "load_file(self.frame.iloc[i].path)['a'][0]",
    "rust, computed": "load_file(f'{self.root}/{i}.safetensors')['a'][0]",
    "one file": "np.load(self.root + '/all.npy')[i]",
    "mapped": "self.mapped[i]",
    "lazy": "self.lazy()[i]",
    "lazy shards": "self.shard(i // 10)[i % 10]",
}
OWN = {
    "memory": "self.rows = list(rows)",
    "python": "self.paths = [Path(root, f'{i}.txt') for i in range(70)]",
    "rust, listed": "self.names = [(f'{i}.safetensors', 0) for i in range(70)]",
    "rust, in a frame": "import pandas; self.frame = pandas.DataFrame("
    "{'path': [f'{root}/{i}.safetensors' for i in range(70)], 'n': 1})",
    "mapped": "self.mapped = np.load(root + '/all.npy', mmap_mode='r')",
}
CELL = """
from safetensors.numpy import load_file
OFFSET = {offset}
def decode(number): return int(number) * {factor} + OFFSET
class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.root, self.shift, self.all, self.shards, self.reads = root, {shift}, None, {{}}, 0
        {own}
    def __len__(self): return {length}
    def lazy(self):
        if self.all is None:
            self.all = np.load(self.root + '/all.npy')
        return self.all
    def shard(self, n):
        if n not in self.shards:
            self.shards[n] = np.load(f'{{self.root}}/shard{{n}}.npy')
        return self.shards[n]
    def __getitem__(self, i):
        self.reads += 1
        return decode({source}) + (self.shift if i == 41 else 0)
dataset = {wrapper}
"""
WRAPPERS = [
    "Samples()",
    "torch.utils.data.Subset(Samples(), [i for i in range(70) if i != {left_out}])",
    "torch.utils.data.ConcatDataset([[1, 2], Samples()])",
]


def write_files(folder, rows, changed):
    def write(name, content):
        (folder / f"{name}.new").write_bytes(content)
        (folder / f"{name}.new").replace(folder / name)

    for i in changed:
        write(f"{i}.txt", b"%d" % rows[i])
        write(f"{i}.safetensors", safetensors.numpy.save({"a": np.array([rows[i]])}))
        np.save(folder / f"shard{i // 10}.npy", rows[i // 10 * 10 :][:10])
    np.save(folder / "all.npy", rows)


def epoch(me, name, source, variables):
    """The cached samples, the plain ones, and how many the cache had to read."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", shmd.StaleWarning)
        dataset = cells.run_cell(source, **variables)["dataset"]
        me.cached = cached = shmd.CachedDataset(dataset, name, "4MiB", keep=60)
        before = cached.cache.stats().misses
        samples = [int(sample) for batch in DataLoader(cached, 16) for sample in batch]
    plain = cells.run_cell(source, **variables)["dataset"]
    return samples, [plain[i] for i in range(len(plain))], cached.cache.stats().misses - before


@pytest.mark.parametrize("way", SOURCES)
def test_generated_datasets_under_edits(client, rank, tmp_path, way):
    chance, rows = random.Random(way), list(range(LENGTH))
    processes, name = [rank(client), rank(client)], f"/{client.namespace}/d"
    write_files(tmp_path, rows, range(LENGTH))
    knobs = {"offset": 0, "factor": 1, "shift": 0, "left_out": 5}

    def misses(wrapper):
        text = {"own": OWN.get(way, "pass"), "source": SOURCES[way], "length": LENGTH}
        source = CELL.format(wrapper=wrapper.format(**knobs), **text, **knobs)
        processes.reverse()
        cached, plain, count = processes[0].run(
            epoch, name, source, {"root": str(tmp_path), "rows": rows}
        )
        assert cached == plain
        return count

    for wrapper in WRAPPERS:
        misses(wrapper)
        assert misses(wrapper) == 0
        for edit in chance.sample([*knobs, "file", "file"], 6):
            if edit == "file":
                rows[index := chance.randrange(10, LENGTH)] += 1000
                write_files(tmp_path, rows, [index])
            else:
                knobs[edit] += 1
            count = misses(wrapper)
            if edit == "file" and way in ("python", "rust, listed", "rust, in a frame"):
                assert count <= 1, "only the sample whose file has changed is read again"
        assert misses(wrapper) == 0
    client.remove(name)


def cached(client, body, setup="pass", **options):
    source = f"""
        class Samples:
            def __init__(self): {setup}
            def __len__(self): return 40
            def __getitem__(self, i): {body}
    """
    return shmd.CachedDataset(
        cells.run_cell(source)["Samples"](), "d", "1MiB", client=client, **options
    )


@pytest.mark.parametrize(
    ("body", "setup", "cause"),
    [
        ("return i if torch.rand(()) < 2 else -i", "pass", "torch's global"),
        ("return i if random.random() < 2 else -i", "pass", "Python's global"),
        ("return i if np.random.rand() < 2 else -i", "pass", "NumPy's global"),
        ("return self.rng.random() < 2", "self.rng = np.random.default_rng(0)", "`dataset.rng`"),
        ("return self.rng.random()", "self.rng = random.SystemRandom()", "two different samples"),
        ("return os.urandom(8)", "pass", "two different samples for index 0"),
        ("self.n += 1; return self.n", "self.n = 0", "two different samples"),
        ("return i % 13 and np.random.default_rng().integers(2)", "pass", "two different samples"),
    ],
)
def test_a_random_dataset_is_refused_with_the_line_that_mends_it(client, body, setup, cause):
    with pytest.raises(shmd.InvalidRequest, match=rf"(?s){cause}.*transform=augment\)"):
        cached(client, body, setup)
    assert client.list("d") == []
    unchecked = cached(client, body, setup, check=False)
    assert unchecked[1] == unchecked[1]


@pytest.mark.parametrize(
    "source", ["random", "self.own[0]", "self.own[1]"], ids=["global", "Python's", "NumPy's"]
)
def test_one_that_is_random_at_few_indices_is_refused_when_it_comes_to_them(client, source):
    setup = "self.own = random.Random(0), np.random.default_rng(0)"
    dataset = cached(client, f"return ({source}.random() if i == 5 else i), 'label'", setup)
    with pytest.raises(shmd.InvalidRequest, match=r"transform=lambda s: \(augment\(s\[0\]\)"):
        list(dataset)
    assert 5 not in dataset.cache


@pytest.mark.parametrize(
    "body",
    [
        "torch.manual_seed(i); return torch.rand(()).item()",
        "np.random.seed(i); random.seed(i); return np.random.rand() + random.random()",
        "return np.random.default_rng(i).random()",
    ],
)
def test_one_that_seeds_itself_is_cached_and_opening_it_leaves_the_generators_alone(client, body):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    dataset = cached(client, body)
    assert states() == before
    assert [dataset[i] for i in range(40)] == [dataset.dataset[i] for i in range(40)]


def test_a_source_that_nobody_can_watch_is_caught_by_reading_a_few_samples_again(client):
    table = client.acquire_array("table", 1)
    body = "import shmd; return float(shmd.Client(self.at).attach_array(self.name)[0])"
    setup = f"self.at, self.name = {client.address!r}, '/{client.namespace}/table'"
    assert cached(client, body, setup)[7] == 0
    table[0] = 1
    with pytest.warns(shmd.StaleWarning, match="sample 0 has changed"):
        assert cached(client, body, setup)[7] == 1


HANDLES = """
opened = functools.cache(lambda: open(path, "rb", 0))
class Samples:
    shared = None
    def __init__(self):
        self.own, self.many, self.local = None, [None] * 20_000, threading.local()
        self.recent = collections.OrderedDict()
        self.shards = [types.SimpleNamespace(file=None) for _ in range(300)]
    def __len__(self): return 40
    def __getitem__(self, i):
        fresh = functools.partial(open, path, "rb", 0)
        self.own, self.many[5] = self.own or fresh(), self.many[5] or fresh()
        Samples.shared = Samples.shared or fresh()
        self.shards[-1].file = self.shards[-1].file or fresh()
        for place in (vars(self.local), self.recent):
            place["file"] = place.get("file") or fresh()
        files = self.own, self.many[5], self.shared, self.shards[-1].file, opened()
        if torch.utils.data.get_worker_info():
            return [file.read(1)[0] for file in (*files, self.local.file, self.recent["file"])]
"""


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_file_that_is_opened_at_first_use_is_still_opened_in_each_worker(client, tmp_path):
    (path := tmp_path / "rows").write_bytes(bytes(range(40)))
    plain = cells.run_cell(HANDLES, path=path)["Samples"]()
    dataset = shmd.CachedDataset(plain, "d", "1MiB", client=client)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
    assert list(loader) == [[i // 2] * 7 for i in range(40)], "each worker has its own position"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("also", ["", "self.memo[i] = i; "])
def test_one_that_keeps_track_of_its_place_in_a_file_is_not_put_out_of_step(client, tmp_path, also):
    (tmp_path / "rows").write_bytes(bytes(range(40)))
    body = f"{also}i == self.at or self.f.seek(i); self.at = i + 1; return self.f.read(1)[0]"
    dataset = cached(
        client, body, f"self.f, self.at, self.memo = open('{tmp_path}/rows', 'rb'), 0, {{}}"
    )
    assert [dataset[i] for i in range(40)] == list(range(40))


@pytest.mark.parametrize(
    ("generator", "cause"),
    [
        ("np.random.default_rng(0)", "`dataset.rng`"),
        ("random.SystemRandom()", "two different samples for index 'a'"),
    ],
)
def test_one_that_cannot_be_examined_is_refused_at_its_first_random_sample(
    client, generator, cause
):
    setup = f"self.rng, self.rows = {generator}, dict(a=1)"
    dataset = cached(client, "return self.rows[i] + self.rng.random()", setup)
    with pytest.raises(shmd.InvalidRequest, match=cause):
        dataset["a"]


def test_a_generator_from_a_worker_init_fn_is_not_frozen(client):
    def seed(worker):
        torch.utils.data.get_worker_info().dataset.rng = np.random.default_rng()

    dataset = cached(client, "return self.rng.random() if self.rng else 0.0", "self.rng = None")
    options = {"worker_init_fn": seed, "multiprocessing_context": "fork"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", shmd.CacheFullWarning)
        loader = DataLoader(dataset, 40, num_workers=1, **options)
        assert len({*next(iter(loader)).tolist(), *next(iter(loader)).tolist()}) == 80


EDITED = """
import multiprocessing, pandas
class Samples:
    def __init__(self):
        self.order, self.rows = list(range(20_000)), [{"y": i} for i in range(300)]
        self.array, self.tensor, self.mean = np.arange(300), torch.arange(300), torch.zeros(3)
        self.frame, self.args = pandas.DataFrame({"y": range(300)}), argparse.Namespace(size=1)
        self.steps, self.epoch = [torch.nn.Hardtanh(0, 1000)], multiprocessing.Value("i", 0)
        self.scale = 1
    def __len__(self): return 300
    def __getitem__(self, i):
        numbers = self.order[i], self.rows[i]["y"], self.array[i], self.tensor[i], self.mean[0]
        numbers += self.frame.y[i], self.args.size, self.epoch.value, self.scale
        return [*map(int, numbers), int(self.steps[0](torch.tensor(float(i))))]
"""


@pytest.mark.filterwarnings("ignore::shmd.StaleWarning")
def test_an_edit_in_place_between_epochs_gives_new_samples(client):
    scope = cells.run_cell(EDITED)
    scope["d"] = dataset = shmd.CachedDataset(scope["Samples"](), "d", "1MiB", client=client)
    for edit in [
        "pass",
        "random.shuffle(d.order)",
        "d.rows[5]['y'] = -1",
        "d.array[5] = -1",
        "d.tensor[5] = -1",
        "d.mean += 1",
        "d.frame.loc[5, 'y'] = -1",
        "d.frame['y'] = 0",
        "d.args.size = 2",
        "d.steps[0].max_val = 4",
        "d.epoch.value = 1",
        "d.scale = 2",
        *["d.tensor = d.tensor.clone()"] * 5,
        "d.tensor = d.tensor + 1",
        "d.dataset = Samples()",
    ]:
        exec(edit, scope)
        assert len(dataset) == 300
        assert [dataset[i] for i in range(8)] == [dataset.dataset[i] for i in range(8)], edit
        assert edit != "d.scale = 2" or dataset.dataset.scale == 2
    # A Subset never asks for the length, so a new worker must look for itself.
    dataset.array[5] = -2
    part = torch.utils.data.Subset(dataset, [5])
    loader = DataLoader(part, None, num_workers=1, multiprocessing_context="fork")
    assert list(loader) == [dataset.dataset[5]]
    # shmd's loader looks before it forks, so the new cache outlives the workers.
    loader = shmd.DataLoader(part, None, num_workers=1, multiprocessing_context="fork")
    assert [*loader, *loader] == [dataset.dataset[5]] * 2
    assert dataset.cache.stats().hits >= 1 and 5 in dataset.cache


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        ("{i:04}", "pass"),
        ("{self.kinds[i]}_{self.ids[i]}", "self.kinds, self.ids = [*'ab'] * 20, np.arange(40) * 7"),
        ("im{self.frame.id[i]}", "self.frame = pandas.DataFrame({'y': 1, 'id': range(50, 90)})"),
    ],
)
def test_a_file_that_c_code_reads_by_a_computed_path_is_checked_among_any_number(
    client, tmp_path, monkeypatch, name, setup
):
    monkeypatch.setattr(folders, "MAX_FILES", 5)
    path = f"f'{{self.root}}/{name}.st'"
    body = f"return {path} if self.naming else int(self.load({path})['a'][0])"
    setup = (
        "import pandas, safetensors.numpy; self.load = safetensors.numpy.load_file; "
        f"self.root, self.naming = '{tmp_path}', NAMING; {setup}"
    )
    paths = cached(client, body, setup.replace("NAMING", "True"), check=False, version=1).dataset
    for i in range(40):
        safetensors.numpy.save_file({"a": np.array([i])}, paths[i])
    setup, rows = setup.replace("NAMING", "False"), list(range(40))
    for edited in (None, 7, 8, 9, 10, 11, 12):  # more than the record has
        if edited:
            rows[edited] += 100
            safetensors.numpy.save_file({"a": np.array([rows[edited]])}, paths[edited])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", shmd.StaleWarning)
            dataset = cached(client, body, setup)
            assert [dataset[i] for i in range(40)] == rows


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_open_archive_of_arrays_is_cached(client, tmp_path):
    np.savez(tmp_path / "a.npz", *range(40))
    dataset = cached(client, "return self.z[f'arr_{i}']", f"self.z = np.load('{tmp_path}/a.npz')")
    assert [dataset[7], dataset[7], dataset.cache.stats().hits] == [7, 7, 1]


def test_what_a_worker_init_fn_opens_does_not_split_the_cache(client):
    def connect(worker):
        torch.utils.data.get_worker_info().dataset.dataset.rows = range(40)

    dataset = cached(client, "return self.rows[i]", "self.rows = None")
    options = {"worker_init_fn": connect, "multiprocessing_context": "fork"}
    for _ in range(2):
        assert list(map(int, DataLoader(dataset, None, num_workers=1, **options))) == [*range(40)]
    assert dataset.cache.stats().hits == 40


@pytest.mark.filterwarnings("ignore::shmd.StaleWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_an_attribute_that_is_set_between_epochs_gives_new_samples(client, workers):
    dataset = cached(client, "return i * self.size", "self.size = 1")
    loader = DataLoader(
        dataset, 40, num_workers=workers, multiprocessing_context=(workers and "fork") or None
    )
    for size in (1, 1, 2, 2):
        dataset.dataset.size = size
        assert next(iter(loader)).tolist() == [i * size for i in range(40)]
    assert dataset.cache.stats().hits == 40
    twin = copy.deepcopy(dataset)
    twin.dataset.size = 3
    assert (twin[1], dataset[1]) == (3, 2)


@pytest.mark.filterwarnings("ignore::shmd.StaleWarning")
def test_a_counter_beside_a_setting_does_not_have_the_dataset_examined_at_each_read(client):
    settings, reads = {"size": 1, "step": 0, "loss": np.zeros(1)}, client.counter("reads")

    class Scaled:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            reads.add()
            return index * settings["size"]

    dataset = shmd.CachedDataset(Scaled(), "d", "1MiB", client=client)
    for settings["step"] in range(100):
        settings["loss"] += 1
        assert dataset[1] == 1
    assert reads.add(0) < 50
    settings["size"] = 2
    assert dataset[1] == 2


@pytest.mark.filterwarnings("ignore::shmd.StaleWarning")
def test_the_caches_that_a_notebook_replaces_do_not_pile_up(client):
    for size in range(5):
        dataset = cached(client, f"return {size}", keep=600)
        assert dataset[0] == size
    wait_for(lambda: len(client.list("d")) == 1)
    client.remove("d")


def test_a_samples_file_is_looked_at_once_for_each_opening_and_all_its_workers(
    client, rank, tmp_path
):
    for i in range(40):
        (tmp_path / str(i)).write_text("a")
    body, setup = "return Path(self.root, str(i)).read_text()", f"self.root = '{tmp_path}'"
    dataset = cached(client, body, setup)
    assert dataset[7] == dataset[8] == "a"
    later = cached(client, body, setup)
    assert later[7] == "a"
    for i in (7, 8):
        cells.replace(tmp_path / str(i), b"b")
    assert rank(client).run(lambda me: (later[7], later[8])) == ("a", "b")
    os.unlink(tmp_path / "7")
    assert cached(client, body, setup)[7] == "a", "a file that has gone is no change"


def test_a_dataset_that_opens_many_files_for_a_batch_is_asked_for_one_sample_at_a_time(
    client, tmp_path
):
    class Batched:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return (tmp_path / str(index)).read_text()

        def __getitems__(self, indices):
            return list(map(self.__getitem__, indices))

    for i in range(40):
        (tmp_path / str(i)).write_text("a")
    open_it = types.MethodType(shmd.CachedDataset, Batched())
    assert open_it("d", "1MiB", client=client).__getitems__(range(40)) == ["a"] * 40
    cells.replace(tmp_path / "7", b"b")
    dataset = open_it("d", "1MiB", client=client)
    with pytest.warns(shmd.StaleWarning, match="/7' has changed"):
        assert "".join(dataset.__getitems__(range(40))) == "a" * 7 + "b" + "a" * 32
    assert dataset.cache.stats().misses == 41
