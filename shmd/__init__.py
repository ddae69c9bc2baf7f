"""Shared CPU and GPU memory for PyTorch processes, owned by a per-node daemon.

Start with `shmd.Client`. Names load at their first use, so only what needs torch imports it.
"""

from typing import TYPE_CHECKING

from shmd_protos.errors import DaemonUnavailable as DaemonUnavailable
from shmd_protos.errors import DeviceUnavailable as DeviceUnavailable
from shmd_protos.errors import InvalidRequest as InvalidRequest
from shmd_protos.errors import LimitReached as LimitReached
from shmd_protos.errors import Mismatch as Mismatch
from shmd_protos.errors import NotFound as NotFound
from shmd_protos.errors import OutOfMemory as OutOfMemory
from shmd_protos.errors import PeerDied as PeerDied
from shmd_protos.errors import PermissionDenied as PermissionDenied
from shmd_protos.errors import ShmdError as ShmdError
from shmd_protos.errors import Timeout as Timeout
from shmd_protos.version import __version__ as __version__

_NAMES = {
    "core": "Barrier Cache CacheFullWarning CacheStats Channel Client Counter Event Lock PoolInfo "
    "PrivateMemoryWarning Queue Records SegmentInfo StaleWarning private_bytes",
    "cached_dataset": "CachedDataset",
    "checkpoints": "CheckpointError Checkpoints",
    "random_state": "RandomState",
    "loader": "DataLoader loader_context",
    "spawn": "RankFailed spawn",
}

if TYPE_CHECKING:
    from shmd._core import *  # noqa: F403
    from shmd_client.cached_dataset import CachedDataset as CachedDataset
    from shmd_client.checkpoints.random_state import RandomState as RandomState
    from shmd_client.checkpoints.steps import CheckpointError as CheckpointError
    from shmd_client.checkpoints.steps import Checkpoints as Checkpoints
    from shmd_client.loader.context import loader_context as loader_context
    from shmd_client.loader.dataloader import DataLoader as DataLoader
    from shmd_client.spawn.parent import RankFailed as RankFailed
    from shmd_client.spawn.parent import spawn as spawn
else:
    _errors = {name: value for name, value in globals().items() if isinstance(value, type)}
    __all__ = list(_errors)
    __all__.extend(" ".join(_NAMES.values()).split())

    def __getattr__(name: str) -> object:
        group = next((group for group, names in _NAMES.items() if name in names.split()), None)
        match group:
            case "core":
                import shmd._core as module
            case "cached_dataset":
                from shmd_client import cached_dataset as module
            case "checkpoints":
                from shmd_client.checkpoints import steps as module
            case "random_state":
                from shmd_client.checkpoints import random_state as module
            case "loader":
                from shmd_client.loader import dataloader as module
            case "spawn":
                from shmd_client.spawn import parent as module
            case _:
                raise AttributeError(f"module 'shmd' has no attribute {name!r}")
        _publish({name: getattr(module, name) for name in _NAMES[group].split()})
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__

    def _publish(names: dict[str, object]) -> None:
        """`help` then shows them as shmd's, and a pickle names no module that may move."""
        for value in names.values():
            value.__module__ = __name__
        globals().update(names)

    _publish(_errors)
