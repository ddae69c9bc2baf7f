"""Code that plain pickle refuses goes by value, through cloudpickle.

That is local functions, lambdas and classes made at run time. Of cloudpickle, only the two hooks of
any pickler are used: `reducer_override` and `dispatch_table`.
"""

import copyreg
import importlib
import io
import marshal
import sys
import types
from typing import Any

import cloudpickle

from shmd_client.pickling import huggingface, rebuild

# cloudpickle would send an open file as a copy of its text, to which writes are lost in silence.
_NOT_CODE = (io.TextIOWrapper, memoryview)
_STATELESS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)


class Call:
    """Pickles as if its `__reduce__` had returned these arguments."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class CodeByValue:
    """With `everything`, as cloudpickle itself: for a receiver that does not run `__main__`."""

    def __init__(self, everything: bool = False) -> None:
        self._everything = everything
        self._cloudpickle: Any = None

    def forget(self) -> None:
        """Before the next pickle, or its functions would share globals with this one's."""
        self._cloudpickle = None

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.FunctionType or issubclass(kind, type):
            if huggingface.is_remote(obj) and is_importable(obj):
                return rebuild.remote_code, huggingface.describe_remote(obj)
            if self._everything or not is_importable(obj):
                return self._by_value(obj)
        elif kind is types.CodeType:
            # cloudpickle drops the file's name, and tracebacks would show no lines.
            return rebuild.load_code, (sys.implementation.cache_tag, marshal.dumps(obj))
        elif reducer := _reducer_for(kind):
            by_name = kind is types.MethodType and _is_its_classes(obj)
            if self._everything or not (by_name or kind in _NOT_CODE):
                return reducer(obj)
        return NotImplemented

    def _by_value(self, obj: Any) -> Any:
        self._cloudpickle = self._cloudpickle or cloudpickle.Pickler(io.BytesIO())
        reduced = self._cloudpickle.reducer_override(obj)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, state, _, _, fill = reduced
        if isinstance(obj, type):
            rebuild.complete_classes.add(obj)
            return make, arguments, (fill, state), None, None, rebuild.fill_class
        used = _globals_in(state)
        if not self._everything and (home := _home_of(obj, used)):
            # A copy of a flag or a context variable is not the one that the module goes on to use.
            make, arguments = rebuild.in_module, (home, make, arguments[0], *arguments[2:])
            used.clear()
        return make, arguments, state, None, None, fill


def _reducer_for(kind: type) -> Any:
    """cloudpickle's own, and not one that anybody has registered with copyreg."""
    kind = types.ModuleType if issubclass(kind, types.ModuleType) else kind
    if str(kind.__module__).partition(".")[0] not in sys.stdlib_module_names:
        return None  # quicker than the search below, which is in Python
    reducer = getattr(cloudpickle.Pickler, "dispatch_table", {}).get(kind)
    return None if reducer is copyreg.dispatch_table.get(kind) else reducer


def _globals_in(state: Any) -> dict[str, Any]:
    """The variables that a function uses. If cloudpickle has moved them, they go by value."""
    parts = state if isinstance(state, tuple) else (state,)
    found = (part["__globals__"] for part in parts if type(part) is dict and "__globals__" in part)
    return next(found, {})


def is_importable(obj: Any) -> bool:
    try:
        module = obj.__module__
        # A package may name a submodule that it imports only on demand, as NumPy does for recarray.
        if module not in sys.modules and module.partition(".")[0] in sys.modules:
            importlib.import_module(module)
        found = sys.modules[module]
        for name in obj.__qualname__.split("."):
            found = getattr(found, name)
        return found is obj
    except (AttributeError, KeyError, ImportError):
        return False


def _is_its_classes(method: types.MethodType) -> bool:
    """Not one that was put on an instance, which pickle would replace with the class's own."""
    owner = method.__self__
    name = getattr(method, "__name__", "")  # a partial has none
    found = getattr(owner if isinstance(owner, type) else type(owner), name, None)
    return getattr(found, "__func__", found) is method.__func__


def _home_of(function: types.FunctionType, used: dict[str, Any]) -> str:
    """The module whose variables it uses, if it uses any and others can import that."""
    name = str(function.__globals__.get("__name__"))
    stateful = not all(isinstance(value, _STATELESS) for value in used.values())
    own = getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
    return name if stateful and own and name not in ("__main__", "__mp_main__") else ""
