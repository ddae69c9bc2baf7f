"""What the processes under attack do. Each is a generator that yields after a checked step."""

import contextlib
import ctypes
import itertools
import os
import queue
import signal
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

import shmd
import shmd_client.distributed.group  # noqa: F401
from tests.chaos.cache_workload import samples
from tests.chaos.weights_workload import weights

DataLoader = shmd.DataLoader  # loaded here, once, so that a new process starts at once

SIZES = (1, 1000, 70_000, 600_000)
_REFUSED, _UNANSWERED = 2, 3


class NameLost(AssertionError):
    """A broken promise, unless the keeper was killed."""


def check(tensor, value):
    assert tensor.eq(value).all(), f"expected {value} throughout, found {tensor.unique()[:5]}"


def tensors(client, chooser, folder):
    def init(tensor):
        check(tensor, 0)
        tensor.fill_(len(tensor))

    held = {}
    while True:
        size = chooser.choice(SIZES)
        name, keep = f"t{size}-{chooser.randrange(3)}", chooser.choice([None, 0.2])
        with contextlib.suppress(shmd.OutOfMemory):
            held[name] = client.acquire(name, size, init=init, keep=keep)
        for name in held:
            check(held[name], len(held[name]))
        for name in held:
            if client.attach(name, timeout=0).data_ptr() != held[name].data_ptr():
                raise NameLost(f"{name} was freed while held")
        if len(held) > 3:
            del held[chooser.choice(list(held))]
        yield


def messages(client, chooser, folder):
    messages = client.queue("messages", maxsize=8)
    with contextlib.closing(messages):
        for number in itertools.count():
            with contextlib.suppress(queue.Empty, queue.Full, shmd.OutOfMemory):
                if chooser.random() < 0.5:
                    value, tensor = messages.get(timeout=0.01)
                    check(tensor, value)
                else:
                    tensor = torch.full((chooser.choice(SIZES),), number)
                    shared = chooser.random() < 0.5
                    messages.put((number, client.share(tensor) if shared else tensor), timeout=0.01)
            yield


def versions(client, chooser, folder):
    channel, held = client.channel("weights", history=2), []
    with contextlib.closing(channel):
        while True:
            with contextlib.suppress(shmd.OutOfMemory, shmd.Timeout):
                if chooser.random() < 0.5:
                    value = chooser.randrange(1 << 20)
                    channel.publish((value, [torch.full((size,), value) for size in SIZES[:3]]))
                else:
                    read = chooser.choice([channel.latest, channel.current])
                    held = [*held[-2:], read(timeout=0.01)[1]]
            for value, parts in held:
                for part in parts:
                    check(part, value)
            yield


def objects(client, chooser, folder):
    while True:
        with contextlib.suppress(shmd.OutOfMemory):
            model = client.load("model", lambda: {s: torch.full((s,), s) for s in SIZES})
            rows = client.records("rows", lambda: ({"id": n} for n in range(500)))
            for size in model:
                check(model[size], size)
            assert [row["id"] for row in rows] == list(range(500))
            del model, rows
        yield


def ledger(client, chooser, folder):
    lock, turns = client.lock("ledger"), client.counter("turns")
    with contextlib.closing(turns):
        pair = client.acquire("pair", 2, torch.int64)
        while True:
            try:
                lock.acquire()
            except shmd.PeerDied:
                lock.acquire(recover=True)
                pair[1] = pair[0]
            assert pair[0] == pair[1], "two processes had the lock"
            pair[0] = turn = turns.add()
            time.sleep(0.001)
            assert pair[0] == turn, "two processes had the lock"
            pair[1] = turn
            lock.release()
            yield


def meetings(client, chooser, folder):
    while True:
        barrier = client.barrier("meeting", 2)
        with contextlib.suppress(shmd.PeerDied), contextlib.closing(barrier):
            while True:
                barrier.wait()
                yield


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index, torch.full((50_000,), index)


def batches(client, chooser, folder):
    loader = DataLoader(Images(), batch_size=4, num_workers=1, multiprocessing_context="fork")
    while True:
        kept = []
        for labels, images in loader:
            kept = [*kept[-2:], (labels, images)]
            for old_labels, old_images in kept:
                assert old_images.eq(old_labels[:, None]).all(), "a kept batch changed"
            yield


def collectives(client, chooser, folder):
    parent = os.getpid()
    while True:
        with tempfile.TemporaryDirectory(dir=folder) as meeting_place:
            ranks = {os.fork() or _rank(rank, meeting_place, parent) for rank in range(2)}
            while ranks:
                pid, status = os.wait()
                ranks.remove(pid)
                if (code := os.waitstatus_to_exitcode(status)) in (_REFUSED, _UNANSWERED):
                    for other in ranks:
                        os.kill(other, signal.SIGKILL)
                        os.waitpid(other, 0)
                    kind = NameLost if code == _REFUSED else shmd.DaemonUnavailable
                    raise kind("a rank got an error from the daemon")
                assert code <= 0, "a rank failed"
                # Until both have joined, the other may be waiting in torch's rendezvous.
                if ranks and not {"0", "1"} <= set(os.listdir(meeting_place)):
                    os.kill(*ranks, signal.SIGKILL)
        yield


def _rank(rank, meeting_place, parent):
    status = 0
    try:
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
        if os.getppid() != parent:
            os._exit(0)
        store = dist.FileStore(f"{meeting_place}/store", 2)
        try:
            dist.init_process_group("shmd", store=store, rank=rank, world_size=2)
        except (RuntimeError, shmd.OutOfMemory):
            os.kill(os.getpid(), signal.SIGKILL)
        open(f"{meeting_place}/{rank}", "w").close()
        for step, size in enumerate(SIZES * 20):
            tensor = torch.full((size,), step + rank)
            dist.all_reduce(tensor)
            check(tensor, 2 * step + 1)
    except (shmd.PeerDied, shmd.OutOfMemory):
        pass
    except shmd.ShmdError as error:
        traceback.print_exc()
        status = _UNANSWERED if isinstance(error, shmd.DaemonUnavailable) else _REFUSED
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)


def glutton(client, chooser, folder):
    while True:
        name, held = f"g{chooser.getrandbits(60)}", []
        with contextlib.suppress(shmd.OutOfMemory):
            while True:
                held.append(client.acquire(f"{name}-{len(held)}", 8 << 20, "uint8"))
        time.sleep(0.05)
        del held
        yield
        time.sleep(0.5)


CAST = [
    *[tensors, messages, versions, objects, ledger, meetings, samples, weights] * 2,
    batches,
    collectives,
    glutton,
]
