"""What Prometheus scrapes. Gauges are read from the live state at each scrape."""

import asyncio
import contextlib
import functools
import logging
import socket
import socketserver
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, cast, get_args

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shmd.daemon import logs
from shmd.daemon.persistence.launch import Launch
from shmd.daemon.registry.listing import users_of
from shmd.daemon.registry.state import Reason
from shmd.daemon.server.gpus import Gpus
from shmd.daemon.server.runtime import Runtime
from shmd_protos.names import CACHE_KIND
from shmd_protos.users import user_name
from shmd_protos.v1 import shmd_pb2 as pb
from shmd_protos.version import __version__

log = logging.getLogger(__name__)

_BUCKETS = (25e-6, 1e-4, 25e-5, 5e-4, 1e-3, 25e-4, 5e-3, 0.01, 0.025, 0.1, 0.25, 1, 10, 60, 600)
_STATES = ("filling", "held", "kept")
# Each costs a thread and a descriptor, which the server needs for its clients.
_MAX_CONNECTIONS = 32

DURATIONS = prometheus_client.Histogram(
    "shmd_rpc_duration_seconds",
    "Time to answer a call. Acquire's includes waiting for the name.",
    ["method"],
    buckets=_BUCKETS,
    registry=None,
)


class Metrics(Collector):
    def __init__(self, runtime: Runtime, gpus: Gpus, launch: Launch) -> None:
        self._runtime, self._gpus, self._launch = runtime, gpus, launch
        self._loop = asyncio.get_running_loop()

    def listen(self, host: str, port: int) -> int:
        """Serve over HTTP. Returns the port, which the kernel chooses if 0 is given."""
        prometheus_client.disable_created_metrics()
        collectors = prometheus_client.CollectorRegistry()
        for collector in (self, prometheus_client.PROCESS_COLLECTOR, DURATIONS):
            collectors.register(collector)
        server = _Server(host, port, collectors)
        threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
        return int(server.server_address[1])

    def collect(self) -> Iterable[Metric]:
        """Runs on an HTTP thread, where looking up user names may take its time."""
        families, users = asyncio.run_coroutine_threadsafe(self._read(), self._loop).result(10)
        used, quotas = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        for pool, user in users:
            used[key := (pool, user_name(user.uid))] += user.used
            if user.HasField("quota"):
                quotas[key] += user.quota
        return [
            *families,
            gauge("user_used_bytes", "Memory used by a user.", "pool user", used),
            gauge("user_quota_bytes", "The most a user may use.", "pool user", quotas),
        ]

    async def _read(self) -> tuple[list[Metric], list[tuple[str, pb.PoolUser]]]:
        usage = (await self._gpus.usage()).items()
        gpu_used = {pool: gpu.used for pool, gpu in usage if gpu.used is not None}
        contexts = {pool: len(gpu.contexts) for pool, gpu in usage if gpu.contexts is not None}
        runtime, registry, now = self._runtime, self._runtime.registry, time.monotonic()
        pools = registry.pools
        states = {(pool, state): 0 for pool in pools for state in _STATES}
        saved, kept, longest, caches = (dict.fromkeys(pools, 0.0) for _ in range(4))
        leases = 0
        for segment in registry.segments.values():
            if segment.stands_for:
                continue
            pool, holders = segment.spec.pool, len(segment.holders)
            states[pool, segment.state] += 1
            leases += holders
            if segment.spec.kind == CACHE_KIND:
                caches[pool] += segment.size
            if holders:
                saved[pool] += (holders - 1) * segment.size
            elif segment.idle_since is not None:
                kept[pool] += segment.size
                if not segment.parent:
                    longest[pool] = max(longest[pool], now - segment.idle_since)
        freed = {(p, r): runtime.events.freed_bytes[p, r] for p in pools for r in get_args(Reason)}
        restarts = self._launch.restarts
        dropped = self._launch.dropped_lines + logs.stream.dropped

        def of_pools(figure: str) -> dict[str, float]:
            return {name: getattr(pool, figure) for name, pool in pools.items()}

        families = [
            gauge("pool_capacity_bytes", "The most a pool may use.", "pool", of_pools("capacity")),
            gauge("pool_used_bytes", "Memory in segments.", "pool", of_pools("used")),
            gauge("pool_cached_bytes", "Freed pages kept for reuse.", "pool", of_pools("cached")),
            gauge("pool_kept_bytes", "Used memory that has no holder.", "pool", kept),
            gauge("longest_kept_seconds", "Longest time without a holder.", "pool", longest),
            gauge("saved_bytes", "What private copies would have cost on top.", "pool", saved),
            gauge("sample_cache_bytes", "Used memory that is in sample caches.", "pool", caches),
            gauge("segments", "Segments by state.", "pool state", states),
            gauge("leases", "Pairs of a holder and a segment.", "", {(): leases}),
            gauge("clients", "Live client processes.", "", {(): len(registry.clients)}),
            gauge("waiters", "Calls waiting for a name.", "", {(): len(runtime.waiters)}),
            gauge("gpu_memory_used_bytes", "All memory in use on a GPU.", "pool", gpu_used),
            gauge("gpu_contexts", "Processes with a context on a GPU.", "pool", contexts),
            gauge("build_info", "The running release.", "version", {__version__: 1}),
            counter("acquires", "Requests for a segment.", "result", runtime.events.acquires),
            counter("freed_bytes", "Memory freed, by cause.", "pool reason", freed),
            counter("client_crashes", "Ends without goodbye.", "", {(): runtime.events.crashes}),
            counter("server_restarts", "Servers replaced by the keeper.", "", {(): restarts}),
            counter("log_lines_dropped", "Lines that the log did not take.", "", {(): dropped}),
        ]
        users = [(p.name, user) for p in pools.values() for user in users_of(p, (), everyone=True)]
        return families, users


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    description: str,
    labels: str,
    values: Mapping[Any, float],
) -> Metric:
    family = kind(f"shmd_{name}", description, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family


gauge = functools.partial(_family, GaugeMetricFamily)
counter = functools.partial(_family, CounterMetricFamily)


class _Server(socketserver.ThreadingTCPServer):
    """Anyone may connect, so what callers can tie up is bounded.

    One connection too many ends the oldest, so that idle ones cannot keep a scraper out.
    """

    daemon_threads = allow_reuse_address = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, host: str, port: int, source: prometheus_client.CollectorRegistry) -> None:
        self.address_family, *_, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[0]
        self._open: list[socket.socket] = []
        self._lock = threading.Lock()
        super().__init__(cast(Any, address), prometheus_client.MetricsHandler.factory(source))

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._open.append(request)
            if len(self._open) > _MAX_CONNECTIONS:
                self._open.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._open = [other for other in self._open if other is not request]
            request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a scrape from %s failed: %r", client_address[0], sys.exc_info()[1])
