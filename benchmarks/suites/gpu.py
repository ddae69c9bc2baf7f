"""GPU tensors against torch's own, and how the driver at hand behaves. Needs a real GPU.

Only ranks use CUDA, so that this process can still fork for other suites.
"""

import contextlib
import os
import signal
import statistics
import time
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler

import torch

import shmd
from benchmarks.measure import Row, duration, medians, within
from shmd.daemon.backends import cuda
from shmd_client.memory.cuda import devices
from shmd_protos.units import format_size
from tests.harness.daemon import Daemon
from tests.harness.gpu import Gpus, real_gpus
from tests.harness.rank import Rank
from tests.harness.waiting import wait_for

GPU = "cuda:0"
LARGE, MEDIUM = 1 << 30, 256 << 20
SIDE, ROUNDS = 8192, 21


def rows() -> Iterator[Row]:
    if not real_gpus():
        return
    with contextlib.ExitStack() as stack:
        gpus = Gpus(
            {},
            lambda **options: stack.enter_context(Daemon(**options)),
            lambda on, env: stack.enter_context(contextlib.closing(Rank(on.address, env))),
        )
        pool = gpus.pool().name
        for measure in MEASURES:
            yield from measure(gpus)
        gpus.daemon.wait_until_empty()
        with_daemon = settled_usage(pool)
    yield daemon_cost(with_daemon, settled_usage(pool))


def attach(gpus: Gpus) -> Iterator[Row]:
    def offer(me):
        me.shared = me.client.acquire("large", LARGE, torch.uint8, GPU)
        me.plain = torch.zeros(LARGE, dtype=torch.uint8, device=GPU)
        torch.cuda.synchronize()
        return [bytes(ForkingPickler.dumps(me.plain)) for _ in range(ROUNDS + 1)]

    def take(me, handles):
        def timed(get, argument):
            began = time.perf_counter()
            tensor = get(argument)
            tensor[-1].item()
            return time.perf_counter() - began  # before it is let go of

        ours, theirs = [], []
        for handle in handles:
            ours.append(timed(me.client.attach, "large"))
            theirs.append(timed(ForkingPickler.loads, handle))
        # The first round creates the context.
        return statistics.median(ours[1:]), statistics.median(theirs[1:])

    owner, other = gpus.rank(), gpus.rank()
    ours, theirs = other.run(take, owner.run(offer))
    other.exit()
    owner.exit()
    yield within("Attach 1 GiB of a GPU in another process", ours, "torch CUDA IPC", theirs, 1)


def copies(gpus: Gpus) -> Iterator[Row]:
    def measure(me):
        shared = me.client.acquire("pinned", MEDIUM, torch.uint8, pin=True)
        plain = torch.zeros(MEDIUM, dtype=torch.uint8, pin_memory=True)
        remote = torch.zeros(MEDIUM, dtype=torch.uint8, device=GPU)
        pairs = ((remote, shared), (remote, plain), (shared, remote), (plain, remote))
        return synchronised(*(lambda a=a, b=b: a.copy_(b, non_blocking=True) for a, b in pairs))

    times = run_once(gpus, measure)
    for way, ours, theirs in (("to", *times[:2]), ("from", *times[2:])):
        yield beside_pinned(f"Copy 256 MiB, pinned, {way} a GPU", ours, theirs)


