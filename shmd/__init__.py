"""Shared CPU and GPU memory for PyTorch processes, owned by a per-node daemon.

Names load on first use, so that the daemon and the command never import torch.
"""

import importlib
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

_LAZY = {
    "DataLoader": "shmd_client.loader.dataloader",
    "Barrier": "shmd_client.sync.barrier",
    "Cache": "shmd_client.cache.cache",
    "CacheFullWarning": "shmd_client.cache.cache",
    "CacheStats": "shmd_client.cache.cache",
    "CachedDataset": "shmd_client.cached_dataset",
    "Channel": "shmd_client.objects.channel",
    "CheckpointError": "shmd_client.checkpoints.disk",
    "Checkpoints": "shmd_client.checkpoints.steps",
    "Client": "shmd_client.client",
    "Counter": "shmd_client.sync.counter",
    "Event": "shmd_client.sync.event",
    "Lock": "shmd_client.sync.lock",
    "PoolInfo": "shmd_client.link.listing",
    "Queue": "shmd_client.sync.queue",
    "RankFailed": "shmd_client.spawn.parent",
    "Records": "shmd_client.objects.records",
    "SegmentInfo": "shmd_client.link.listing",
    "StaleWarning": "shmd_client.objects.staleness",
    "PrivateMemoryWarning": "shmd_client.memory.mapping",
    "loader_context": "shmd_client.loader.context",
    "private_bytes": "shmd_client.objects.private",
    "spawn": "shmd_client.spawn.parent",
}

if TYPE_CHECKING:
    from shmd_client.cache.cache import Cache as Cache
    from shmd_client.cache.cache import CacheFullWarning as CacheFullWarning
    from shmd_client.cache.cache import CacheStats as CacheStats
    from shmd_client.cached_dataset import CachedDataset as CachedDataset
    from shmd_client.checkpoints.disk import CheckpointError as CheckpointError
    from shmd_client.checkpoints.steps import Checkpoints as Checkpoints
    from shmd_client.client import Client as Client
    from shmd_client.link.listing import PoolInfo as PoolInfo
    from shmd_client.link.listing import SegmentInfo as SegmentInfo
    from shmd_client.loader.context import loader_context as loader_context
    from shmd_client.loader.dataloader import DataLoader as DataLoader
    from shmd_client.memory.mapping import PrivateMemoryWarning as PrivateMemoryWarning
    from shmd_client.objects.channel import Channel as Channel
    from shmd_client.objects.private import private_bytes as private_bytes
    from shmd_client.objects.records import Records as Records
    from shmd_client.objects.staleness import StaleWarning as StaleWarning
    from shmd_client.spawn.parent import RankFailed as RankFailed
    from shmd_client.spawn.parent import spawn as spawn
    from shmd_client.sync.barrier import Barrier as Barrier
    from shmd_client.sync.counter import Counter as Counter
    from shmd_client.sync.event import Event as Event
    from shmd_client.sync.lock import Lock as Lock
    from shmd_client.sync.queue import Queue as Queue
else:
    __all__ = [name for name, value in globals().items() if isinstance(value, type)] + list(_LAZY)

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'shmd' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(_LAZY[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__
