"""`load` gives what its own build would, whatever way a value or some code reaches that build."""

import ast
import os
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch

import shmd
from tests.client.inputs import cells
from tests.harness.needs import need_library
from tests.harness.programs import run

# Each cell is run with X as 1 and as 2. Then comes what the warning must name.
WAYS = {
    "constant": ("def make(): return X", "`make`"),
    "global": ("width = X\ndef make(): return width", "`width`"),
    "closure": ("make = (lambda width: lambda: width)(X)", "`width`"),
    "default": ("def make(width=X): return width", "`width`"),
    "keyword default": ("def make(*, width=X): return width", "`width`"),
    "partial": ("make = functools.partial(dict, width=X)", "width`"),
    "partial's argument": ("make = functools.partial(torch.ones, X)", "`make`"),
    "called function": ("def helper(): return X\ndef make(): return helper()", "`helper`"),
    "recursion": ("n = X\ndef make(i=2): return make(i - 1) if i else n", "`n`"),
    "decorated": ("n = X\n@torch.no_grad()\n@functools.cache\ndef make(): return n", "`n`"),
    "comprehension": ("n = X\ndef make(): return [n for _ in range(2)]", "`n`"),
    "twin closures": (
        "def one(p): return lambda: p\nsteps = [one(1), one(2), one(X)]\n"
        "def make(): return [step() for step in steps]",
        "`p#3`",
    ),
    "class": (
        "class Net:\n def size(self): return X\ndef make(): return Net().size()",
        "`Net.size`",
    ),
    "base class": (
        "class Base: n = X\nclass Net(Base): pass\ndef make(): return Net().n",
        "`Base.n`",
    ),
    "method": (
        "class App:\n def __init__(self): self.n = X\n def size(self): return self.n\n"
        " def build(self): return self.size()\nmake = App().build",
        "`self.n`",
    ),
    "super": (
        "class A:\n def build(self): return self.n\n"
        "class B(A):\n def build(self): return super().build()\nb = B(); b.n = X; make = b.build",
        "n`",
    ),
    "property": (
        "class C:\n size = property(lambda self: self.n)\nc = C(); c.n = X\nmake = lambda: c.size",
        "`self.n`",
    ),
    "callable": ("class C:\n def __call__(self): return self.n\nmake = C(); make.n = X", "n`"),
    "attribute": ("args = argparse.Namespace(n=X)\nmake = lambda: args.n", "`args.n`"),
    "whole object": ("args = argparse.Namespace(n=X)\nmake = lambda: vars(args)", "`args.n`"),
    "item": ("cfg = {'a': {'n': X}}\nmake = lambda: cfg['a']['n']", "`cfg['a']['n']`"),
    "get": ("cfg = {'n': X}\nmake = lambda: cfg.get('n')", "`cfg['n']`"),
    "slots": (
        "@dataclasses.dataclass(slots=True)\nclass C: n: int\nc = C(X)\n"
        "make = lambda: dataclasses.astuple(c)",
        "`c.n`",
    ),
    "enum": ("E = enum.Enum('E', 'a b'); e = E(X)\nmake = lambda: str(e)", "`e`"),
    "set": ("s = {'a', 'b', 'c', 'dX'}\nmake = lambda: sorted(s)", "`s`"),
    "int or float": ("n = [1, 1.0][X - 1]\nmake = lambda: n", "`n`"),
    "dtype": ("d = [torch.half, torch.bfloat16][X - 1]\nmake = lambda: str(d)", "`d`"),
    "tensor": ("t = torch.full((2, 3), X).bfloat16().T\nmake = lambda: t.sum().item()", "`t`"),
    "sparse": ("t = (X * torch.eye(2)).to_sparse()\nmake = lambda: t.sum().item()", "`t"),
    "large array": ("a = np.zeros(1 << 20); a[7777] = X\nmake = lambda: a.sum()", "`a`"),
    "module": (
        "m = torch.nn.Linear(1, 1, False); m.weight.data.fill_(X)\nmake = lambda: m.weight.item()",
        "`m.weight`",
    ),
    "long list": ("rows = [('a', 1)] * 999 + [('a', X)]\nmake = lambda: rows[::-1][0]", "`rows`"),
    "long dict": ("d = {i: {'k': i * X} for i in range(99)}\nmake = lambda: d.get(5)", "`d`"),
    "paths": ("p = [Path(f'X/{i}') for i in range(99)]\nmake = lambda: str(max(p))", "`p`"),
    "generator": ("g = (X * i for i in range(3))\nmake = lambda: list(g)", "`g`"),
    "seeded": ("rng = np.random.default_rng(X)\nmake = lambda: rng.random()", "`rng"),
    "cycle": ("a = [X]; a.append(a)\nmake = lambda: str(a)", "`a`"),
    "pattern": ("p = re.compile('aX')\nmake = lambda: str(p)", "`p`"),
    "beside a lock": (
        "class C: pass\nc = C(); c.lock, c.n = threading.Lock(), X\nmake = lambda: vars(c)['n']",
        "`c.n`",
    ),
    "environment": (
        "os.environ['SHMD_TEST_N'] = 'X'\nmake = lambda: os.getenv('SHMD_TEST_N')",
        "`$SHMD_TEST_N`",
    ),
    "arguments": ("sys.argv = ['', 'X']\nmake = lambda: sys.argv[1]", "`sys.argv[1]`"),
    "adapter's rank": ("rank = 8 * X\nmake = lambda: rank", "`rank`"),
    "not a process's id": ("pid = -X\nmake = lambda: pid", "`pid`"),
    "not a GPU": ("device = 'sensor X'\nmake = lambda: device", "`device`"),
    "prefix": (
        "os.environ['SHMD_TEST_M'] = 'X'\nmake = lambda: os.getenv('SHMD_TEST_' + chr(77))",
        "`$SHMD_TEST_M`",
    ),
    "expanded": (
        "os.environ['SHMD_TEST_N'] = 'X'\nmake = lambda: os.path.expandvars('${SHMD_TEST_N}/a')",
        "`$SHMD_TEST_N`",
    ),
    "parsed": (
        "sys.argv = ['', '--n=X']\nmake = lambda: argparse.ArgumentParser().parse_known_args()",
        "`sys.argv",
    ),
    "globals()": ("def net(): return X\narch = 'net'\nmake = lambda: globals()[arch]()", "`net`"),
    "cached call": (
        "source = [X]; settings = functools.cache(lambda: source.pop()); settings()\n"
        "make = lambda: settings()",
        "`settings`",
    ),
    "pydantic": (
        "import pydantic\nclass C(pydantic.BaseModel): n: int = X\nmake = lambda: C().n",
        "`C.n`",
    ),
    "settings": (
        "import pydantic\nos.environ['SHMD_TEST_N'] = 'X'\n"
        "class BaseSettings(pydantic.BaseModel): pass\n"
        "class C(BaseSettings):\n model_config = {'env_prefix': 'shmd_test_'}\n n: int = 0\n"
        "make = lambda: C and subprocess.getoutput('printenv SHMD_TEST_N')",
        "`$SHMD_TEST_N`",
    ),
    "__new__": ("class C:\n def __new__(cls): return X\nmake = lambda: C()", "`C.__new__`"),
    "own add": ("class C:\n def add(): return X\nmake = lambda: C.add()", "`C.add`"),
    "attribute dict": (
        "class D(dict): __getattr__, __reduce_ex__ = dict.__getitem__, None\nd = D(n=X)\n"
        "make = lambda: d.get('n')",
        "`d.items['n']`",
    ),
    "keys": ("k = {X: 0}.keys()\nmake = lambda: list(k)", "`k"),
    "thread's": ("t = threading.local(); t.n = X\nmake = lambda: vars(t)", "`t.n`"),
    "context": (
        "import contextvars\nv = contextvars.ContextVar('v'); v.set(X)\nmake = lambda: v.get()",
        "`v.value`",
    ),
    "deep": (
        "class N:\n def __init__(self, n): self.n = n\nc = X\nfor _ in range(2000): c = N(c)\n"
        "make = lambda: functools.reduce(getattr, 'n' * 2000, c)",
        "`c.n",
    ),
    "lazy": (
        "class Lazy:\n def __getattr__(self, name):\n  if name != 'w': raise AttributeError\n"
        "  self.uses += 1\n  return self.n, self.uses\n"
        "z = Lazy(); z.n, z.uses = X, 0\nmake = lambda: z.w",
        "`z.n`",
    ),
    "many values": (
        "cfg = {f'{i}': {f'{j}': i * j * X for j in range(60)} for i in range(60)}\n"
        "make = lambda: max(cfg.items())[1]['9']",
        "and more are different",
    ),
}


