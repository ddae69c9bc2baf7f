"""Runs the CPU tests of PyTorch's own distributed_test.py with gloo, and then with shmd.

It fails if a test passes with gloo and not with shmd, unless EXCEPTIONS says why, and if an
exception has stopped being one.
"""

import argparse
import collections
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import unittest
from pathlib import Path

from tests.harness.daemon import Daemon

EXCEPTIONS = {
    f"test_monitored_barrier_{name}": "torch refuses any backend that is not named gloo"
    for name in ("gloo", "gloo_subgroup", "failure_order", "wait_all_ranks")
}
OUTCOMES = ["passed", "failed", "skipped"]
SECONDS_FOR_A_TEST = 150

fork = multiprocessing.get_context("fork")


class AlsoGloo(str):
    """Some tests branch on the backend's name as they run, and have no branch for others."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


def load():
    """As gloo, so that the decorators admit every test that gloo gets."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE="3", INIT_METHOD="file://", OMP_NUM_THREADS="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    module = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    # Or each of a thousand ranks would import them.
    for name in ("torch._dynamo", "torch._inductor.config", "shmd_client.distributed.group"):
        importlib.import_module(name)

    class Case(module.TestDistBackend, module.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            module.INIT_METHOD = os.environ["INIT_METHOD"]
            self._start_processes(fork.Process)

    return module, Case


def run_one(module, case, name, backend, folder):
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with open(folder / "log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    tempfile.tempdir = str(folder)
    os.chdir(folder)
    module.BACKEND, os.environ["BACKEND"] = AlsoGloo(backend), backend
    for backends in module.DistTestCases.backend_feature.values():
        if "gloo" in backends:
            backends.add(backend)
    other_size = [module.TEST_SKIPS[f"{why}_worldsize"].message for why in ("small", "odd")]
    for ranks in ("3", "8"):
        os.environ["WORLD_SIZE"] = ranks
        result = unittest.TextTestRunner().run(unittest.TestSuite([case(name)]))
        if not any(why in other_size for _, why in result.skipped):
            break
    outcome = "failed" if not result.wasSuccessful() else "skipped" if result.skipped else "passed"
    sys.exit(OUTCOMES.index(outcome))


def run_all(module, case, names, results, jobs):
    """Fills in `results`, and yields after each test. shmd gets the tests that gloo passes."""
    waiting, running = collections.deque(names), {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                name = waiting.popleft()
                known = results.setdefault(name, {})
                if "shmd" in known or known.get("gloo", "passed") != "passed":
                    continue
                backend = "shmd" if known else "gloo"
                folder = tempfile.TemporaryDirectory(prefix="shmd-")
                arguments = (module, case, name, backend, Path(folder.name))
                process = fork.Process(target=run_one, args=arguments)
                process.start()
                running[process] = (name, backend, folder, time.monotonic() + SECONDS_FOR_A_TEST)
            multiprocessing.connection.wait([p.sentinel for p in running], 1 if running else 0)
            for process, (name, backend, folder, deadline) in list(running.items()):
                if process.is_alive() and time.monotonic() < deadline:
                    continue
                stop(process)
                del running[process]
                outcome = dict(enumerate(OUTCOMES)).get(process.exitcode, "failed")
                results[name][backend] = outcome
                if outcome == "failed" and name not in EXCEPTIONS:
                    print(Path(folder.name, "log").read_text(errors="replace")[-3000:])
                print(f"{name} with {backend}: {outcome}", flush=True)
                folder.cleanup()
                waiting.appendleft(name)
                yield
    finally:
        for process, (_, _, folder, _) in running.items():
            stop(process)
            folder.cleanup()


def stop(process):
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        process.kill()
    process.join()


def terminate(number, frame):
    signal.signal(number, signal.SIG_IGN)  # a second one would interrupt the cleaning up
    sys.exit("terminated")


def report(results):
    """Whether all is as expected."""
    gloo = collections.Counter(result["gloo"] for result in results.values())
    ours = {name: result["shmd"] for name, result in results.items() if "shmd" in result}
    missed = {name for name, outcome in ours.items() if outcome != "passed"}
    print(f"\n{len(results)} tests. With gloo:", ", ".join(f"{gloo[o]} {o}" for o in OUTCOMES))
    print(f"Of those {len(ours)}, {len(ours) - len(missed)} pass with shmd.")
    for name in sorted(missed):
        print(f"  {name}: {EXCEPTIONS.get(name, 'UNEXPECTED')}")
    stale = (ours.keys() & EXCEPTIONS.keys()) - missed
    for name in sorted(stale):
        print(f"  {name} passes, and is listed as an exception")
    return bool(ours) and not stale and missed <= EXCEPTIONS.keys()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only tests whose names have one of these")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="tests at a time")
    parser.add_argument("--results", type=Path, help="keep outcomes here, and resume from them")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, terminate)
    module, case = load()
    names = unittest.defaultTestLoader.getTestCaseNames(case)
    names = [name for name in names if any(word in name for word in options.words or [""])]
    kept = options.results
    results = json.loads(kept.read_text()) if kept and kept.exists() else {}
    with Daemon() as daemon:
        os.environ["SHMD_ADDRESS"] = daemon.address
        for _ in run_all(module, case, names, results, options.jobs):
            if kept:
                kept.write_text(json.dumps(results))
        daemon.wait_until_empty()
    sys.exit(0 if report({name: results[name] for name in names}) else 1)


if __name__ == "__main__":
    main()
