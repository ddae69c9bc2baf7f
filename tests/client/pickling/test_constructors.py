"""What a module's `__init__` does outside the module reaches a process that did not build it."""

import importlib
import sys
from multiprocessing.reduction import ForkingPickler

import pytest

FILES = {
    "__init__": "",
    "tables": "ACTIVATIONS, SCALES = {}, {}\ndef register(k, v):\n    SCALES[k] = v",
    "plugin": "from . import tables\ntables.ACTIVATIONS['own'] = abs",
    "model": """
import threading, torch
from . import tables

POWER, OFFSETS, SET_UP, LAZY = 1, [], set(), {}

def lazily():
    if not LAZY:
        LAZY.update(ready=True)
        threading.own_setting = 7
    return threading.own_setting

class Model(torch.nn.Linear):
    shifts = {}

    def __init__(self):
        global POWER
        from . import plugin
        super().__init__(1, 1)
        POWER, self.place = 2, len(OFFSETS)
        OFFSETS.append(torch.tensor(100))
        tables.register("a", 3)
        self._set_up()
        lazily()

    def _set_up(self):
        self.shifts["a"] = 1000
        SET_UP.add("done")

    def forward(self, x):
        x = tables.ACTIVATIONS.get("own", float)(x) * tables.SCALES.get("a", 1)
        return int(x**POWER + sum(OFFSETS) + self.shifts.get("a", 0) + lazily())
""",
}


@pytest.mark.parametrize("way", ["load", "send"])
def test_imports_and_tables_arrive_but_not_flags_or_caches(daemon, rank, tmp_path, way):
    (tmp_path / "own").mkdir()
    for name, text in FILES.items():
        (tmp_path / "own" / f"{name}.py").write_text(text)

    def load(me):
        me.model = me.client.load("m", importlib.import_module("own.model").Model, check=False)

    def receive(me, message):
        me.model = ForkingPickler.loads(message)

    builder, reader = rank(), rank()
    for process in (builder, reader):
        process.run(lambda me: sys.path.append(str(tmp_path)))
    for number, process in enumerate((builder, reader)):
        process.run(
            lambda me, n: importlib.import_module("own.tables").SCALES.update(rank=n), number
        )
    builder.run(load)
    if way == "load":
        reader.run(load)
    else:
        reader.run(receive, builder.run(lambda me: bytes(ForkingPickler.dumps(me.model))))
    assert [process.run(lambda me: me.model(-2)) for process in (builder, reader)] == [1143] * 2
    assert reader.run(lambda me: sys.modules["own.model"].SET_UP) == set()
    assert reader.run(lambda me: sys.modules["own.tables"].SCALES) == {"rank": 1, "a": 3}