def cell(way, x):
    return WAYS[way][0].replace("X", str(x))


def load_all(me, x):
    return {way: cells.load(me, f"ways/{n}", cell(way, x), {}) for n, way in enumerate(WAYS)}


def test_each_way_to_a_value_is_noticed_and_named_and_equal_values_build_once(client, rank):
    builder, other = rank(client), rank(client)
    for process in (builder, other):
        process.run(lambda me: setattr(me, "client", client))
    first = builder.run(load_all, 1)
    # In a process whose sets have another order, and whose objects have other addresses.
    program = f"""if True:
        import types, shmd
        from tests.client.inputs.test_values import load_all
        me = types.SimpleNamespace(client=shmd.Client(namespace={client.namespace!r}))
        print(load_all(me, 1))
    """
    env = {**os.environ, "SHMD_ADDRESS": client.address, "PYTHONHASHSEED": "7"}
    assert ast.literal_eval(run([sys.executable, "-c", program], env)) == first
    for way, (_, warning, value) in other.run(load_all, 2).items():
        assert value == other.run(lambda me, way=way: cells.plain(cell(way, 2), {})), way
        assert value != first[way][2] and WAYS[way][1] in warning, way
    assert other.run(load_all, 1) == first


# None of these is an input, so the cell gives one copy for any X.
NOT_INPUTS = {
    "unused attribute": "args = argparse.Namespace(n=1, log='X')\nmake = lambda: args.n",
    "unused item": "cfg = {'n': 1, 'port': X}\nmake = lambda: cfg['n']",
    "unused by a method": "class A:\n def build(self): return 1\na = A(); a.n = X; make = a.build",
    "moved code": "\n" * 9 + "if X == 1:\n make = lambda: 1\nelse:\n make = lambda: 1",
    "rank": "os.environ['RANK'] = '1X'; rank = 1X\nmake = lambda: rank and 1",
    "rank by hand": "rank = X\nmake = lambda: rank and 1",
    "local rank": "args = argparse.Namespace(local_rank=9X)\nmake = lambda: len(vars(args))",
    "variable": "os.environ['LOCAL_RANK'] = 'X'\nmake = lambda: len(os.environ['LOCAL_RANK'])",
    "device": "d, e, gpu = torch.device('cuda:X'), 'cuda:X', X\nmake = lambda: len([d, e, gpu])",
    "pid": "pid = os.getpid()\nmake = lambda: pid and 1",
    "handles": "h = threading.Lock(), open(os.devnull, 'w'), object()\nmake = lambda: len(h)",
    "logger": "log = logging.getLogger('X')\nmake = lambda: log.info('building')",
    "any logger": "log = logging.getLogger('X')\nmake = lambda: log.debug('building')",
    "stopwatch": "import time\nt0 = time.time()\nmake = lambda: time.time() > t0",
    "progress": "import tqdm\nbar = tqdm.tqdm(desc='X')\nmake = lambda: bar.close()",
    "option": "sys.argv = ['', '--local-rank=X']\np = argparse.ArgumentParser()\n"
    "make = lambda: len(p.parse_known_args())",
    "model.eval": "net = X\nmake = lambda: str(torch.nn.ReLU().eval().modules) and 'net'",
    "unused seed": "torch.manual_seed(X)\nmake = lambda: 1",
    "ranks' seeds": "os.environ['RANK'] = 'X'; torch.manual_seed(X)\n"
    "make = lambda: len(torch.rand(1))",
    "list of calls": "calls = [0] * X\nmake = lambda: calls.append(1)",
    "count of calls": "n, d = X, {'n': X}\ndef make():\n global n\n n += 1; d['n'] += 1",
}  # fmt: skip


