"""`load` notices the files that its build read, by whatever means, and no others."""

import codecs
import io
import os
import pickle
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.numpy
import torch

import shmd
from tests.client.inputs import cells
from tests.harness.waiting import wait_for


def as_torch(value):
    torch.save(torch.tensor([value]), buffer := io.BytesIO())
    return buffer.getvalue()


def as_parquet(value):
    pyarrow.parquet.write_table(pa.table({"a": [value]}), buffer := io.BytesIO())
    return buffer.getvalue()


def as_text(value):
    return b"%d" % value


def as_safetensors(value):
    return safetensors.numpy.save({"a": np.array([value])})


SAFE = "from safetensors.numpy import load_file\n"
# The file's name in the folder, its content for a value, and the cell that reads it.
READERS = {
    "open": ("f", as_text, "make = lambda: open(path).read()"),
    "hidden path": ("f", as_text, "make = lambda: Path(bytes.fromhex(hexed).decode()).read_text()"),
    "torch": ("f.pt", as_torch, "make = lambda: torch.load(path).item()"),
    "rust": ("f.safetensors", as_safetensors, SAFE + "make = lambda: load_file(path)['a'][0]"),
    "rust in a folder": (
        "a/b/f.safetensors",
        as_safetensors,
        SAFE + "make = lambda: load_file(f'{folder}/a/b/f.safetensors')['a'][0]",
    ),
    "rust, relative": (
        "f1.safetensors",
        as_safetensors,
        SAFE + "os.chdir(folder); n = 1\nmake = lambda: load_file(f'f{n}.safetensors')['a'][0]",
    ),
    "mapped, hidden path": (
        "f",
        as_text,
        "make = lambda: torch.from_file(bytes.fromhex(hexed).decode(), size=1, dtype=torch.uint8)",
    ),
    "rust, asked about": (
        "f.safetensors",
        as_safetensors,
        SAFE + "def make():\n path = bytes.fromhex(hexed).decode()\n"
        " return os.path.isfile(path) and load_file(path)['a'][0]",
    ),
    "rust, from a configuration": (
        "f.safetensors",
        as_safetensors,
        SAFE + "config = Path(folder + '.d/c.json')\nif not config.exists():\n"
        " config.parent.mkdir(); config.write_text(json.dumps({'weights': path}))\n"
        "make = lambda: load_file(json.loads(config.read_text())['weights'])['a'][0]",
    ),
    "rust's handle": (
        "f.safetensors",
        as_safetensors,
        "import safetensors\nf = safetensors.safe_open(path, 'np')\n"
        "make = lambda: (f.get_tensor('a')[0], f.__exit__(None, None, None))",
    ),
    "cached call": (
        "f",
        as_text,
        "read = functools.cache(lambda p: open(p).read()); read(path)\nmake = lambda: read(path)",
    ),
    "arrow": (
        "part/f.parquet",
        as_parquet,
        "import pyarrow.parquet as pq\nmake = lambda: pq.read_table(folder)['a'][0].as_py()",
    ),
    "child process": ("f", as_text, "make = lambda: subprocess.check_output(['cat', path])"),
    "thread": (
        "f",
        as_text,
        "from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "make = lambda: Pool().submit(Path(bytes.fromhex(hexed).decode()).read_text).result()",
    ),
    "open handle": ("f", as_text, "file = open(path)\nmake = lambda: file.read()"),
    "imported": (
        "mine_.py",
        lambda value: b"n = %d" % value + b" " * value,
        "sys.path.insert(0, folder); sys.modules.pop('mine_', 0); del folder, path\n"
        "def make():\n import mine_\n return mine_.n",
    ),
    "another load": (
        "f",
        as_text,
        "import shmd\ninner = lambda: Path(bytes.fromhex(hexed).decode()).read_text()\n"
        "load = lambda: shmd.Client().load('/inner' + hexed[-30:], inner); load()\nmake = load",
    ),
    "odd name": (os.fsdecode(b"caf\xe9 {1}*.txt"), as_text, "make = lambda: open(path).read()"),
}


@pytest.fixture
def loads(client, rank):
    """Each call is in another process than the last, and those stay alive."""
    processes = [rank(client), rank(client)]

    def load(source, name="m", **variables):
        processes.reverse()
        return processes[0].run(cells.load, f"/{client.namespace}/{name}", source, variables)

    return load


