"""`load` notices a notebook's code that its build reaches only through a library's registry."""

import codecs
import os
import warnings

import numpy as np
import pytest

import shmd
from tests.client.inputs import cells

FUNCTION = "def entry(_): return {}"
CLASS = "class entry(torch.nn.Linear):\n def __init__(self, _): super().__init__({}, 1)"
DECORATED = "@torch.no_grad()\ndef entry(_): return {}"
GLOBAL = "WIDTH = {}\ndef entry(_): return WIDTH"
HELPER = "def helper(): return {}\ndef entry(_): return helper()"
VARIABLE = "os.environ['WIDTH'] = '{}'\ndef entry(_): return os.environ['WIDTH']"


def build():
    return repr(codecs.lookup_error("n")(0)), os.urandom(8), np.ones(3)


def load(me, name, source):
    cells.register(source)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        *made, array = me.client.load(name, build)
    vars(me).setdefault("held", []).append(array)
    return made, " ".join(str(one.message) for one in caught if one.category is shmd.StaleWarning)


@pytest.fixture
def loads(client, rank):
    """Each call is in another process than the last."""
    processes = [rank(client), rank(client)]

    def run(source):
        processes.reverse()
        return processes[0].run(load, f"/{client.namespace}/m", source)

    return run


@pytest.mark.parametrize("source", [FUNCTION, CLASS, DECORATED, GLOBAL, HELPER, VARIABLE])
def test_an_edited_cell_builds_again_and_the_same_cell_does_not(loads, source):
    first, _ = loads(source.format(23))
    assert "23" in first[0]
    assert loads(source.format(23)) == (first, "")
    second, warning = loads(source.format(456))
    assert "456" in second[0] and "different" in warning
    assert loads(source.format(456)) == (second, "")
    assert loads(source.format(23)) == (first, "")


def test_a_module_of_the_users_is_followed_as_a_cell_is(loads, tmp_path):
    (tmp_path / "registers.py").write_text("def entry(_): return WIDTH")
    source = "sys.path.append({!r})\nimport registers\nregisters.WIDTH = {}\n"
    source += "entry = functools.partial(registers.entry)"
    first, _ = loads(source.format(str(tmp_path), 23))
    assert loads(source.format(str(tmp_path), 23)) == (first, "")
    second, warning = loads(source.format(str(tmp_path), 456))
    assert second[0] == "456" and "`WIDTH` is different" in warning


SETTERS = {
    "a variable": "W = {}\ndef entry(_):\n global W\n W = W or 23\n return W",
    "a new one": "vars().pop('K', 0)\nW = {}\ndef entry(_):\n global K\n K = W or 23\n return K",
    "a table": "W = {}\nT = {{'w': W}} if W else {{}}\ndef entry(_): return T.setdefault('w', 23)",
    "an item": "T = {{1: {{2: {}}}}}\ndef entry(_):\n T[1][2] = T[1][2] or 23\n return T",
    "a defaultdict": "T = collections.defaultdict(int, a={})\ndef entry(_): return T['w'] + T['a']",
    "a list": "L = [{}]\ndef entry(_):\n L.append(len)\n return L[0], len(L)",
    "a set": "S = {{{}}}\ndef entry(_):\n S.add(23)\n return S - {{0}}",
    "a class": "class entry(int):\n w = {}\n def __new__(c, _):\n  c.w = c.w or 23\n  return c.w",
    "a class's": "class C: w = {}\ndef entry(_):\n C.w = C.w or 23\n return C.w",
    "an option": "A = argparse.Namespace(w={})\ndef entry(_):\n A.w = A.w or 23\n return A.w",
    "a dataclass": "@dataclasses.dataclass\nclass C: w: int\nA = C({})\n"
    "def entry(_):\n A.w = A.w or 23\n return A.w",
    "all options": "A = argparse.Namespace(w={})\ndef entry(_):\n A.k = 23\n return A",
}


@pytest.mark.parametrize("source", SETTERS.values(), ids=SETTERS)
def test_code_that_sets_its_own_globals_is_built_once_for_each_start(loads, source):
    source = "import argparse, collections, dataclasses\n" + source
    first, _ = loads(source.format(0))
    assert loads(source.format(0)) == (first, "")
    second, warning = loads(source.format(456))
    assert "456" in second[0] and "different" in warning
    assert loads(source.format(456)) == (second, "")


def test_code_that_changes_any_other_object_is_built_at_most_twice(loads):
    source = "A = np.zeros(1)\ndef entry(_): return np.add(A, 1, out=A)"
    assert len({loads(source)[0][1] for _ in range(5)}) <= 2


def test_a_build_frees_a_global_that_it_drops(loads):
    source = """
        import weakref
        OLD, TABLE = np.ones(3), {"old": np.ones(3)}
        def entry(_):
            global OLD, TABLE
            references, OLD, TABLE = [weakref.ref(OLD), weakref.ref(TABLE["old"])], None, {}
            return [reference() for reference in references]
    """
    assert loads(source)[0][0] == "[None, None]"


def test_streams_and_formatters_are_no_input(loads):
    source = """
        stamp = {}
        class Tee:
            def write(self, text): return stamp
            def flush(self): pass
        class Stamped(logging.Formatter):
            def format(self, record): return str(stamp)
        handler = logging.StreamHandler(Tee())
        handler.setFormatter(Stamped())
        logging.getLogger("library").handlers = [handler]
        entry = logging.getLogger("library").error
    """
    first = loads(source.format(1))
    assert loads(source.format(2)) == first
