"""The daemon itself: cleaning up, scaling, idling, restarting and being scraped."""

import contextlib
import functools
import math
import os
import resource
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.measure import Row, duration, medians, within
from tests.harness.daemon import SHMD, Daemon
from tests.harness.programs import ROOT
from tests.harness.rank import Rank
from tests.harness.release import check_out, importing_from

MANY = 10_000
MASS = 8000
IDLE_SECONDS = 15
NO_JOURNAL = """
import sys
if "-c" in sys.orig_argv:
    from shmd.daemon.persistence.journal import Journal
    Journal.write = lambda *_: None
"""


def rows() -> Iterator[Row]:
    with Daemon() as daemon:
        yield from cleanup(daemon)
        yield from idle(daemon)
        yield keeper_cost(daemon)
        yield from commands(daemon)
    with Daemon() as few, Daemon() as many, contextlib.ExitStack() as stack:
        for daemon, count in ((few, 10), (many, MANY)):
            stack.enter_context(contextlib.closing(Rank(daemon.address))).run(fill, count)
        attaches = [functools.partial(daemon.client().attach, "5") for daemon in (many, few)]
        crowded, sparse = medians(*attaches, rounds=21, calls=200)
        yield within("Attach with 10,000 segments", crowded, "with 10", sparse, 1.3)
        yield from scrape(many)
        yield restart(few, "Served again after the server's death", 1)
        yield restart(many, "The same with 10,000 segments", 3)
    yield from mass_frees()


def under(work: str, seconds: float, limit: float) -> Row:
    return Row(work, duration(seconds), "", "", f"< {duration(limit)}", seconds < limit)


def fill(me, count: int) -> None:
    me.tensors = [me.client.acquire(str(number), 16) for number in range(count)]


def cleanup(daemon: Daemon) -> Iterator[Row]:
    client, delays = daemon.client(), []
    for _ in range(200):
        with contextlib.closing(Rank(daemon.address)) as holder:
            holder.hold("x", 1 << 20)
            killed = time.perf_counter()
            holder.signal(signal.SIGKILL)
            while client.pools()[0].used:
                pass
            delays.append(time.perf_counter() - killed)
    p99 = statistics.quantiles(delays, n=100)[-1]
    yield under("From SIGKILL to the pool showing it free, p99", p99, 0.1)


def idle(daemon: Daemon) -> Iterator[Row]:
    processes = [Path(f"/proc/{pid}") for pid in (daemon.process.pid, daemon.server_pid)]

    def cpu_seconds() -> float:
        threads = [stat for process in processes for stat in process.glob("task/*/schedstat")]
        return sum(int(stat.read_text().split()[0]) for stat in threads) / 1e9

    time.sleep(2)  # past the daemon's last looks at the leases that have just ended
    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    share = (cpu_seconds() - before) / IDLE_SECONDS
    pages = sum(int((process / "statm").read_text().split()[1]) for process in processes)
    resident = pages * os.sysconf("SC_PAGESIZE") / 2**20
    work = "Idle keeper and server"
    yield Row(f"{work}, resident", f"{resident:.0f} MiB", "", "", "< 100 MiB", resident < 100)
    yield Row(f"{work}, share of a core", f"{share:.3%}", "", "", "< 0.1%", share < 0.001)


def commands(daemon: Daemon) -> Iterator[Row]:
    def cpu_seconds(name: str, tree: Path) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        env = daemon.env | importing_from(tree)
        subprocess.run([*SHMD, name], cwd=tree, env=env, stdout=subprocess.DEVNULL, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    held = [daemon.client().acquire(str(number), 16) for number in range(10)]
    with tempfile.TemporaryDirectory() as folder:
        trees = ROOT, check_out("0.3.0", Path(folder))
        for name in ("status", "ls"):
            now, then = (statistics.median(cpu_seconds(name, t) for _ in range(9)) for t in trees)
            yield within(f"`shmd {name}`, processor time", now, "at 0.3.0", then, 0.4)
    del held


def keep_many(me, keep: float) -> None:
    me.tensors = [me.client.acquire(str(number), 16, keep=keep) for number in range(MASS)]


def slowest_until_freed(daemon: Daemon, end: Callable[[], object]) -> float:
    """A bystander's slowest call, until the daemon has freed and logged all that `end` ends."""
    client = daemon.client()
    mine, slowest = client.acquire("mine", 1), 0.0
    calls = (lambda: client.attach("mine"), lambda: client.acquire("new", 1), client.pools)
    end()
    until = math.inf
    while time.perf_counter() < until:
        for call in calls:
            began = time.perf_counter()
            call()
            slowest = max(slowest, time.perf_counter() - began)
        if until == math.inf and daemon.status().segments < 10:
            until = time.perf_counter() + 1.5  # past the daemon's last looks
    del mine
    return slowest


def mass_frees() -> Iterator[Row]:
    def evict_all(me) -> None:
        me.all = me.client.acquire("all", (64 << 20) - 16384, "uint8")

    for how, keep in (("lose their process", 0), ("expire", 1), ("are evicted", 600)):
        with (
            Daemon("--capacity", "64MiB") as daemon,
            contextlib.closing(Rank(daemon.address)) as holder,
        ):
            holder.run(keep_many, keep)
            end: Callable[[], object] = functools.partial(holder.signal, signal.SIGKILL)
            if how == "are evicted":
                holder.run(lambda me: (me.tensors.clear(), me.client.pools()))
                end = functools.partial(holder.start, evict_all)
            slowest = slowest_until_freed(daemon, end)
        yield under(f"Slowest call while 8,000 segments {how}", slowest, 0.05)


def keeper_cost(daemon: Daemon) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(NO_JOURNAL)
        with Daemon(env={"PYTHONPATH": folder}) as bare:
            creates = [functools.partial(d.client().acquire, "x", 16) for d in (daemon, bare)]
            kept, unkept = medians(*creates, rounds=31, calls=50)
    return within("Create a small tensor", kept, "with no journal for the keeper", unkept, 1.2)


def scrape(daemon: Daemon) -> Iterator[Row]:
    client, slowest = daemon.client(), 0.0
    scraper = threading.Thread(target=lambda: [daemon.scrape() for _ in range(30)])
    scraper.start()
    while scraper.is_alive():
        began = time.perf_counter()
        client.attach("5")
        slowest = max(slowest, time.perf_counter() - began)
    yield under("Slowest call during scrapes of 10,000 segments", slowest, 0.05)


def restart(daemon: Daemon, work: str, limit: float) -> Row:
    client, gaps = daemon.client(), []
    for _ in range(3):
        server = daemon.status().pid
        killed = time.perf_counter()
        os.kill(server, signal.SIGKILL)
        client.attach("5")
        client.pools()
        gaps.append(time.perf_counter() - killed)
    return under(f"{work}, worst of 3", max(gaps), limit)
