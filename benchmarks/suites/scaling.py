"""How time and memory grow when there are ten times the tensors, records, segments or ranks."""

import contextlib
import datetime
import re
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.measure import Row, duration
from shmd_protos.units import format_size
from tests.harness.daemon import Daemon
from tests.harness.memory import memory_of
from tests.harness.rank import Rank
from tests.harness.waiting import wait_for

# Ten times the work, and the allowance for noise and caches that "Attach with 10,000 segments" has.
AT_MOST = 13
# How long the ranks spend waiting, at either size.
WAIT_SECONDS = 0.4

# By the work and what is measured of it: "time", "CPU time" or "memory".
Costs = dict[tuple[str, str], float]


def rows() -> Iterator[Row]:
    yield from growth(tensors, 1_000)
    yield from growth(records, 100_000)
    yield from growth(segments, 500)
    yield from growth(ranks, 4)


def growth(measure: Callable[[Daemon, int], Costs], usual: int) -> Iterator[Row]:
    """The usual size runs before and after the large one, in case the machine's speed drifts."""
    runs: dict[int, list[Costs]] = {usual: [], 10 * usual: []}
    for count in (usual, 10 * usual, usual):
        with Daemon() as daemon:
            runs[count].append(measure(daemon, count))
    for key in runs[usual][0]:
        work, cost = key
        few, many = (statistics.mean(costs[key] for costs in found) for found in runs.values())
        show = (lambda size: format_size(int(size))) if cost == "memory" else duration
        yield Row(
            work.format(f"{10 * usual:,} {measure.__name__}"),
            show(many),
            f"{usual:,} {measure.__name__}",
            f"{many / few:.1f}x the {cost}",
            f"<= {AT_MOST}x",
            many / few <= AT_MOST,
            show(few),
        )


