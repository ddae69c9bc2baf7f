"""Makes other libraries' picklers send what is in a segment by reference, and all else as before.

Importing this module patches each library, now or whenever the program imports it.
"""

import functools
import importlib.util
import pickle
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from shmd_client.memory import ddp, marking
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.pickling import rebuild, shipment
from shmd_client.pickling.by_value import CodeByValue
from shmd_client.pickling.pack import is_array_kind
from shmd_client.pickling.references import Sender
from shmd_client.torch_glue import patches


class _Guest(Sender):
    """Takes some steps for a pool's pickler, which goes on in its own way where this leaves off."""

    def __init__(self, host: Any) -> None:
        # Not the base's constructor: that makes a pickler, which is slow and would not be used.
        self.code, self.module_classes = CodeByValue(), set()
        self._table = getattr(host, "dispatch_table", {})
        # The other libraries' own way is to copy a tensor whole, and programs count on its parts.
        self.keeps_attributes = type(host).__module__ != "multiprocessing.reduction"
        # A shared model may bring hooks, which the pool's own pickler would refuse or copy wrongly.
        self.has_met_a_model = False

    def registered(self, kind: type) -> Callable[[Any], Any] | None:
        return self._table.get(kind)

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if not is_array_kind(kind):
            return self.other(obj)
        if isinstance(obj, np.ndarray):
            shared = self.has_shared_bytes(obj)
        else:
            from shmd_client.pickling.tensors import involves_a_segment

            shared = involves_a_segment(obj, self.is_shared, self.has_met_a_model)
            self.has_met_a_model |= shared and hasattr(kind, "forward")
        return super().reduce(obj) if shared else NotImplemented

    def other(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, SegmentMapping):
            return rebuild.mapping, tuple(shipment.current().lend(obj))
        if _may_have_buffers(kind) and not self.registered(kind):
            reduced = self.buffers_by_reference(obj)
            # A buffer that is left is in no segment, and the pool's own protocol may not take one.
            if reduced is NotImplemented or pickle.PickleBuffer not in map(type, reduced[1]):
                return reduced
        return self.code.reduce(obj) if self.has_met_a_model else NotImplemented


def _may_have_buffers(kind: type) -> bool:
    """Only of these is it known that looking at one changes nothing. Others are left alone."""
    if (module := str(kind.__module__)) == "pyarrow.lib":
        return issubclass(kind, sys.modules[module].Buffer)
    return module.startswith("pandas.") and hasattr(kind, "__arrow_array__")


@functools.lru_cache(1024)
def _may_be_shared(reference: Callable[[], Any]) -> bool:
    """The class comes as a weak reference, or this cache would keep a local one alive."""
    kind = reference()
    return is_array_kind(kind) or _may_have_buffers(kind) or issubclass(kind, SegmentMapping)


def _with_guest(theirs: Any) -> Callable[[Any, Any], Any]:
    def reducer_override(host: Any, obj: Any) -> Any:
        # This runs for most objects that the program ever sends, so the usual one leaves at once.
        guest, reduced = host.shmd_guest, NotImplemented
        if _may_be_shared(weakref.ref(type(obj))) or (guest and guest.has_met_a_model):
            guest = host.shmd_guest = guest or _Guest(host)
            reduced = guest.reduce(obj)
        return theirs(host, obj) if theirs and reduced is NotImplemented else reduced

    return reducer_override


def _abandoning_on_failure(send: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **keywords: shipment.current().run(send, *args, **keywords)


def _patch_pickler(name: str, module: Any, pickler: type | None = None) -> None:
    pickler = pickler or getattr(module, name)
    if "shmd_guest" not in vars(pickler):
        name = f"{module.__name__}.{name}"
        patches.wrap(f"{name}.shmd_guest", lambda _: None, owner=pickler)
        patches.wrap(f"{name}.reducer_override", _with_guest, owner=pickler)
        patches.wrap(f"{name}.dump", _abandoning_on_failure, owner=pickler)


def _patch_connection(module: ModuleType) -> None:
    """Its `send` fails after it has pickled, if the other end has closed."""
    patches.wrap(f"{module.__name__}.Connection.send", _abandoning_on_failure)


def _patch_torch(module: ModuleType) -> None:
    marking.patch_storages()
    ddp.patch()


def _patch_loky(module: Any) -> None:
    """It makes a new class of pickler whenever a program chooses another."""

    def dump(theirs: Any, /, *args: Any, **keywords: Any) -> Any:
        _patch_pickler("CustomizablePickler", module, module.get_loky_pickler())
        return theirs(*args, **keywords)

    patches.around(f"{module.__name__}.dump", dump)


_patch_forking_pickler = functools.partial(_patch_pickler, "ForkingPickler")

# pathos uses multiprocess's pickler, and Celery billiard's. torch's own asks `is_shared()`.
_LIBRARIES: dict[str, Callable[[Any], object]] = {
    "torch": _patch_torch,
    "multiprocessing.reduction": _patch_forking_pickler,
    "multiprocess.reduction": _patch_forking_pickler,
    "billiard.reduction": _patch_forking_pickler,
    "multiprocessing.connection": _patch_connection,
    "multiprocess.connection": _patch_connection,
    "billiard.connection": _patch_connection,
    "joblib.pool": functools.partial(_patch_pickler, "CustomizablePickler"),
    "joblib.externals.loky.backend.reduction": _patch_loky,
    "loky.backend.reduction": _patch_loky,
}


class _ImportWatcher:
    """First on sys.meta_path. The others find the module, and this patches it once it has run."""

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

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules
                    _LIBRARIES[name](module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


patches.in_place("sys.meta_path").insert(0, _ImportWatcher())
for _name in _LIBRARIES.keys() & sys.modules.keys():
    # This waits for a module that another thread has not finished importing.
    _LIBRARIES[_name](importlib.import_module(_name))