def test_a_replaced_file_is_noticed_and_named_however_it_was_read(loads, tmp_path):
    for n, (way, (name, content, source)) in enumerate(READERS.items()):
        path = tmp_path / str(n) / name
        path.parent.mkdir(parents=True)
        path.write_bytes(content(1))
        given = {"path": str(path), "folder": f"{tmp_path}/{n}", "hexed": bytes(path).hex()}
        first = loads(source, n, **given)
        assert loads(source, n, **given) == first, way
        cells.replace(path, content(2))
        build, warning, value = loads(source, n, **given)
        assert value != first[2] and repr(path.name)[1:] in warning, way
        assert loads(source, n, **given) == (build, "", value), way


def test_handles_that_do_not_say_which_file_they_read(client, tmp_path):
    def load(file):
        return client.load("m", lambda: file.get_tensor("a").copy())

    paths = [tmp_path / f"{n}.safetensors" for n in range(4)]
    for n, path in enumerate(paths):
        path.write_bytes(as_safetensors(n))
    with pytest.warns(shmd.StaleWarning):
        held = [load(safetensors.safe_open(path, "np")) for path in paths[:2]]
        held += map(load, [safetensors.safe_open(path, "np") for path in paths[2:]])
    assert [one[0] for one in held] == [0, 1, 2, 3]


def test_os_stat_is_as_usable_after_a_build(client, tmp_path):
    client.load("m", lambda: np.ones(1))
    assert pickle.loads(pickle.dumps(os.stat))(path=tmp_path) == tmp_path.stat()
    assert os.stat in os.supports_dir_fd and os.stat.__name__ == "stat"


def test_a_link_that_is_pointed_elsewhere(loads, tmp_path):
    source = SAFE + "make = lambda: int(load_file(folder + '/m.safetensors')['a'][0])"
    for value in (1, 2):
        (tmp_path / f"blob{value}").write_bytes(as_safetensors(value))
        (tmp_path / f"v{value}").mkdir()
        (tmp_path / f"v{value}/m.safetensors").symlink_to(f"../blob{value}")
        (tmp_path / "next").symlink_to(f"v{value}")
        (tmp_path / "next").replace(tmp_path / "current")
        assert loads(source, folder=f"{tmp_path}/current")[2] == str(value)
    (tmp_path / "blob2").write_bytes(as_safetensors(3))
    assert loads(source, folder=f"{tmp_path}/current")[2] == "3"


@pytest.mark.parametrize(
    ("source", "new"),
    [
        ("make = lambda: open(max(glob.glob(folder + '/*.txt'))).read()", "2.txt"),
        ("make = lambda: len(os.listdir(folder))", "2.txt"),
        ("make = lambda: os.path.exists(later)", "later.json"),
        ("make = lambda: Path(folder, 'parts', 'best').exists()", "parts/best"),
        ("make = lambda: pq.read_table(folder + '/parts').num_rows", "parts/2.parquet"),
    ],
)
def test_a_new_file_that_the_build_would_find(loads, tmp_path, source, new):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/1.parquet").write_bytes(as_parquet(1))
    (tmp_path / "1.txt").write_text("old")
    given = {"folder": str(tmp_path), "later": tmp_path / "later.json"}
    source = "import pyarrow.parquet as pq\n" + source
    first = loads(source, **given)
    assert loads(source, **given) == first
    (tmp_path / new).write_bytes(as_parquet(2) if "parquet" in new else b"new")
    assert loads(source, **given)[2] == cells.plain(source, given) != first[2]


@pytest.mark.parametrize(
    "defined",
    [
        "entry = lambda _: {}",
        "class Net(nn.Linear):\n def __init__(self, _): super().__init__({}, 1)\nentry = Net",
    ],
)
def test_code_that_only_a_librarys_registry_leads_to(daemon, rank, tmp_path, defined):
    def load(me):
        sys.path.insert(0, str(tmp_path))
        import idle  # noqa: F401
        import registers  # noqa: F401

        me.loaded = me.client.load("m", lambda: (repr(codecs.lookup_error("n")(0)), os.urandom(8)))
        assert not sys.getprofile()
        return me.loaded

    def with_size(size):
        source = f"import codecs\nfrom torch import nn\n{defined.format(size)}\n"
        (tmp_path / "registers.py").write_text(f"{source}codecs.register_error('n', entry)")
        return rank(daemon).run(load)

    (tmp_path / "idle.py").touch()
    assert "23" in (first := with_size(23))[0]
    (tmp_path / "idle.py").write_text("edited = True")
    assert rank(daemon).run(load) == first
    assert "456" in with_size(456)[0]