def offloaded(gpus: Gpus) -> Iterator[Row]:
    def build():
        return [torch.ones(MEDIUM // 16, dtype=torch.uint8) for _ in range(16)]

    def measure(me):
        shared = me.client.load("offloaded", build, pin=True)
        plain, remote = [t.pin_memory() for t in build()], [t.to(GPU) for t in build()]

        def upload(weights):
            for target, source in zip(remote, weights, strict=True):
                target.copy_(source, non_blocking=True)

        return synchronised(lambda: upload(shared), lambda: upload(plain))

    yield beside_pinned("Copy a pinned load of 16 x 16 MiB to a GPU", *run_once(gpus, measure))


def beside_pinned(work: str, ours: float, theirs: float) -> Row:
    rates = [f"{MEDIUM / seconds / 1e9:.1f} GB/s" for seconds in (ours, theirs)]
    share = theirs / ours
    result = f"{share:.0%} of the rate"
    return Row(work, rates[0], f"torch pinned {rates[1]}", result, ">= 95%", share >= 0.95)


def kernels(gpus: Gpus) -> Iterator[Row]:
    def measure(me):
        shape = (3, SIDE, SIDE)
        shared = me.client.acquire("operands", shape, torch.float16, GPU).normal_()
        both = (shared, shared.clone())
        adds = synchronised(*(lambda t=t: torch.add(t[0], t[1], out=t[2]) for t in both), calls=20)
        return adds, synchronised(*(lambda t=t: torch.mm(t[0], t[1], out=t[2]) for t in both))

    for work, (ours, theirs) in zip(("Add", "Multiply"), run_once(gpus, measure), strict=True):
        yield within(f"{work} shared 8192 x 8192 matrices", ours, "ordinary", theirs, 1.02)


def restart(gpus: Gpus) -> Iterator[Row]:
    def reattach(me, server):
        began = time.perf_counter()
        os.kill(server, signal.SIGKILL)
        wait_for(lambda: not os.path.exists(f"/proc/{server}"))
        me.client.attach("x")
        served = time.perf_counter() - began
        me.client.acquire("new", 1, device=GPU)
        return served, time.perf_counter() - began

    rank = gpus.rank().hold("x", 1, device=GPU)
    served, created = rank.run(reattach, gpus.daemon.server_pid)
    rank.exit()
    yield Row("Attach after a GPU server's death", duration(served), "", "", "<= 1 s", served <= 1)
    yield Row("Create on a GPU after that death", duration(created), "", "", "", None)


def charging(gpus: Gpus) -> Iterator[Row]:
    rank = gpus.rank().hold("warm", 1, device=GPU)
    before = {context.pid: context.memory for context in gpus.pool().contexts}
    rank.hold("large", LARGE, torch.uint8, GPU)
    after = {context.pid: context.memory for context in gpus.pool().contexts}
    who = {rank.pid: "the holder", gpus.daemon.server_pid: "the daemon"}
    charged = [who.get(p, f"pid {p}") for p in after if after[p] - before.get(p, 0) > LARGE // 2]
    rank.exit()
    yield finding("NVML charges exported memory to", ", ".join(charged) or "no process")
    yield finding("NVML's pids are the caller's", "yes" if rank.pid in after else "no")


def private_pinning(gpus: Gpus) -> Iterator[Row]:
    def attempt(me):
        held = me.client.acquire("x", 4 << 20, torch.uint8)
        reader = me.client.attach("x", readonly=True)
        driver = devices.driver()
        with devices.context_on_one_of(driver.gpus):
            try:
                driver.call("cuMemHostRegister", reader.data_ptr(), reader.nbytes, 1)
            except shmd.ShmdError as error:
                return str(error)
            held.fill_(1)
            copied = not reader.any()
            driver.call("cuMemHostUnregister", reader.data_ptr())
        return "copies its pages" if copied else "keeps its pages shared"

    yield finding("Pinning a copy-on-write mapping", run_once(gpus, attempt))


MEASURES = (charging, attach, copies, offloaded, kernels, private_pinning, restart)


def daemon_cost(running: cuda.Usage, stopped: cuda.Usage) -> Row:
    work = "GPU memory that the daemon costs"
    if None in (running.contexts, stopped.contexts, running.used, stopped.used):
        return Row(work, "", "", "NVML does not tell", "no context", None)
    contexts = len(running.contexts) - len(stopped.contexts)
    memory = format_size(max(running.used - stopped.used, 0))
    result = f"{contexts} contexts"
    return Row(work, memory, "", result, "no context", contexts == 0)


def settled_usage(pool: str) -> cuda.Usage:
    """The driver frees a process's memory some time after its end."""
    readings = [None, cuda.measure([pool]).get(pool, cuda.Usage())]
    while readings[-1] != readings[-2] and len(readings) < 20:
        time.sleep(0.5)
        readings.append(cuda.measure([pool]).get(pool, cuda.Usage()))
    return readings[-1]


def synchronised(*launches, calls: int = 4) -> list[float]:
    def batch(launch):
        for _ in range(calls):
            launch()
        torch.cuda.synchronize()

    batches = [lambda launch=launch: batch(launch) for launch in launches]
    return [seconds / calls for seconds in medians(*batches, rounds=ROUNDS)]


def run_once(gpus: Gpus, function):
    rank = gpus.rank()
    result = rank.run(function)
    rank.exit()
    return result


def finding(question: str, answer: str) -> Row:
    return Row(question, "", "", answer, "", None)