def test_what_only_tells_processes_apart_or_is_not_used_is_no_input(client, rank):
    def load(me, x):
        me.client, found = client, {}
        for n, (way, source) in enumerate(NOT_INPUTS.items()):
            found[way] = cells.load(me, f"same/{n}", source.replace("X", str(x)), {})
            os.environ.pop("RANK", None), os.environ.pop("LOCAL_RANK", None)
        return found

    assert rank(client).run(load, 1) == rank(client).run(load, 2)


def test_a_loop_gets_each_turns_own_even_if_its_variable_is_called_rank(client):
    with pytest.warns(shmd.StaleWarning, match="`rank` is different") as caught:
        held = [client.load("lora", lambda: torch.ones(rank)) for rank in (0, 1, 2, 1)]  # noqa: B023
    assert list(map(len, held)) == [0, 1, 2, 1]
    assert [one.filename for one in caught] == [__file__] * 2


def test_a_sweep_over_torchs_seed_or_default_dtype(client, rank):
    def sweep(me):
        held = []
        for seed, dtype in [(1, torch.float32), (2, torch.float32), (2, torch.float64)]:
            torch.set_default_dtype(dtype), torch.manual_seed(seed)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", shmd.StaleWarning)
                held.append(client.load("init", lambda: torch.rand(2)))
            torch.manual_seed(seed)
            assert held[-1].tolist() == torch.rand(2).tolist()

    rank(client).run(sweep)