def test_logs_outputs_and_files_that_have_gone_are_no_change(loads, tmp_path):
    source = """
        from safetensors.numpy import load_file
        def make():
            with open(log, "a") as file:
                file.write("building")
            count = Path(folder, "count")
            count.write_text(count.read_text() + ".")
            subprocess.run(["cat", folder + "/rank1.log"])  # as someone's tail -f
            torch.save(1, folder + "/converted.pt")
            (name,) = glob.glob(folder + "/*.safetensors")
            return load_file(name)["a"][0]
    """
    for name in ("count", "unread.json", "run.log", "rank1.log"):
        (tmp_path / name).touch()
    (tmp_path / "m.safetensors").write_bytes(as_safetensors(1))
    given = {"folder": str(tmp_path), "log": f"{tmp_path}/run.log"}
    first = loads(source, **given)
    for name in ("count", "unread.json", "run.log", "converted.pt", "rank1.log"):
        (tmp_path / name).write_text("more")
    assert loads(source, **given) == first
    (tmp_path / "m.safetensors").unlink()
    assert loads(source, **given) == first


@pytest.mark.parametrize("read", ["pickle.load(open(path, 'rb'))", "pickle.loads(cat(path))"])
def test_a_file_that_is_replaced_during_the_build_is_not_taken_for_the_one_read(
    client, rank, tmp_path, read
):
    source = f"""
        import pickle, time
        cat = lambda path: subprocess.check_output(["cat", path])
        def make():
            value = {read}
            Path(path + ".read").touch()
            while not os.path.exists(path + ".go"):
                time.sleep(0.01)
            return value
    """
    (path := tmp_path / "f").write_bytes(pickle.dumps(1))
    arguments = cells.load, f"/{client.namespace}/m", source, {"path": str(path)}
    builder = rank(client).start(*arguments)
    wait_for((tmp_path / "f.read").exists)
    cells.replace(path, pickle.dumps(2))
    (tmp_path / "f.go").touch()
    assert (builder.result()[2], rank(client).run(*arguments)[2]) == ("1", "2")


def test_a_rank_that_has_a_file_of_its_own_gets_that(loads, tmp_path):
    for number in range(2):
        (tmp_path / f"shard-0{number}").write_text(str(number))
    source = "make = lambda: open(f'{folder}/shard-{local_rank:02}').read()"
    assert [loads(source, folder=str(tmp_path), local_rank=n)[2] for n in (0, 1)] == ["'0'", "'1'"]


def test_a_copy_whose_files_have_changed_loses_its_keep_unless_it_may_hold_writes(client, tmp_path):
    (path := tmp_path / "f").write_text("1")

    def build():
        return np.array([int(path.read_text())])

    for name, readonly in (("read", True), ("written", False)):
        client.load(name, build, keep="forever", readonly=readonly)
    cells.replace(path, b"2")
    with pytest.warns(shmd.StaleWarning):
        assert [client.load(name, build, keep=60)[0] for name in ("read", "written")] == [2, 2]
    assert [len(client.list(name)) for name in ("read", "written")] == [1, 2]
    client.remove("read"), client.remove("written")


def test_records_notice_any_of_the_thousands_of_files_that_their_items_came_from(client, tmp_path):
    for number in range(2000):
        (tmp_path / f"{number:04}").write_text("a")

    def build():
        return (path.read_text() for path in sorted(tmp_path.iterdir()))

    held = client.records("r", build)
    assert len(client.records("r", build)) == len(held) and len(client.list("r")) == 1
    cells.replace(tmp_path / "1234", b"b")
    with pytest.warns(shmd.StaleWarning, match="1234"):
        assert list(client.records("r", build)) == list(build())


def test_with_no_inotify_every_file_in_reach_counts(client, tmp_path, monkeypatch):
    monkeypatch.setattr("shmd_client.process.libc.inotify_init", lambda flags: -1)
    (path := tmp_path / "m.safetensors").write_bytes(as_safetensors(1))

    def build():
        return safetensors.numpy.load_file(tmp_path / "m.safetensors")["a"].copy()

    held = client.load("m", build)
    cells.replace(path, as_safetensors(2))
    with pytest.warns(shmd.StaleWarning):
        assert (held[0], client.load("m", build)[0]) == (1, 2)
