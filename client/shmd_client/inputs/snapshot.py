"""A shallow picture of a dataset's attributes and variables, to undo changes or to notice them."""

from collections.abc import Iterable, Iterator
from typing import Any

from shmd_client.inputs import code
from shmd_client.inputs.bulk import FEW

_MAX_CONTAINERS = 200


class Snapshot:
    """Of the datasets, the user's objects and the small containers that `roots` lead to.

    `variables` are globals, each as its module's dict and its name.
    """

    def __init__(
        self, roots: Iterable[object], variables: Iterable[tuple[dict[str, Any], str]] = ()
    ) -> None:
        self._scopes, self._names = [s for s, _ in variables], [name for _, name in variables]
        self._live: list[Any] = []
        pending, seen = list(roots), set()
        for value in pending:
            kind = type(value)
            if kind in (dict, list, set, tuple):
                container: Any = value if len(value) <= FEW else None  # type: ignore[arg-type]
            else:
                is_dataset = hasattr(kind, "__getitem__") and not hasattr(kind, "shape")
                is_dataset &= any(base.__name__ == "Dataset" for base in kind.__mro__)
                wanted = is_dataset or not code.is_library(kind.__module__)
                container = getattr(value, "__dict__", None) if wanted else None
            if type(container) in (dict, list, set, tuple) and id(container) not in seen:
                seen.add(id(container))
                pending += container.values() if type(container) is dict else container
                if type(container) is not tuple and len(self._live) < _MAX_CONTAINERS:
                    self._live.append(container)
        self.retake()

    def retake(self) -> None:
        self._saved = [container.copy() for container in self._live]
        self._values = list(map(dict.get, self._scopes, self._names))

    def is_current(self) -> bool:
        """Quick, since Python takes an object to be equal to itself without a look inside."""
        try:
            return self._live == self._saved and (
                not self._names or self._values == list(map(dict.get, self._scopes, self._names))
            )
        except (ValueError, RuntimeError):  # from comparing two arrays
            return False

    def changes(self) -> Iterator[tuple[object, bool]]:
        """Each place that holds another object now, and whether it held one before."""
        for live, saved in zip(self._live, self._saved, strict=True):
            if type(live) is dict:
                for key in live.keys() | saved.keys():
                    if live.get(key) is not saved.get(key):
                        yield (id(live), key), saved.get(key) is not None
            elif list(map(id, live)) != list(map(id, saved)):
                yield id(live), bool(saved)
        for scope, name, value in zip(self._scopes, self._names, self._values, strict=True):
            if scope.get(name) is not value:
                yield (id(scope), name), value is not None

    def restore(self) -> None:
        for live, saved in zip(self._live, self._saved, strict=True):
            if type(live) is list:
                live[:] = saved
            else:
                for key in [key for key in live if key not in saved]:
                    live.pop(key) if type(live) is dict else live.remove(key)
                live.update(saved)
        for scope, name, value in zip(self._scopes, self._names, self._values, strict=True):
            scope[name] = value