@pytest.mark.integration
def test_the_ranks_of_lightning_build_once_from_a_modules_method(client, rank):
    need_library("lightning")
    source = """
        import lightning
        class Net(lightning.LightningModule):
            def __init__(self, width):
                super().__init__()
                self.save_hyperparameters({"width": width})
            def build(self):
                self.print(self.global_rank, self.device, self.trainer.precision)
                return self.hparams.width
        net = Net(width)
        net.trainer = lightning.Trainer(logger=False, default_root_dir=f"/runs/{os.getpid()}")
        make = net.build
    """
    name, ranks = f"/{client.namespace}/m", [rank(client), rank(client)]
    first, second = (one.run(cells.load, name, source, {"width": 1}) for one in ranks)
    assert first == second
    assert "hparams.width` is different" in ranks[1].run(cells.load, name, source, {"width": 2})[1]


def test_an_object_that_cannot_be_read_is_like_no_other(client):
    class Broken(list):
        def __iter__(self):
            yield 1 / 0

    def load(rows):
        return client.load("broken", lambda: np.array([rows.pop()]))

    held = load(Broken([1]))
    with pytest.warns(shmd.StaleWarning, match="`rows` is different"):
        assert (held[0], load(Broken([2]))[0]) == (1, 2)


def test_an_application_that_pip_installed_is_still_the_users_code(client, rank, tmp_path):
    (folder := tmp_path / "site-packages/served").mkdir(parents=True)
    (folder / "__init__.py").write_text(
        "import os, types, numpy\n"
        "settings = types.SimpleNamespace(n=int(os.environ['N']))\n"
        "def size(): return settings.n\n"
        "def start(client): return client.load('m', lambda: numpy.ones(size()))\n"
    )

    def start(me, n):
        sys.path.insert(0, str(folder.parent))
        os.environ["N"] = n
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            me.held = __import__("served").start(client)
        return len(me.held), len(caught)

    workers = [(rank(client), n) for n in "112"]
    assert [worker.run(start, n) for worker, n in workers] == [(1, 0), (1, 0), (2, 1)]


