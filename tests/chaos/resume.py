"""Kills ranks, writers and the daemon under a job that checkpoints, and checks that it resumes.

It also takes the folder away, fills the disk and fills the pool, and may kill the job meanwhile.
The job trains on until every kill has been dealt. It must then have exactly the weights of a run
that nothing disturbed, and so must every step that it left on disk.
"""

import argparse
import collections
import contextlib
import datetime
import errno
import faulthandler
import logging
import multiprocessing
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

import shmd
from tests.harness import training
from tests.harness.daemon import Daemon
from tests.harness.waiting import is_running, wait_for

RANKS = 2
# How often each is drawn. The job is relaunched after one that has "rank" or "daemon" in it.
FAULTS = {
    "a rank": 3,
    "all ranks": 1,
    "a writer": 3,
    "ranks and writers": 3,
    "the server": 2,
    "the whole daemon": 1,
    "the folder": 2,
    "the disk": 2,
    "the pool": 2,
}
# The campaign mounts its disk in a namespace of its own.
UNSHARE = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
# Forked from this process, which has imported everything.
context = multiprocessing.get_context("fork")


def persists(step):
    return step % 3 != 0


class Job:
    patience = 90

    def __init__(self, daemon, root, name):
        self.daemon, self.root, self.folder = daemon, root, root / "disk" / name
        self.weights = root / f"{name}.weights"
        self.ranks, self.writers, self.attempts = [], set(), 0
        # Rank 0 sets the step that it resumed from, and the last for which `save` has returned.
        self.resumed, self.saved = context.RawValue("q", -1), context.RawValue("q", 0)
        # The step to end with, or -1 to go on.
        self.last = context.RawValue("q", -1)

    def launch(self, saving=True):
        self.attempts += 1
        self.resumed.value = -1
        self.ranks = [context.Process(target=self._rank, args=(n, saving)) for n in range(RANKS)]
        for rank in self.ranks:
            rank.start()

    def live_writers(self):
        self.writers |= {pid for rank in self.ranks for pid in training.writers_of(rank.pid)}
        self.writers = set(filter(is_running, self.writers))
        return sorted(self.writers)

    def stop(self):
        self.live_writers()
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.join(20)

    def until(self, condition, what):
        def checked():
            failed = [rank for rank in self.ranks if rank.exitcode]
            assert not failed, "".join(p.read_text() for p in self.root.glob(self._error("*")))
            return condition()

        try:
            return wait_for(checked, what, timeout=self.patience)
        except AssertionError:
            for rank in self.ranks:
                if rank.is_alive():
                    os.kill(rank.pid, signal.SIGABRT)  # it prints where it is
                    rank.join(5)
            raise

    def finish(self):
        self.until(lambda: all(rank.exitcode == 0 for rank in self.ranks), "the job ends")

    def _error(self, rank):
        return f"{self.folder.name}-error-{self.attempts}-{rank}"

    def _rank(self, rank, saving):
        faulthandler.enable()
        try:
            self._train(rank, saving)
        except BaseException:
            (self.root / self._error(rank)).write_text(traceback.format_exc())
            os._exit(1)

    def _train(self, rank, saving):
        store = f"file://{self.root}/{self.folder.name}-store-{self.attempts}"
        dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), RANKS, rank)
        checkpoints = shmd.Checkpoints(self.folder, client=self.daemon.client())
        # Another seed each time, so that whatever is not loaded shows.
        state = training.make(self.attempts, DistributedDataParallel)
        data = state[f"data{rank}"] = Data(rank)
        step = checkpoints.load(state) or 0
        if not step:
            state |= training.make(0, DistributedDataParallel)
        if rank == 0:
            self.resumed.value = step
        weights = {}
        while True:
            dist.broadcast(last := torch.tensor(self.last.value), 0)
            if 0 <= last <= step:
                break
            step += 1
            training.train(state, data.next())
            weights[step] = training.weights(state)
            if saving:
                save_until_it_works(checkpoints, step, state)
            if rank == 0:
                self.saved.value = step
        checkpoints.wait()
        if rank == 0:
            torch.save(weights | {step: training.weights(state)}, self.weights)
        dist.barrier()
        # Until the process ends. Taking the group down is torch's work, and is not on trial here.
        self.state = state


def save_until_it_works(checkpoints, step, state):
    """Only a full pool may stop a save, or a full disk one that persists. Both pass."""
    deadline = time.monotonic() + Job.patience
    while True:
        try:
            return checkpoints.save(step, state, persist=persists(step))
        except (shmd.OutOfMemory, shmd.CheckpointError) as error:
            full = getattr(error, "errno", 0) == errno.ENOSPC and persists(step)
            if not (full or isinstance(error, shmd.OutOfMemory)) or time.monotonic() > deadline:
                raise


class Data:
    """A state that each rank has to itself."""

    def __init__(self, rank):
        self.generator = torch.Generator().manual_seed(rank)

    def next(self):
        return int(torch.randint(1 << 30, (), generator=self.generator))

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


@contextlib.contextmanager
def folder_away(job):
    job.until(lambda: job.saved.value, "the run has begun")
    away = job.folder.rename(job.folder.with_name("away"))
    yield lambda: None
    away.rename(job.folder)


@contextlib.contextmanager
def disk_full(job):
    job.until(lambda: job.saved.value, "the run has begun")
    disk = job.folder.parent
    mount("-o", f"remount,size={shutil.disk_usage(disk).used + (4 << 20)}", disk)
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass
    yield lambda: None
    (disk / "filler").unlink()
    mount("-o", "remount,size=1g", disk)


