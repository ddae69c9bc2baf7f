"""The one pickler. It finds an object's arrays, of every kind, and a policy places their bytes.

Whatever an array is wrapped in, a policy meets only three things: a plain NumPy array, a plain
dense tensor, and a torch storage.
"""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shmd_client.adapters import tensors, torch_is_imported
from shmd_client.pickling import unpicklable
from shmd_client.pickling.code import CodeByValue
from shmd_protos.errors import ShmdError

if TYPE_CHECKING:
    import torch

_OWN_PICKLING = ("__reduce__", "__reduce_ex__", "__setstate__")
_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__")
# The arrays that these give to pickle stay as they are for as long as their object lives.
_TRUSTED_PACKAGES = sys.stdlib_module_names | {"numpy", "torch", "shmd_client"}
# How many of the last objects an error looks at, to say where it happened.
_TRAIL = 8


class Policy:
    """Each method returns what `__reduce__` would, or NotImplemented to leave it to pickle.

    An array need not own its bytes. Those of a quantised Embedding belong to the module, which may
    itself be a temporary that some `__getstate__` made. So a policy holds every object that it has
    met, and whoever copies bytes after the walk must hold the policy until then.
    """

    # How many objects so far had pickling code of their own. Such code may fill one buffer again
    # and again, so from the first on, an array's bytes may change before the walk is over.
    hooks_met = 0
    # Those of a plain tensor or Parameter. multiprocessing drops them, and programs count on that.
    keeps_attributes = True

    def array(self, array: npt.NDArray[Any]) -> Any:
        raise NotImplementedError

    def tensor(self, tensor: torch.Tensor) -> Any:
        raise NotImplementedError

    def storage(self, storage: torch.UntypedStorage) -> Any:
        raise NotImplementedError

    def other(self, obj: Any) -> Any:
        return self.code.reduce(obj)

    def registered(self, kind: type) -> Callable[[Any], Any] | None:
        return copyreg.dispatch_table.get(kind)

    @functools.cached_property
    def code(self) -> CodeByValue:
        return CodeByValue()

    @functools.cached_property
    def met(self) -> list[Any]:
        return []

    def meet(self, obj: Any) -> None:
        """A pickler calls this for each object, before anything reduces that."""
        kind: Any = type(obj)
        self.met.append(obj)
        if _has_hooks(kind) or (kind in copyreg.dispatch_table and not _is_trusted(kind)):
            self.hooks_met += 1

    def steady(self, chunk: Any) -> Any:
        """A piece of pickle to keep for later. Pickle passes a large buffer on without a copy."""
        return (
            bytes(chunk.raw()) if self.hooks_met and type(chunk) is pickle.PickleBuffer else chunk
        )

    def reduce(self, obj: Any) -> Any:
        """One step of the walk. pickle takes none for numbers, strings and plain containers."""
        kind: Any = type(obj)
        if not is_array_kind(kind):
            return self.other(obj)
        # A user's reducer stands. Those that torch and others have for their own types give way.
        builtin = kind.__module__.startswith(("torch", "numpy"))
        if theirs := (copyreg.dispatch_table.get if builtin else self.registered)(kind):
            return theirs(obj)
        if isinstance(obj, np.ndarray):
            return self.take_array_apart(obj)
        return tensors.take_apart(obj, self)

    def take_array_apart(self, array: npt.NDArray[Any]) -> Any:
        kind = type(array)
        if array.dtype.hasobject or not array.nbytes:
            return array.__reduce__()
        if kind is np.ndarray:
            return self.array(array)
        if all(getattr(kind, name) is getattr(np.ndarray, name) for name in _OWN_PICKLING):
            return np.ndarray.view, (np.asarray(array), kind)
        return NotImplemented


@functools.lru_cache(1024)
def is_array_kind(kind: type) -> bool:
    return issubclass(kind, np.ndarray) or (torch_is_imported() and issubclass(kind, tensors.KINDS))


@functools.lru_cache(1024)
def _has_hooks(kind: type) -> bool:
    foreign = (base for base in kind.__mro__ if not _is_trusted(base))
    return any(name in vars(base) for base in foreign for name in _HOOKS)


def _is_trusted(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _TRUSTED_PACKAGES


def bounds_of(array: npt.NDArray[Any]) -> tuple[int, int]:
    """The address of its lowest byte, and the one after its highest."""
    first = array.__array_interface__["data"][0]
    if array.flags.forc or not array.nbytes:
        return first, first + array.nbytes
    reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    stop = first + sum(reach for reach in reaches if reach > 0) + array.itemsize
    return first + sum(reach for reach in reaches if reach < 0), stop


class Walker(pickle.Pickler):
    def __init__(self, file: Any, policy: Policy, protocol: int = 5, **options: Any) -> None:
        super().__init__(file, protocol, **options)
        self.policy = policy

    def reducer_override(self, obj: Any) -> Any:
        self.policy.meet(obj)
        return self.policy.reduce(obj)

    def walk(self, obj: object, what: str) -> None:
        """As `dump`, but an error says which part of `what` is at fault."""
        try:
            self.dump(obj)
        except (MemoryError, ShmdError):
            raise
        except Exception as error:
            raise unpicklable.explain(obj, what, self.policy.met[-_TRAIL:], error) from error


def dumps(obj: object, policy: Policy, protocol: int = 5) -> bytes:
    Walker(file := io.BytesIO(), policy, protocol).dump(obj)
    return file.getvalue()


class Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def slot(index: int) -> Any:
    """Reduce an object to `(slot, (index,))`, and `loads` puts `slots[index]` in its place.

    Pickle's persistent ids do the same, at the price of a Python call for every int and string.
    """
    raise pickle.UnpicklingError("this pickle has slots, and was loaded without them")


class Unpickler(pickle.Unpickler):
    """Gives the pickle a caller's own functions in place of those that it names."""

    supplied: dict[tuple[str, str], Callable[..., Any]]

    def find_class(self, module: str, name: str) -> Any:
        return self.supplied.get((module, name)) or super().find_class(module, name)


def loads(data: bytes, slots: Sequence[Any]) -> Any:
    unpickler = Unpickler(io.BytesIO(data))
    unpickler.supplied = {(__name__, "slot"): slots.__getitem__}
    return unpickler.load()
