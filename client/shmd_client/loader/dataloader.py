"""torch's DataLoader with shmd's context."""

from typing import Any, TypeVar

import torch.utils.data

from shmd_client.loader import gathering
from shmd_client.loader.context import loader_context
from shmd_client.torch_glue import private as torch_private

T_co = TypeVar("T_co", covariant=True)

# torch's property, which checks the argument and keeps it as the user gave it.
_GIVEN: Any = torch.utils.data.DataLoader.multiprocessing_context


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Takes torch's arguments and gives torch's results, with its batches in the daemon's memory.

    Its `multiprocessing_context` is `loader_context` of the one that it was given. torch's iterator
    reads that attribute, and so does a framework that builds a loader of its own from this one.

    A few limits apply to batches:

    - Each batch that is kept is a mapping, and a process may have about 65,000.
    - A batch's size in the pool is rounded up by at most 2 MiB or an eighth, whichever is more.
    - Tensors of one storage arrive separate if they cover under half of the bytes that they span.
    - A forked worker holds the batches that the main process held when it started.
    - As with torch, a `collate_fn` that later writes to what `default_collate` returned changes
      that batch.
    """

    def __iter__(self) -> Any:
        if (cached := gathering.cached_in(self.dataset)) is not None:
            cached._follow_edits()
        iterator = super().__iter__()
        if not self.num_workers and cached is not None:
            torch_private.replace_fetcher(iterator, gathering.Fetcher)
        return iterator

    @property
    def multiprocessing_context(self) -> Any:
        """`shmd.loader_context` of the context that was given, or that one if it has no workers."""
        given = _GIVEN.fget(self)
        return loader_context(given) if self.num_workers > 0 else given

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        # torch refuses a context without workers. One that was copied from a loader of this class,
        # along with its other arguments, stands for the None that the user gave that loader.
        _GIVEN.fset(self, None if context == loader_context() else context)