@contextlib.contextmanager
def pool_full(job):
    client, held = job.daemon.client(), []

    def press():
        for power in range(24, 11, -1):
            with contextlib.suppress(shmd.OutOfMemory):
                while True:
                    held.append(client.acquire_array(f"filler {len(held)}", 1 << power, "uint8"))

    press()
    yield press
    held.clear()
    wait_for(lambda: not any("filler" in segment.name for segment in client.list()))


TROUBLES = {"the folder": folder_away, "the disk": disk_full, "the pool": pool_full}


def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True, timeout=20)


def trouble(fault, job, dice):
    with TROUBLES[fault](job) as again:
        time.sleep(dice.uniform(0, 0.8))
        if dice.random() < 0.5:
            return None
        floor = deal(dice.choice(["all ranks", "ranks and writers"]), job, dice)
        again()
    if fault == "the pool" and floor and not persists(floor):  # it may have been evicted
        floor = job.saved.value = floor - 1
    return floor


def deal(fault, job, dice):
    """Returns the least step that the job must resume from, or None if it runs on."""
    daemon = job.daemon
    if fault in TROUBLES:
        return trouble(fault, job, dice)
    if fault == "a writer":
        training.kill(dice.choice(job.until(job.live_writers, "there is a writer")))
        return None
    if fault == "the server":
        daemon.replace_server()
        return None
    if fault == "the whole daemon":
        daemon.kill_everything()
        job.stop()
        daemon.start()
        return max(steps_on_disk(job), default=0)
    writers = job.live_writers()
    if fault == "a rank":
        dice.choice(job.ranks).kill()
        time.sleep(dice.uniform(0, 0.01))  # the other goes on for a moment, as under torchrun
    job.stop()
    if fault == "ranks and writers":
        training.kill(*writers, *job.writers)
    return job.saved.value


def steps_on_disk(job):
    return sorted(int(path.name[5:]) for path in job.folder.glob("step-*"))


def campaign(daemon, root, kills, dice):
    job, dealt = Job(daemon, root, "killed"), collections.Counter()
    # The steps that a crash of the whole daemon may have taken before they were written.
    excused = set()
    try:
        job.launch()
        least = 0
        for _ in range(kills):
            job.until(lambda: job.resumed.value >= 0, "the job resumes")
            assert job.resumed.value >= least, f"resumed from {job.resumed.value}, not {least}"
            # Mostly once it is under way again, but also in its first save.
            goal = job.saved.value + dice.choice([0, 1, 1, 2, 4])
            job.until(lambda goal=goal: job.saved.value >= goal, "the job goes on")
            time.sleep(dice.uniform(0, 0.04))
            (fault,) = dice.choices(list(FAULTS), list(FAULTS.values()))
            dealt[fault] += 1
            if (floor := deal(fault, job, dice)) is not None:
                if fault == "the whole daemon":
                    excused |= set(range(job.saved.value - 4, job.saved.value + 2))
                    job.saved.value = floor
                least = floor
                job.launch()
        job.until(lambda: job.resumed.value >= 0, "the job resumes")
        assert job.resumed.value >= least, f"resumed from {job.resumed.value}, not {least}"
        job.last.value = job.saved.value // 3 * 3 + 6  # one that is saved only to memory
        job.finish()
        wait_for(lambda: not job.live_writers(), "every writer ends")
    finally:
        job.stop()
        training.kill(*job.writers)
    verify(job, excused)
    return dealt, job


def verify(job, excused):
    found = torch.load(job.weights)
    last = max(found)
    undisturbed = Job(job.daemon, job.root, "undisturbed")
    undisturbed.last.value = last
    try:
        undisturbed.launch(saving=False)
        undisturbed.finish()
    finally:
        undisturbed.stop()
    expected = torch.load(undisturbed.weights)
    assert found[last] == expected[last], "the weights differ"

    written = steps_on_disk(job)
    lost = set(filter(persists, range(1, last + 1))) - set(written) - excused
    assert not lost, f"steps {sorted(lost)} never reached the disk"
    assert last in written, "the last step never reached the disk"
    model = training.make()["model"]
    for step in written:
        state = {"model": {"module": model.state_dict()}}
        dcp.load(state, checkpoint_id=job.folder / f"step-{step}")
        assert training.weights({"model": model}) == expected[step], f"step {step} differs"
    left = os.listdir(job.folder / "shmd-run")
    assert left == ["id"], f"a write left files behind: {left}"
    segments = job.daemon.client().list()
    assert sum(s.kind == "checkpoint" for s in segments) <= 3 * (RANKS + 1), "memory has leaked"
    assert not any(s.unevictable for s in segments), "a step is kept for ever"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.resume", description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.unshared:
        command = [sys.executable, "-m", "tests.chaos.resume", *sys.argv[1:], "--unshared"]
        os.execvp(UNSHARE[0], [*UNSHARE, *command])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.filterwarnings("ignore", "the shmd daemon .* was replaced|torch.distributed is")
    # Writers that outlive the daemon may commit a later step than the next job resumes from.
    expected = "since it was saved after|tried again|the disk is slower"
    logging.getLogger("shmd").addFilter(lambda line: not re.search(expected, line.msg))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    training.make(), shmd.Checkpoints  # these import what ranks need
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon("--capacity=16MiB"))
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (root / "disk").mkdir()
        mount("-t", "tmpfs", "-o", "size=1g", "none", root / "disk")
        stack.callback(subprocess.run, ["umount", "--lazy", root / "disk"], timeout=20)
        dealt, job = campaign(daemon, root, options.kills, random.Random(options.seed))
        print(f"{dealt.total()} kills in {time.monotonic() - began:.0f} s:", dict(dealt))
        print(
            f"{job.attempts} launches, {job.saved.value} steps, {len(steps_on_disk(job))} on disk"
        )
    print("The weights are those of a run that was never interrupted.")


if __name__ == "__main__":
    main()