def test_a_build_that_changes_what_it_captures_is_not_run_again(client):
    model, table = torch.nn.Linear(2, 2), {}

    def build():
        table.setdefault("builds", []).append(threading.get_ident())
        return model.half()

    held = client.load("x", build)
    assert client.load("x", build).weight.equal(held.weight) and len(table["builds"]) == 1


def test_a_writer_gets_mismatch_and_never_a_second_copy(client):
    def load(value, **options):
        return client.load("w", lambda: torch.tensor([value]), **options)

    shared = load(1, readonly=False, keep=60)
    with pytest.raises(shmd.Mismatch, match=r"`value` is different.*split the writers"):
        load(2, readonly=False)
    with pytest.warns(shmd.StaleWarning):
        assert (reader := load(3)).item() == 3
    load(1, readonly=False).add_(10)
    assert shared.item() == 11 and reader.item() == 3 and len(client.list("w")) == 2
    client.remove("w")


@pytest.mark.parametrize("method", ["load", "records"])
def test_unchecked_and_with_no_build_a_call_gets_the_newest_copy(daemon, rank, method):
    call = getattr(daemon.client(), method)
    with pytest.raises(shmd.NotFound):
        call("/x", timeout=0)
    waiter = rank().start(lambda me: int(getattr(me.client, method)("/x")[0]))
    daemon.wait_for_waiters(1)
    held = [call("/x", lambda: np.array([1]), version="a")]
    assert waiter.result() == 1
    with pytest.warns(shmd.StaleWarning):
        held += [call("/x", lambda: np.array([2]), version="a")]
    held += [call("/x", lambda: np.array([3]), version="b", check=False)]
    for _ in range(2):
        assert call("/x", lambda: 1 / 0, version="a", check=False)[0] == 2
        assert (call("/x", version="a")[0], call("/x")[0]) == (2, 3)
        assert call("/x", lambda: np.array([1]), version="a")[0] == 1
        daemon.replace_server()
    with pytest.raises(shmd.NotFound, match="only in another version"):
        call("/x", version="c", timeout=0)
    with pytest.warns(shmd.StaleWarning, match="no record"):
        assert call("/x", lambda: np.array([4]), version="b")[0] == 4


def test_a_keep_is_given_only_to_the_copy_that_is_taken(client):
    def load(value, keep):
        return client.load("k", lambda: torch.full([value], 1.0), keep=keep)

    held = [load(1, None)]
    with pytest.warns(shmd.StaleWarning):
        held += [load(2, 50), load(3, None)]
    held += [load(1, 70)]
    assert sorted(info.keep for info in client.list("k")) == [0, 50, 70]
    client.remove("k")


def test_a_long_sweep_leaves_a_bounded_number_of_copies(client):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", shmd.StaleWarning)
        for step in range(70):
            assert client.load("sweep", lambda: np.array([step]), keep=600)[0] == step  # noqa: B023
    assert len(client.list("sweep")) <= 66
    client.remove("sweep")


def test_two_jobs_with_other_inputs_each_build_once(daemon, rank):
    source = "import time\nmake = lambda: time.sleep(0.05) or width"
    ranks = [rank() for _ in range(6)]
    for n, process in enumerate(ranks):
        process.start(cells.load, "/m", source, {"width": n % 2})
    results = [(build, value) for build, _, value in (process.result() for process in ranks)]
    assert results == results[:2] * 3 and [value for _, value in results[:2]] == ["0", "1"]


def test_a_record_too_long_for_a_note_ends_with_its_copy(daemon):
    me = types.SimpleNamespace(client=daemon.client())
    cells.load(me, "/long", cell("many values", 1), {})
    assert sorted(info.kind for info in me.client.list()) == ["inputs", "object"]
    me.client.remove("/long")
    daemon.wait_until_empty()
