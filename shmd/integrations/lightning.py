"""Trainer(plugins=[CheckpointIO()]): checkpoints go to shared memory, and to disk behind.

Lightning decides some things by looking at the folder, without asking its plug-in. So the folder
has to be up to date at those moments, and two of Lightning's methods are wrapped to learn of them.
The wrappers do nothing for a Trainer that lacks this plug-in.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

from shmd_client.checkpoints.files import Files
from shmd_client.checkpoints.steps import MAX_HISTORY
from shmd_client.client import Client
from shmd_client.memory import arguments
from shmd_client.memory.arguments import parse_count
from shmd_protos.errors import NotFound

__all__ = ["CheckpointIO"]

# Lightning is published under two names, whose classes are unrelated.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

if TYPE_CHECKING:
    _Base = Any
else:
    _package = next((name for name in _PACKAGES if name in sys.modules), None)
    _package = _package or _PACKAGES[importlib.util.find_spec("lightning") is None]
    _Base = importlib.import_module(f"{_package}.plugins").TorchCheckpointIO


class CheckpointIO(_Base):  # type: ignore[misc]
    """`history` files stay in memory, for `keep` seconds after the job's end."""

    def __init__(
        self, *, history: int = 2, keep: float | str | None = 3600, client: Client | None = None
    ) -> None:
        super().__init__()
        client = Client() if client is None else client
        history, keep = parse_count(history, "history", 1, MAX_HISTORY), arguments.parse_keep(keep)
        self._options: dict[str, Any] = {"history": history, "keep": keep, "client": client}
        self._files = Files(client._link, history, keep, client.timeout)
        self._at_once = False
        # One that has saved since it began to run. Every rank knows it, though only one writes.
        self._trainer: Any = None
        for package in _PACKAGES:
            if package in sys.modules:
                _join(package)
        # Lightning looks for ckpt_path="last" on disk, before it first calls a plug-in.
        self._files.finish_earlier_jobs()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if _is_remote(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        self._files.save(checkpoint, os.fspath(path))
        if self._at_once:
            self._files.wait()

    def load_checkpoint(
        self, path: Any, map_location: Any = lambda storage, _: storage, **options: Any
    ) -> Any:
        if not _is_remote(path):
            with contextlib.suppress(NotFound):
                return self._files.load(os.fspath(path), map_location=map_location, **options)
        return super().load_checkpoint(path, map_location, **options)

    def remove_checkpoint(self, path: Any) -> None:
        if _is_remote(path) or (os.path.isdir(path) and not os.path.islink(path)):
            super().remove_checkpoint(path)
        else:
            self._files.remove(os.fspath(path))

    def wait(self, timeout: float | None = None) -> None:
        """Until every checkpoint is on disk. `fit` does this before it returns."""
        self._files.wait(None if timeout is None else arguments.parse_timeout(timeout))

    def teardown(self) -> None:
        trainer, self._trainer = self._trainer, None
        self._files.close()
        # The other ranks may open the files next. After an exception, they might never come.
        if trainer and trainer.state.status == "running":
            trainer.strategy.barrier()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._options), ()


def _is_remote(path: object) -> bool:
    return "://" in str(path)


def _plugin_of(trainer: Any) -> CheckpointIO | None:
    # Strategies that write their own shards have no plug-in, and some raise when asked for it.
    with contextlib.suppress(NotImplementedError):
        if isinstance(plugin := trainer.strategy.checkpoint_io, CheckpointIO):
            return plugin
    return None


def _is_needed_at_once(trainer: Any, path: str) -> bool:
    """Whether something is about to look for this file, or would miss it after a crash."""
    name, callbacks = os.path.basename(path), trainer.checkpoint_callbacks
    last = tuple(getattr(callback, "CHECKPOINT_NAME_LAST", "last") for callback in callbacks)
    return (
        # The caller is the user's own code, which expects a file.
        trainer.state.status != "running"
        # The job is about to be requeued.
        or name.startswith("hpc_ckpt_")
        # Until there is one, a job on another node would start again from step 0.
        or (name.startswith(last) and not os.path.exists(path))
        # So it would if last.ckpt were a link to a file that is not there yet.
        or any(getattr(callback, "save_last", None) == "link" for callback in callbacks)
        # These loggers upload it.
        or any(getattr(logger, "_log_model", None) in ("all", True) for logger in trainer.loggers)
        or any(getattr(logger, "_log_model_checkpoints", False) for logger in trainer.loggers)
    )


@functools.cache
def _join(package: str) -> None:
    lightning = importlib.import_module(package)
    importlib.import_module(f"{package}.plugins").CheckpointIO.register(CheckpointIO)
    trainers, callbacks = lightning.Trainer, lightning.callbacks.ModelCheckpoint
    their_save, their_exists = trainers.save_checkpoint, callbacks.file_exists

    @functools.wraps(their_save)
    def save_checkpoint(self: Any, filepath: Any, *args: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if plugin := _plugin_of(self):
                stack.callback(setattr, plugin, "_at_once", False)
                plugin._at_once = _is_needed_at_once(self, str(filepath))
                if self.state.status == "running":
                    plugin._trainer = self
            return their_save(self, filepath, *args, **options)

    @functools.wraps(their_exists)
    def file_exists(self: Any, filepath: Any, trainer: Any) -> Any:
        """By this, ModelCheckpoint chooses between name.ckpt and name-v1.ckpt."""
        if (plugin := _plugin_of(trainer)) and not _is_remote(filepath):
            plugin._files.settle(os.fspath(filepath))
        return their_exists(self, filepath, trainer)

    trainers.save_checkpoint, callbacks.file_exists = save_checkpoint, file_exists