def seconds_of(work: Callable[[], object], rounds: int = 1) -> float:
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def own_costs(name: str, work: Callable[[], object]) -> Costs:
    """The memory is the rise to this process's peak, the shared pages that it touches included."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    return {(name, "time"): seconds_of(work), (name, "memory"): peak() - before}


def in_new_processes(daemon: Daemon, count: int, *steps: Callable[..., Costs]) -> Costs:
    """Each step first runs at a small size, to leave out what a process pays only once."""
    costs: Costs = {}
    with contextlib.ExitStack() as stack:
        for step in steps:
            rank = stack.enter_context(contextlib.closing(Rank(daemon.address)))
            rank.run(step, 10)
            costs |= rank.run(step, count)
    return costs


def tensors(daemon: Daemon, count: int) -> Costs:
    def model(count):
        return torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(count // 2)))

    def share(me, count):
        original = model(count)
        return own_costs("`share` a model of {}", lambda: me.client.share(original))

    def load(me, count):
        me.model = me.client.load(str(count), lambda: model(count), keep=60)

    def build(me, count):
        return own_costs("`load` a model of {}, building it", lambda: load(me, count))

    def find(me, count):
        return own_costs("`load` a model of {}, already there", lambda: load(me, count))

    costs = in_new_processes(daemon, count, share, build)
    # This one is so short that a single stall of the machine would decide it.
    found = [in_new_processes(daemon, count, find) for _ in range(5)]
    return costs | {key: statistics.median(each[key] for each in found) for key in found[0]}


def records(daemon: Daemon, count: int) -> Costs:
    def open_them(me, count):
        items = ({"id": number, "path": f"train/{number:08}.jpg"} for number in range(count))
        return me.client.records(str(count), lambda: items, keep=60)

    def build(me, count):
        return own_costs("Build {}", lambda: open_them(me, count))

    def read(me, count):
        return own_costs("Read {}", lambda: sum(item["id"] for item in open_them(me, count)))

    return in_new_processes(daemon, count, build, read)


def segments(daemon: Daemon, count: int) -> Costs:
    def create(me):
        me.tensors = [me.client.acquire(str(number), 16) for number in range(count)]

    def take_over():
        daemon.signal_server(signal.SIGKILL)
        client.attach("0")
        client.pools()

    def free():
        holder.signal(signal.SIGKILL)
        wait_for(lambda: not client.pools()[0].used)

    client = daemon.client()
    with contextlib.closing(Rank(daemon.address)) as holder:
        holder.hold("first", 16)
        pids = (daemon.process.pid, daemon.server_pid, holder.pid)
        before = private_memory(*pids)
        return {
            ("Create {}", "time"): seconds_of(lambda: holder.run(create)),
            ("Create {}", "memory"): private_memory(*pids) - before,
            ("List {}", "time"): seconds_of(client.list, rounds=5),
            ("A new server takes over {}", "time"): seconds_of(take_over),
            ("Free {} at their holder's death", "time"): seconds_of(free),
        }


def private_memory(*pids: int) -> int:
    return sum(memory_of(pid)["Anonymous"] for pid in pids)


def ranks(daemon: Daemon, count: int) -> Costs:
    """Every rank does the same at either size."""

    def prepare(me, index):
        torch.set_num_threads(1)
        me.index, me.barrier = index, me.client.barrier("barrier", count)
        me.queue, me.lock = me.client.queue("queue", 64), me.client.lock("lock")
        me.small, me.large = torch.zeros(1 << 10), torch.zeros(1 << 18)

    def acquire(me):
        for _ in range(20):
            me.client.acquire("tensor", 1 << 20, keep=60)

    def meet(me):
        for _ in range(200):
            me.barrier.wait()

    def stream(me):
        for number in range(1000):
            me.queue.put(number) if me.index % 2 else me.queue.get()

    def trickle(me):
        for number in range(10 if me.index else 10 * (count - 1)):
            if me.index:
                me.queue.get()
            else:
                time.sleep(WAIT_SECONDS / 10 / count)
                me.queue.put(number)

    def take_turns(me):
        for _ in range(10):
            with me.lock:
                time.sleep(WAIT_SECONDS / 10 / count)

    def join(me, store):
        limit = datetime.timedelta(seconds=50)
        dist.init_process_group("shmd", store, limit, count, me.index)

    def reduce(me, tensor, times):
        for _ in range(times):
            dist.all_reduce(getattr(me, tensor))

    def with_one_late(me, wait):
        time.sleep(0 if me.index else WAIT_SECONDS)
        wait(me)

    def timed(me, step, *args):
        began = time.process_time()
        step(me, *args)
        return time.process_time() - began

    def cpu(*call):
        return sum(rank.result() for rank in [rank.start(timed, *call) for rank in everyone])

    def wall(*call, rounds=3):
        return seconds_of(lambda: cpu(*call), rounds)

    with contextlib.ExitStack() as stack:
        everyone = [
            stack.enter_context(
                contextlib.closing(Rank(daemon.address, {"GLOO_SOCKET_IFNAME": "lo"}))
            )
            for _ in range(count)
        ]
        for rank in [rank.start(prepare, index) for index, rank in enumerate(everyone)]:
            rank.result()
        costs = {
            ("{} acquire one name 20 times", "time"): wall(acquire),
            ("{} pass 200 barriers", "time"): wall(meet),
            ("{} wait at a barrier for one that is late", "CPU time"): cpu(
                with_one_late, lambda me: me.barrier.wait()
            ),
            ("{} each put or get 1,000 items", "time"): wall(stream),
            ("{} each get 10 items from a slow putter", "CPU time"): cpu(trickle),
            ("{} each hold one lock 10 times", "CPU time"): cpu(take_turns),
        }
        before = daemon.used()
        return costs | {
            ("`init_process_group`, {}", "time"): wall(
                join, f"file://{daemon.root}/store", rounds=1
            ),
            ("The shared memory of a group of {}", "memory"): daemon.used() - before,
            ("100 all-reduces of 4 KiB, {}", "time"): wall(reduce, "small", 100),
            ("10 all-reduces of 1 MiB, {}", "time"): wall(reduce, "large", 10),
            ("{} wait in an all-reduce for one that is late", "CPU time"): cpu(
                with_one_late, lambda me: reduce(me, "small", 1)
            ),
        }
