"""Trainer(plugins=[CheckpointIO()]): checkpoints go to shared memory, and to disk behind.

Lightning decides some things by looking at the folder, without asking its plug-in. So the folder
has to be up to date at those moments, and some of Lightning's methods are wrapped to learn of them.
The wrappers do nothing for a Trainer that lacks this plug-in.
"""

import contextlib
import functools
import importlib.util
import inspect
import os
import sys
from typing import TYPE_CHECKING, Any

import fsspec

from shmd_client.checkpoints import buckets, mounts, parts, readers
from shmd_client.checkpoints.files import Files, warn_once
from shmd_client.checkpoints.steps import MAX_HISTORY
from shmd_client.client import Client
from shmd_client.memory import arguments
from shmd_client.memory.arguments import parse_count
from shmd_client.objects.progress import Progress
from shmd_client.torch_glue import patches
from shmd_protos.errors import InvalidRequest, NotFound, OutOfMemory

__all__ = ["CheckpointIO"]

# Lightning is published under two names, whose classes are unrelated.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

if TYPE_CHECKING:
    _Base = Any
elif "lightning.pytorch" in sys.modules or (
    "pytorch_lightning" not in sys.modules and importlib.util.find_spec("lightning")
):
    from lightning.pytorch.plugins import TorchCheckpointIO as _Base
else:
    from pytorch_lightning.plugins import TorchCheckpointIO as _Base


class CheckpointIO(_Base):  # type: ignore[misc]
    """A plug-in for the Trainer of `lightning` or `pytorch_lightning`.

    Each checkpoint is copied to shared memory, and another process writes an ordinary `.ckpt` at
    the path that Lightning chose. That may be a bucket's URL, which both reach with fsspec's own
    settings. A rank that uses a local file waits until it is written. Making the plug-in finishes
    the writes that this user's dead jobs left on the node.

    Args:
        history: How many files stay in memory, from 1 to 1,000.
        keep: Seconds that they stay there after the job's end. None is 0, and "forever" has no end.
        client: The `Client` whose daemon and timeout are used. By default a new one.
    """

    def __init__(
        self, *, history: int = 2, keep: float | str | None = 3600, client: Client | None = None
    ) -> None:
        super().__init__()
        client = Client() if client is None else client
        history, keep = parse_count(history, "history", 1, MAX_HISTORY), arguments.parse_keep(keep)
        self._options: dict[str, Any] = {"history": history, "keep": keep, "client": client}
        self._files = Files(client._link, history, keep, client.timeout)
        self._at_once, self._folders = False, set[str]()
        # What `Files.save` last returned, for the other ranks.
        self._unfinished: tuple[str, str] | None = None
        # The running Trainer, once it has saved. Every rank notes it, though only one writes.
        self._trainer: Any = None
        for package in filter(sys.modules.get, _PACKAGES):
            _patch(package)
        # Lightning looks for ckpt_path="last" on disk, before it first calls a plug-in.
        self._files.finish_earlier_jobs()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Return once it is in memory, or on disk if something needs the file at once.

        If the pool is full, Lightning writes it. Raises `CheckpointError` if a write has failed.
        """
        if _is_foreign(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        try:
            self._unfinished = self._files.save(checkpoint, os.fspath(path))
        except OutOfMemory as error:
            warn_once(error)
            self._files.wait()
            super().save_checkpoint(checkpoint, path)
        self._folders.add(os.path.dirname(path))
        if self._at_once:
            self.wait()

    def load_checkpoint(
        self, path: Any, map_location: Any = lambda storage, _: storage, **options: Any
    ) -> Any:
        """As `torch.load`. It reads from memory, unless the file has been deleted or replaced."""
        with Progress(str(path), "loading"):
            if not _is_foreign(path):
                # Before 2.6 Lightning has no such option, and its own loader uses False.
                theirs = inspect.signature(super().load_checkpoint).parameters
                given = options if "weights_only" in theirs else {"weights_only": False, **options}
                with contextlib.suppress(NotFound):
                    return self._files.load(os.fspath(path), map_location=map_location, **given)
            _forget_listings(path)
            return super().load_checkpoint(path, map_location, **options)

    @readers.unwatched()
    def remove_checkpoint(self, path: Any) -> None:
        """Delete the file, once every checkpoint that was saved before this call is on disk."""
        if _is_foreign(path) or (os.path.isdir(path) and not os.path.islink(path)):
            super().remove_checkpoint(path)
        else:
            self._files.remove(os.fspath(path))

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every checkpoint is on disk. `fit` does this before it returns.

        Raises `Timeout` after `timeout` seconds, by default the client's, and `CheckpointError` if
        a write has failed.
        """
        self._files.wait(None if timeout is None else arguments.parse_timeout(timeout))
        _forget_listings(*self._folders)

    def teardown(self) -> None:
        """Wait for the disk, and let go of the memory. Lightning calls this as `fit` ends."""
        trainer, self._trainer = self._trainer, None
        self._files.close()
        _forget_listings(*self._folders)
        # The other ranks may open the files next. After an exception, they might never come.
        if trainer and trainer.state.status == "running":
            trainer.strategy.barrier()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._options), ()


