"""The DataLoader: torch's own sampling, order, seeding and errors, over another transport."""

import contextlib
from typing import Any, TypeVar

import torch.utils.data

from shmd_client import torch_private
from shmd_client.loader.workers import Workers

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Takes torch's arguments and gives torch's results.

    Workers collate into the daemon's memory, so a batch needs no /dev/shm, no descriptor and no
    second copy. The daemon is the one that `shmd.Client()` would use.
    """

    def _get_iterator(self) -> Any:
        if self.num_workers == 0:
            return super()._get_iterator()
        self.check_worker_number_rationality()
        return _Iterator(self, Workers(self.multiprocessing_context or torch.multiprocessing))


class _Iterator(torch_private.WorkerIterator):
    def __init__(self, loader: DataLoader[Any], workers: Workers) -> None:
        self._context = workers
        try:
            super().__init__(_WithContext(loader, workers))
        except BaseException:
            workers.stop()
            # torch's clean-up gets as far as its constructor did.
            with contextlib.suppress(AttributeError):
                self._shutdown_workers()
            raise

    def _shutdown_workers(self) -> None:
        if not self._context.closed:
            try:
                super()._shutdown_workers()
            finally:
                self._context.close()


class _WithContext:
    """The loader as torch's iterator sees it. The user's own attribute stays as they set it."""

    def __init__(self, loader: DataLoader[Any], context: Workers) -> None:
        self._loader = loader
        self.multiprocessing_context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
