"""Puts the walker into other libraries' picklers, for what is in a segment and for nothing else.

Importing this module does that for each library, now or whenever the program imports it.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from shmd_client.adapters import tensors
from shmd_client.memory import marking
from shmd_client.pickling.reducers import ByReference, abandoning_on_failure, may_have_buffers
from shmd_client.pickling.walker import is_array_kind


class _Guest(ByReference):
    """For one of a pool's picklers, which goes on in its own way where this leaves off."""

    def __init__(self, host: Any) -> None:
        self._table = getattr(host, "dispatch_table", {})
        # The other libraries' own way is to copy a tensor whole, and programs count on its parts.
        self._copies = self.keeps_attributes = type(host).__module__ != "multiprocessing.reduction"
        # A shared model may bring hooks, which the pool's own pickler would refuse or copy wrongly.
        self.has_met_a_model = False

    def registered(self, kind: type) -> Callable[[Any], Any] | None:
        return self._table.get(kind)

    def reduce(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if not is_array_kind(kind):
            reduced = self.buffers_by_reference(obj) if may_have_buffers(kind) else NotImplemented
            wants_code = reduced is NotImplemented and self.has_met_a_model
            return self.code.reduce(obj) if wants_code else reduced
        if isinstance(obj, np.ndarray):
            shared = self.has_shared_bytes(obj)
        elif shared := tensors.involves_a_segment(obj, self.is_shared):
            self.has_met_a_model |= hasattr(kind, "forward")
        return super().reduce(obj) if shared else NotImplemented

    def is_shared(self, start: int, stop: int) -> bool:
        """A reference would lose what this process has written to a read-only mapping."""
        mapping = self.mapping_at(start)
        return mapping is not None and not (self._copies and mapping.written(start, stop))


def _teach(pickler: Any) -> None:
    if "shmd_guest" in vars(pickler):
        return
    theirs = getattr(pickler, "reducer_override", None)

    def reducer_override(host: Any, obj: Any) -> Any:
        # This runs for most objects that the program ever sends, so the usual one leaves at once.
        kind: Any = type(obj)
        guest, reduced = host.shmd_guest, NotImplemented
        if is_array_kind(kind) or may_have_buffers(kind) or (guest and guest.has_met_a_model):
            guest = host.shmd_guest = guest or _Guest(host)
            reduced = guest.reduce(obj)
        return theirs(host, obj) if theirs and reduced is NotImplemented else reduced

    pickler.reducer_override, pickler.shmd_guest = reducer_override, None
    pickler.dump = abandoning_on_failure(pickler.dump)


def _teach_connection(module: Any) -> None:
    """Its `send` fails after it has pickled, if the other end has closed."""
    module.Connection.send = abandoning_on_failure(module.Connection.send)


def _teach_loky(module: Any) -> None:
    """It makes a new class of pickler whenever a program chooses another."""
    theirs = module.dump

    @functools.wraps(theirs)
    def dump(*args: Any, **keywords: Any) -> Any:
        _teach(module.get_loky_pickler())
        return theirs(*args, **keywords)

    module.dump = dump


# pathos uses multiprocess's pickler, and Celery billiard's. torch's own asks `is_shared()`.
_LIBRARIES: dict[str, Callable[[Any], object]] = {
    "torch": lambda module: marking.patch_storages(),
    "multiprocessing.reduction": lambda module: _teach(module.ForkingPickler),
    "multiprocess.reduction": lambda module: _teach(module.ForkingPickler),
    "billiard.reduction": lambda module: _teach(module.ForkingPickler),
    "multiprocessing.connection": _teach_connection,
    "multiprocess.connection": _teach_connection,
    "billiard.connection": _teach_connection,
    "joblib.pool": lambda module: _teach(module.CustomizablePickler),
    "joblib.externals.loky.backend.reduction": _teach_loky,
    "loky.backend.reduction": _teach_loky,
}


class _ImportWatcher:
    """First on sys.meta_path. The others find the module, and this teaches it once it has run."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _LIBRARIES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_teach(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules
                    _LIBRARIES[name](module)

            vars(spec.loader)["exec_module"] = execute_and_teach
        return spec


sys.meta_path.insert(0, _ImportWatcher())
for _name in _LIBRARIES.keys() & sys.modules.keys():
    _LIBRARIES[_name](importlib.import_module(_name))
