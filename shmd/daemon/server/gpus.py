"""Finds the GPUs and gives their segments memory, without waiting for the driver.

The registry books a GPU segment at once, like any other. Its memory follows, and the call that
created it is answered only when the keeper has that too.
"""

import asyncio
import contextlib
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

from shmd.daemon.backends import cuda
from shmd.daemon.registry import eviction, explain
from shmd.daemon.registry.state import Client, Pool, Segment, Wanted
from shmd.daemon.server.runtime import Runtime
from shmd_protos.errors import DeviceUnavailable, OutOfMemory
from shmd_protos.names import is_gpu_pool
from shmd_protos.system.cuda_driver import NO_DEVICE, NOT_READY
from shmd_protos.units import format_size

log = logging.getLogger(__name__)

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
    def __init__(self, runtime: Runtime, restarts: int) -> None:
        # Why each GPU has no pool. The key is empty for what concerns them all.
        self.problems = {"": "the daemon is still waiting for the NVIDIA driver to start"}
        # The name of the driver's error, if CUDA did not start.
        self.cuda_status = ""
        self._runtime, self._registry = runtime, runtime.registry
        self._backends: dict[str, cuda.CudaBackend] = {}
        self._monitor = ThreadPoolExecutor(1, "nvml")
        self._measuring: asyncio.Future[dict[str, cuda.Usage]] | None = None
        self._backing: dict[Segment, asyncio.Task[None]] = {}
        self._open: set[cuda.CudaBackend] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._retry_pause = 1.0
        self._expected_by = time.monotonic() + (_FIGURES_SECONDS if restarts else _DRIVER_SECONDS)
        self._loop = asyncio.get_running_loop()
        self._discovery = self._loop.create_task(self._discover())

    async def prepare(self, client: Client, request: Wanted) -> None:
        """Returns once the request may be booked, which evicts what a full pool must lose.

        Refuses if that would be in vain, because the GPU would stay too full.
        """
        if not is_gpu_pool(name := request.spec.pool):
            return
        await self._require(name, getattr(request, "wait", 0.0))
        pool, began = self._registry.pools[name], time.monotonic()
        size, total = pool.round_up(request.spec.nbytes), self._backends[name].total

        def plan(short: int) -> eviction.Plan:
            shortages = self._registry.shortages(client, request, short)
            return eviction.plan(client.user, shortages, time.monotonic())

        while plan(0).victims:
            free = await self._free_bytes(name)
            with self._runtime.transaction() as now:
                if free is None or not plan(size - free).unmet:
                    return
                if not self._may_be_freeing(name, began) and plan(0).victims:
                    subject = getattr(request, "name", "")
                    raise explain.gpu_full(pool, client.user, subject, size, free, total, now)
            await asyncio.sleep(0.02)

    async def back(self, segment: Segment) -> None:
        """Returns once the segment has its memory. A retried call joins the first."""
        await self._require(segment.spec.pool)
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

    async def _free_bytes(self, pool: str) -> int | None:
        return (await self.usage(_FREEING_SECONDS)).get(pool, cuda.Usage()).free

    async def _require(self, pool: str, wait: float = 0.0) -> None:
        """Returns once segments can be made in `pool`."""
        if pool in self._backends:
            return
        # The caller's CUDA works, or it could not name a GPU. Perhaps ours finds that GPU now.
        search = self._discover_again()
        await asyncio.wait([search], timeout=_DRIVER_SECONDS + min(max(0, wait), 600))
        if pool not in self._backends:
            reasons = [
                why for name, why in self.problems.items() if name == pool or not self._backends
            ]
            reason = "; ".join(reasons) or f"the daemon sees only {', '.join(self._backends)}"
            hint = _slurm_hint() if not reasons or self.cuda_status == NO_DEVICE else ""
            raise DeviceUnavailable(f"no pool for {pool}: {reason}{hint}")

    async def _discover(self) -> None:
        try:
            backends, problems = await self._loop.run_in_executor(self._monitor, cuda.discover)
            self.cuda_status = ""
        except (DeviceUnavailable, OutOfMemory) as error:
            backends, problems = [], {"": str(error)}
            self.cuda_status = getattr(error, "status", "")
        found, pools = {backend.name for backend in backends}, self._registry.pools
        for name in self._backends.keys() - found:
            if found and not pools[name].used:  # it has gone, as at a change of MIG mode
                del self._backends[name]
                pools[name].device, pools[name].capacity = Pool.device, Pool.capacity
        for backend in backends:
            name, device = backend.name, backend.device
            pool = self._runtime.add_pool(name, device, backend.total, backend.granularity)
            if name not in self._backends:
                log.info("pool %s (%s): %s", name, device, format_size(pool.capacity))
            self._backends.setdefault(name, backend).device = device
        for name in filter(is_gpu_pool, self._runtime.settings.pools):
            if backends and name not in found:
                problem = f"the configuration names {name}, which the daemon cannot see"
                problems.setdefault(name, problem)
        for problem in problems.values():
            if problem not in self.problems.values():
                log.log(logging.WARNING if backends else logging.INFO, "%s", problem)
        self.problems = problems
        if backends:
            self._monitor.submit(cuda.measure, ())  # loads NVML before anyone is waiting for it
        # Only for a fault that is known to pass, so that a node with no GPU does no work.
        if self.cuda_status == NOT_READY:
            self._retry = self._loop.call_later(self._retry_pause, self._discover_again)
            self._retry_pause = min(2 * self._retry_pause, _MAX_RETRY_SECONDS)

    def _discover_again(self) -> asyncio.Task[None]:
        if self._discovery.done():
            if self._retry:
                self._retry.cancel()
            self._discovery = self._loop.create_task(self._discover())
        return self._discovery

    async def _back(self, segment: Segment) -> None:
        pool, user, size = segment.pool, segment.user, segment.size
        if await self._export(segment):
            return
        # Others use the GPU too, so it can be full while its pool is not.
        free = await self._free_bytes(pool.name)
        # What seems to be missing, then all of it: the driver cannot hand out every free byte.
        for short in sorted({size - (free or 0), size}):
            with self._runtime.transaction() as now:
                if not segment.awaits_memory:
                    return
                plan = eviction.plan(user, eviction.of_memory(pool, user, 0, short), now)
                if plan.unmet:
                    break
                self._registry.evict(plan.victims, now)
            if await self._export(segment):
                return
        total, now = self._backends[pool.name].total, time.monotonic()
        raise explain.gpu_full(pool, user, segment.name, size, free, total, now, segment)

    async def _export(self, segment: Segment) -> bool:
        """False if the GPU is full, and stays so once what was freed has had time to return."""
        name, began, pause = segment.spec.pool, time.monotonic(), 0.002
        while segment.awaits_memory:
            with contextlib.suppress(OutOfMemory):
                self._runtime.add_descriptor(segment, await self._allocate(name, segment.size))
                return True
            if not self._may_be_freeing(name, began):
                return False
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.1)
        return True

    async def _allocate(self, pool: str, size: int) -> int:
        """Some virtual GPUs report the features and then fail here, which Status then tells."""
        backend, problems = self._backends[pool], self.problems
        problems.pop(pool, None)
        if backend not in self._open:
            self._open.add(backend)
            self._loop.call_later(_LINGER_SECONDS, self._close_when_unused, backend)
        try:
            return await self._loop.run_in_executor(backend.thread, backend.export, size)
        except DeviceUnavailable as error:
            problems[pool] = cuda.cannot_use(pool, backend.device, error)
            raise DeviceUnavailable(problems[pool]) from error

    def _close_when_unused(self, backend: cuda.CudaBackend) -> None:
        """An open GPU cannot be reset. One that has segments is kept open by those anyway."""
        is_recent = time.monotonic() < self._runtime.last_freed[backend.name] + _LINGER_SECONDS
        if is_recent or self._registry.pools[backend.name].used:
            self._loop.call_later(1, self._close_when_unused, backend)
        else:
            self._open.remove(backend)
            backend.thread.submit(backend.close)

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
