"""The public names that need no torch. They load together, since a Client returns the others."""

from shmd_client.cache.cache import Cache as Cache
from shmd_client.cache.cache import CacheFullWarning as CacheFullWarning
from shmd_client.cache.cache import CacheStats as CacheStats
from shmd_client.client import Client as Client
from shmd_client.inputs.choosing import StaleWarning as StaleWarning
from shmd_client.link.listing import PoolInfo as PoolInfo
from shmd_client.link.listing import SegmentInfo as SegmentInfo
from shmd_client.memory.mapping import PrivateMemoryWarning as PrivateMemoryWarning
from shmd_client.objects.channel import Channel as Channel
from shmd_client.objects.private import private_bytes as private_bytes
from shmd_client.objects.records import Records as Records
from shmd_client.sync.barrier import Barrier as Barrier
from shmd_client.sync.counter import Counter as Counter
from shmd_client.sync.event import Event as Event
from shmd_client.sync.lock import Lock as Lock
from shmd_client.sync.queue import Queue as Queue
