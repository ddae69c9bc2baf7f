"""One process under attack."""

import contextlib
import ctypes
import os
import random
import signal
import time
import traceback
import warnings
from pathlib import Path

import torch

import shmd
from tests.chaos.node import new_pid_namespace
from tests.chaos.workloads import NameLost
from tests.harness.rank import context

# How long a workload carries on with what it got from a daemon that has since been killed.
_STEPS_AFTER_OUTAGE = 20


class Outages(ctypes.Structure):
    """Each count is odd from just before the keeper's death, or a long pause, until it is over."""

    _fields_ = (("keeper", ctypes.c_uint64), ("pause", ctypes.c_uint64))


class Actor:
    def __init__(self, workload, address, folder, seed, outages, in_container=False):
        self.workload = workload
        self.steps = context.RawValue("Q")
        self._report = Path(folder, f"failure-{seed}")
        # Each reaches the daemon by a path of its own, which ends with it.
        self._mount = Path(folder, f"{seed:x}")
        self._mount.symlink_to(address)
        self._status = None
        with new_pid_namespace(in_container):
            self.pid = os.fork()
        if not self.pid:
            try:
                _act(workload, str(self._mount), folder, seed, outages, self.steps, self._report)
            finally:
                os._exit(1)

    def children(self):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            listed = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text()
            return list(map(int, listed.split()))
        return []

    def has_ended(self):
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status is not None

    def failure(self):
        if self._report.exists() and (report := self._report.read_text()):
            return report
        return f"it ended with status {self._status}" if self.has_ended() else None

    def kill(self):
        """Its children are left to notice by themselves."""
        if not self.has_ended():
            os.kill(self.pid, signal.SIGKILL)
        self._mount.unlink()


def _act(workload, address, folder, seed, outages, steps, report):
    os.nice(5)  # or the faults would wait their turn
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
    os.environ |= {"SHMD_ADDRESS": address, "GLOO_SOCKET_IFNAME": "lo"}
    chooser = random.Random(seed)
    try:
        while True:
            try:
                # A workload cannot open its objects while the pool is full.
                with contextlib.suppress(shmd.OutOfMemory):
                    _work(workload(shmd.Client(), chooser, folder), outages, steps)
                time.sleep(0.01)
            except RuntimeError as error:
                # Here and not in the workload: torch raises it from a signal handler, at any line.
                if "DataLoader worker" not in str(error):
                    raise
    except BaseException:
        report.write_text(traceback.format_exc())


def _work(workload, outages, steps):
    """Killing the keeper may cost names, and so cause errors. It may never cost data or a wait."""
    began, spare, pauses = outages.keeper, _STEPS_AFTER_OUTAGE, outages.pause

    latest = pauses

    def disturbed():
        return began % 2 or outages.keeper != began

    try:
        with contextlib.closing(workload):
            for _ in workload:
                steps.value += 1
                time.sleep(0.005)
                # A loader's worker may have met the pause a few batches ahead.
                if steps.value % 4 == 0:
                    pauses, latest = latest, outages.pause
                if disturbed() and not (spare := spare - 1):
                    return
    except (shmd.ShmdError, NameLost) as error:
        paused = pauses % 2 or outages.pause != pauses
        if not disturbed() and not (paused and isinstance(error, shmd.DaemonUnavailable)):
            # Others may have yet to let go of a lost daemon's names. A check of progress follows.
            if not (began and "is still held by pid" in str(error)):
                raise
            time.sleep(0.05)
