"""The multiprocessing context that gives shmd's transport to any loader built on torch's workers.

A loader takes its queues, its event and its processes from a context. The usual ones are built on
semaphores, which are files in /dev/shm.
"""

import multiprocessing
from multiprocessing.context import BaseContext
from typing import Any

from shmd_client.loader import workers
from shmd_protos.errors import InvalidRequest


def loader_context(method: str | BaseContext | None = None) -> "LoaderContext":
    """A `multiprocessing_context` with which a loader's workers collate into the daemon's memory.

    A batch then needs no /dev/shm, no descriptor and no second copy. The daemon is the one that
    `shmd.Client()` would use when the workers start.

    `method` starts the workers: "fork", "spawn", "forkserver", another context, or None for
    multiprocessing's default at that time.

    Loaders and threads can share the context, and it can be copied, pickled or given to
    `json.dumps`. Its queues serve only a loader's workers, and any other use raises InvalidRequest.
    If `method` has its own `Popen`, that pickles the dataset's tensors, as it would for torch's
    loader.
    """
    if isinstance(method, LoaderContext):
        return method
    if isinstance(method, BaseContext):
        context = LoaderContext(start_method=method.get_start_method(allow_none=True))
        context.given = method
        return context
    known = multiprocessing.get_all_start_methods()
    if method is not None and method not in known:
        raise InvalidRequest(
            f"a loader's start method is {', '.join(map(repr, known))}, a multiprocessing context "
            f"or None, not {method!r}"
        )
    return LoaderContext(start_method=method)


class LoaderContext(BaseContext, dict[str, str | None]):
    """It keeps nothing about any loader, so loaders and threads can share it, and copy it.

    It is a dict of its start method because it ends up among a run's settings, and transformers'
    Trainer, for one, logs those with `json.dumps`. `dataclasses.asdict` and its like rebuild a dict
    by calling its class, so the constructor must stay dict's.
    """

    given: BaseContext | None = None

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self["start_method"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoaderContext) and self._method == other._method

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return loader_context, (self._method,)

    def __repr__(self) -> str:
        return f"shmd.loader_context({self._method!r})"

    @property
    def _method(self) -> str | BaseContext | None:
        return self.given or self["start_method"]

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self["start_method"] or multiprocessing.get_start_method(allow_none)

    def Queue(self, maxsize: int = 0) -> Any:
        return workers.Queue()

    def Event(self) -> Any:
        return workers.Event()

    def Process(
        self, group: None = None, target: Any = None, name: Any = None, args: Any = (), **rest: Any
    ) -> workers.Worker:
        base = (self.given or multiprocessing.get_context(self["start_method"])).get_context()
        return workers.add(base, target, list(args), name=name, **rest)