def _is_foreign(path: object) -> bool:
    """Whether it is a URL that is left to Lightning, as one of `http` or `memory` is."""
    with contextlib.suppress(InvalidRequest):
        return buckets.is_url(str(path)) and not buckets.is_url(parts.real_path(str(path)))
    return buckets.is_url(str(path))


def _forget_listings(*paths: object) -> None:
    """Lightning's fsspec remembers them, and does not know what the writer has done since."""
    for url in filter(buckets.of, map(str, paths)):
        fsspec.url_to_fs(url)[0].invalidate_cache()


def _plugin_of(trainer: Any) -> CheckpointIO | None:
    # Strategies that write their own shards have no plug-in, and some raise when asked for it.
    with contextlib.suppress(NotImplementedError):
        if isinstance(plugin := trainer.strategy.checkpoint_io, CheckpointIO):
            return plugin
    return None


def _is_lightnings_own(caller: object) -> bool:
    """Whether it is a ModelCheckpoint, with no method of the user's that could open the file."""
    kinds = type(caller).__mro__[:-1]
    others = [kind for kind in kinds if not kind.__module__.startswith((*_PACKAGES, "abc"))]
    methods = {name for kind in others for name, value in vars(kind).items() if callable(value)}
    return any(kind.__name__ == "ModelCheckpoint" for kind in kinds) and methods <= {"__init__"}


@readers.unwatched()
def _exists(path: str) -> bool:
    with contextlib.suppress(OSError):  # nothing has been saved to that bucket yet
        return mounts.is_file(path)
    return False


def _is_needed_at_once(trainer: Any, path: str, caller: object) -> bool:
    """Whether something is about to look for this file, or would miss it after a crash."""
    name, callbacks = os.path.basename(path), trainer.checkpoint_callbacks
    last = tuple(getattr(callback, "CHECKPOINT_NAME_LAST", "last") for callback in callbacks)
    return (
        # The user's code or a library's expects a file, and so does a job that is ending.
        not _is_lightnings_own(caller)
        or trainer.state.status != "running"
        # Until there is a last.ckpt, a job on another node would start again from step 0.
        or (name.startswith(last) and not _exists(path))
        # Such a job would also start again if last.ckpt were a link to a missing file.
        or any(getattr(callback, "save_last", None) == "link" for callback in callbacks)
        # These loggers upload it.
        or any(getattr(logger, "_log_model", None) in ("all", True) for logger in trainer.loggers)
        or any(getattr(logger, "_log_model_checkpoints", False) for logger in trainer.loggers)
    )


@functools.cache
def _patch(package: str) -> None:
    def saving(theirs: Any) -> Any:
        def save_checkpoint(self: Any, filepath: Any, *args: Any, **options: Any) -> Any:
            if not (plugin := _plugin_of(self)):
                return theirs(self, filepath, *args, **options)
            caller, running = sys._getframe(1).f_locals.get("self"), self.state.status == "running"
            plugin._at_once = _is_needed_at_once(self, str(filepath), caller)
            plugin._unfinished, plugin._trainer = None, self if running else plugin._trainer
            try:
                theirs(self, filepath, *args, **options)
            finally:
                plugin._at_once = False
            # Every rank is here, since Lightning's method ends with a barrier.
            if running and (unfinished := self.strategy.broadcast(plugin._unfinished)):
                plugin._files.watch(*unfinished)
            return None

        return save_checkpoint

    def looking(theirs: Any) -> Any:
        @readers.unwatched()
        def file_exists(self: Any, filepath: Any, trainer: Any) -> Any:
            # By this, ModelCheckpoint chooses between name.ckpt and name-v1.ckpt.
            if (plugin := _plugin_of(trainer)) and not _is_foreign(filepath):
                plugin._files.settle(os.fspath(filepath))
                _forget_listings(filepath)
            return theirs(self, filepath, trainer)

        return file_exists

    def find_last(theirs: Any, self: Any, trainer: Any) -> Any:
        if not (_plugin_of(trainer) and buckets.is_url(str(self.dirpath))):
            return theirs(self, trainer)
        # Lightning drops the protocol, and would then look on the local disk and start afresh.
        _forget_listings(self.dirpath)
        return {os.path.join(self.dirpath, os.path.basename(p)) for p in theirs(self, trainer)}

    sys.modules[package].plugins.CheckpointIO.register(CheckpointIO)
    patches.wrap(f"{package}.Trainer.save_checkpoint", saving)
    patches.wrap(f"{package}.callbacks.ModelCheckpoint.file_exists", looking)
    patches.around(f"{package}.callbacks.ModelCheckpoint._find_last_checkpoints", find_last)
