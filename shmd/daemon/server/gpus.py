"""Finds the GPUs and gives their segments memory, without waiting for the driver.

The registry books a GPU segment at once, like any other. Its memory follows, and the call that
created it is answered only when the keeper has that too.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from shmd.daemon.backends import cuda
from shmd.daemon.config import Settings
from shmd.daemon.registry import eviction, explain
from shmd.daemon.registry.state import Pool, Segment, User
from shmd.daemon.server.runtime import Runtime
from shmd_protos.errors import DeviceUnavailable, OutOfMemory
from shmd_protos.names import is_gpu_pool
from shmd_protos.system.cuda_driver import NO_DEVICE, NOT_READY
from shmd_protos.units import format_size
from shmd_protos.v1 import shmd_pb2 as pb

log = logging.getLogger(__name__)

_STARTING = "the daemon is still waiting for the NVIDIA driver to start"
# Under the 8 s after which a client takes silence for a dead daemon.
_DRIVER_SECONDS = 6.0
# Status is how others tell that a restarted server is back, so it waits for little.
_FIGURES_SECONDS = 0.4
# Freed memory returns when the last descriptor closes: the keeper's, or a dying holder's.
_FREEING_SECONDS = 2.0
_MAX_RETRY_SECONDS = 60.0
# Opening a GPU takes about half a second, so one whose pool is empty stays open for this long.
_LINGER_SECONDS = 5.0


class Gpus:
    def __init__(self, runtime: Runtime, settings: Settings, restarts: int) -> None:
        self.problems = cuda.Problems({"": _STARTING})
        self._runtime, self._settings = runtime, settings
        self._backends: dict[str, cuda.CudaBackend] = {}
        # A thread for each GPU, so that one that hangs holds up no other.
        self._threads: dict[str, ThreadPoolExecutor] = {}
        self._monitor = ThreadPoolExecutor(1, "nvml")
        self._measuring: asyncio.Future[dict[str, cuda.Usage]] | None = None
        self._backing: dict[Segment, asyncio.Task[None]] = {}
        self._closing: dict[str, asyncio.TimerHandle] = {}
        self._retry: asyncio.TimerHandle | None = None
        self._retry_pause = 1.0
        self._expected_by = time.monotonic() + (_FIGURES_SECONDS if restarts else _DRIVER_SECONDS)
        self._loop = asyncio.get_running_loop()
        self._discovery = self._loop.create_task(self._discover())
        # Restored pools serve their segments before their GPUs are found, within the same rules.
        for name, pool in runtime.registry.pools.items():
            pool.max_keep = settings.pool(name).max_keep

    async def require(self, pool: str, wait: float = 0.0) -> None:
        """Returns once segments can be made in `pool`, if that is a GPU's."""
        if not is_gpu_pool(pool) or pool in self._backends:
            return
        # The caller's CUDA works, or it could not name a GPU. Perhaps ours finds that GPU now.
        search = self._discover_again()
        await asyncio.wait([search], timeout=_DRIVER_SECONDS + min(max(0, wait), 600))
        if pool not in self._backends:
            lines = self.problems.by_pool
            reasons = [line for name, line in lines.items() if name == pool or not self._backends]
            reason = "; ".join(reasons) or f"the daemon sees only {', '.join(self._backends)}"
            hint = _slurm_hint() if not reasons or self.problems.status == NO_DEVICE else ""
            raise DeviceUnavailable(f"no pool for {pool}: {reason}{hint}")

    async def refuse_if_hopeless(
        self, user: User, name: str, spec: pb.Spec, is_new: Callable[[], bool]
    ) -> None:
        """Booking evicts what a full pool must lose. That is in vain if the GPU stays too full."""
        if spec.pool not in self._backends or not spec.HasField("nbytes"):
            return
        pool, began = self._runtime.registry.pools[spec.pool], time.monotonic()
        size = pool.round_up(spec.nbytes)

        def plan(short: int) -> eviction.Plan:
            shortages = self._runtime.registry.shortages(user, pool, size, short)
            return eviction.plan(user, shortages, time.monotonic())

        def would_evict() -> bool:
            return is_new() and bool(plan(0).victims)

        while would_evict():
            free = (await self.usage(_FREEING_SECONDS)).get(pool.name, cuda.Usage()).free
            with self._runtime.transaction() as now:
                if free is None or not plan(size - free).unmet:
                    return
                if not self._may_be_freeing(pool.name, began) and would_evict():
                    total = self._backends[pool.name].total
                    raise explain.gpu_full(pool, user, name, size, free, total, now)
            await asyncio.sleep(0.02)

    async def back(self, segment: Segment) -> None:
        """Returns once the segment has its memory. A retried call joins the first."""
        await self.require(segment.spec.pool)
        if segment not in self._backing:
            task = self._backing[segment] = self._loop.create_task(self._back(segment))
            # The exception is for callers, and they may all have left.
            task.add_done_callback(lambda _: self._backing.pop(segment).exception())
        await asyncio.shield(self._backing[segment])

    async def usage(self, patience: float = _FIGURES_SECONDS) -> dict[str, cuda.Usage]:
        """By pool. Empty if the driver does not answer in time."""
        if not self._discovery.done():
            await asyncio.wait([self._discovery], timeout=self._expected_by - time.monotonic())
        if not self._backends:
            return {}
        if self._measuring is None or self._measuring.done():
            pools = list(self._backends)
            self._measuring = self._loop.run_in_executor(self._monitor, cuda.measure, pools)
        measuring = self._measuring
        await asyncio.wait([measuring], timeout=patience)
        return measuring.result() if measuring.done() else {}

    async def _discover(self) -> None:
        backends, problems = await self._loop.run_in_executor(self._monitor, cuda.discover)
        found, pools = {backend.name for backend in backends}, self._runtime.registry.pools
        for name in self._backends.keys() - found:
            if found and not pools[name].used:  # it has gone, as at a change of MIG mode
                del self._backends[name]
                pools[name].device, pools[name].capacity = Pool.device, Pool.capacity
        for backend in backends:
            self._add(backend)
        for name in filter(is_gpu_pool, self._settings.pools):
            if backends and name not in found:
                problem = f"the configuration names {name}, which the daemon cannot see"
                problems.by_pool.setdefault(name, problem)
        for problem in problems.by_pool.values():
            if problem not in self.problems.by_pool.values():
                log.log(logging.WARNING if backends else logging.INFO, "%s", problem)
        self.problems = problems
        if backends:
            self._monitor.submit(cuda.measure, ())  # loads NVML before anyone is waiting for it
        # Only for a fault that is known to pass, so that a node with no GPU does no work.
        if problems.status == NOT_READY:
            self._retry = self._loop.call_later(self._retry_pause, self._discover_again)
            self._retry_pause = min(2 * self._retry_pause, _MAX_RETRY_SECONDS)

    def _discover_again(self) -> asyncio.Task[None]:
        if self._discovery.done():
            if self._retry:
                self._retry.cancel()
            self._discovery = self._loop.create_task(self._discover())
        return self._discovery

    def _add(self, found: cuda.CudaBackend) -> None:
        backend = self._backends.setdefault(found.name, found)
        backend.device = found.device
        name, settings = found.name, self._settings.pool(found.name)
        pool = self._runtime.add_pool(name, found.device, found.total, found.granularity, settings)
        if backend is found:
            self._threads.setdefault(pool.name, ThreadPoolExecutor(1, pool.device))
            log.info("pool %s (%s): %s", pool.name, pool.device, format_size(pool.capacity))

    def _close_when_unused(self, backend: cuda.CudaBackend) -> None:
        """An open GPU cannot be reset. One that has segments is kept open by those anyway."""

        def look() -> None:
            is_recent = time.monotonic() < self._runtime.last_freed[backend.name] + _LINGER_SECONDS
            if is_recent or self._runtime.registry.pools[backend.name].used:
                self._closing[backend.name] = self._loop.call_later(1, look)
            else:
                self._threads[backend.name].submit(backend.close)

        if earlier := self._closing.get(backend.name):
            earlier.cancel()
        self._closing[backend.name] = self._loop.call_later(_LINGER_SECONDS, look)

    async def _back(self, segment: Segment) -> None:
        name = segment.spec.pool
        pool = self._runtime.registry.pools[name]
        if await self._export(segment):
            return
        # Others use the GPU too, so it can be full while its pool is not.
        usage = (await self.usage(_FREEING_SECONDS)).get(name, cuda.Usage())
        # What seems to be missing, then all of it: the driver cannot hand out every free byte.
        for short in sorted({segment.size - (usage.free or 0), segment.size}):
            with self._runtime.transaction() as now:
                if not self._runtime.awaits_memory(segment):
                    return
                plan = eviction.plan(
                    segment.user, eviction.of_memory(pool, segment.user, 0, short), now
                )
                if plan.unmet:
                    break
                self._runtime.registry.evict(plan.victims, now)
            if await self._export(segment):
                return
        total, now = self._backends[name].total, time.monotonic()
        raise explain.gpu_full(
            pool, segment.user, segment.name, segment.size, usage.free, total, now, segment
        )

    async def _export(self, segment: Segment) -> bool:
        """False if the GPU is full, and stays so once what was freed has had time to return."""
        name, runtime = segment.spec.pool, self._runtime
        began, pause = time.monotonic(), 0.002
        while runtime.awaits_memory(segment):
            with contextlib.suppress(OutOfMemory):
                runtime.add_descriptor(segment, await self._allocate(name, segment.size))
                return True
            if not self._may_be_freeing(name, began):
                return False
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.1)
        return True

    async def _allocate(self, pool: str, size: int) -> int:
        """Some virtual GPUs report the features and then fail here, which Status then tells."""
        backend, problems = self._backends[pool], self.problems.by_pool
        problems.pop(pool, None)
        self._close_when_unused(backend)
        try:
            return await self._loop.run_in_executor(self._threads[pool], backend.export, size)
        except DeviceUnavailable as error:
            problems[pool] = cuda.cannot_use(pool, backend.device, error)
            raise DeviceUnavailable(problems[pool]) from error

    def _may_be_freeing(self, pool: str, began: float) -> bool:
        """Whether a wait that `began` then should go on, for memory that is yet to return."""
        return time.monotonic() <= min(began, self._runtime.last_freed[pool]) + _FREEING_SECONDS


def _slurm_hint() -> str:
    """A daemon that a task started is in that task's device cgroup, and cannot leave it."""
    job, step, task = (os.environ.get(f"SLURM_{key}") for key in ("JOB_ID", "STEP_ID", "PROCID"))
    if not step:
        return ""
    return (
        f". It was started by task {task} of Slurm step {job}.{step}, and Slurm lets it use only "
        "that task's GPUs. Give srun --gres-flags=allow-task-sharing (Slurm 23.11 or later), or "
        "--gpus-per-node in place of --gpus-per-task and --gpu-bind, or have the node's "
        "administrator run `shmd install`."
    )
