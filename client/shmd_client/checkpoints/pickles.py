"""Pickles the parts of a state, and refuses one that could not be loaded again."""

import contextlib
import io
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch

from shmd_client.checkpoints.random_state import RandomState
from shmd_client.pickling.handle import Handle
from shmd_protos.errors import InvalidRequest

# What a pickle names, and does not copy.
NAMED = type, types.FunctionType, types.BuiltinFunctionType, torch.dtype, torch.qscheme

# The sets of classes and functions of which a pickle has been seen to load.
_loadable: set[frozenset[object]] = set()

Path = tuple[str | int, ...]


def dumps(value: object, path: Path, children: list[Any]) -> bytes:
    """A pickle in which each of `children` is only its place among them."""
    places = {id(child): place for place, child in enumerate(children)}

    def dump(base: Any) -> tuple[bytes, list[object]]:
        class Pickler(base):  # type: ignore[misc]
            def persistent_id(self, obj: object) -> int | None:
                return places.get(id(obj))

            def reducer_override(self, obj: object) -> object:
                refuse_handle(obj)
                return NotImplemented if base is pickle.Pickler else super().reducer_override(obj)

        (pickler := Pickler(file := io.BytesIO())).dump(value)
        return file.getvalue(), [obj for _, obj in pickler.memo.copy().values()]

    with refusing(path):
        try:
            content, met = dump(pickle.Pickler)
        except (pickle.PicklingError, AttributeError, TypeError):  # as for a defaultdict's lambda
            content, met = dump(cloudpickle.Pickler)
        try_loading(met, lambda: loads(content, children.__getitem__))
    places.clear()  # the class has it, and lasts until a collection
    return content


def loads(content: bytes, child: Callable[[int], object]) -> Any:
    """The reverse of `dumps`."""
    unpickler = _Unpickler(io.BytesIO(content))
    unpickler.child = child
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    child: Callable[[int], object]

    def persistent_load(self, place: int) -> object:
        return self.child(place)


def try_loading(met: list[object], load: Callable[[], object]) -> None:
    """Many a class can be pickled but not unpickled. That is found out once for each."""
    named = frozenset(obj for obj in met if isinstance(obj, NAMED))
    if named and named not in _loadable:
        generators = RandomState().state_dict()
        try:
            load()
        finally:
            RandomState().load_state_dict(generators)  # a constructor may have drawn from them
        _loadable.add(named)


def refuse_handle(obj: object) -> None:
    if isinstance(obj, Handle):
        raise TypeError(f"{obj} lasts only as long as its daemon, so save its contents")


@contextlib.contextmanager
def refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        why = f"it does not survive pickling ({type(error).__name__}: {error})"
        raise refusal(path, why) from error


def refusal(path: Path, why: str) -> InvalidRequest:
    return InvalidRequest(f'"{".".join(map(str, path))}" cannot be saved: {why}')
