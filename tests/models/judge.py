"""Compares a loaded model with the plain `build()`, in processes that have constructed nothing.

`python -m tests.models.judge [NAME ...]` judges those architectures of transformers, or all.
A name may also be one of `libraries.SUITES`.
"""

import collections
import contextlib
import functools
import gc
import logging.handlers
import mmap
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import traceback
import warnings
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import torch
import transformers
import transformers.dynamic_module_utils
import transformers.modeling_utils

import shmd
from shmd_client.objects import objects
from tests.harness.daemon import Daemon
from tests.models import libraries, tiny

_SECONDS, _MOST_MEMORY = 300, 1 << 30


class Failed(Exception):
    pass


@contextlib.contextmanager
def new_process(work):
    """Gives what `work` returns there. It is a fork of this one, which runs no model."""

    def run():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # its errors come through the pipe
        # Some architectures have no small input, and give gigabytes of attention weights.
        limit = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE + _MOST_MEMORY
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        try:
            # Each has a cache of remote code to itself, as if it were in another container.
            for module in (transformers.utils.hub, transformers.dynamic_module_utils):
                module.HF_MODULES_CACHE = os.path.abspath(f"modules-{os.getpid()}")
            result = work(), ""
        except Exception:
            result = None, traceback.format_exc(-4)
        theirs.send(result)
        theirs.poll(_SECONDS)  # torch sends a private tensor only while its sender lives

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    (child := context.Process(target=run)).start()
    theirs.close()
    try:
        try:
            result, error = ours.recv() if ours.poll(_SECONDS) else (None, "no answer")
        except EOFError:
            result, error = None, "it crashed"
        if error:
            raise Failed(error)
        yield result
    finally:
        child.kill()
        child.join()


def in_new_process(work):
    with new_process(work) as result:
        return result


def judge(name, build, outputs, by_every_route=False):
    """Returns the verdict, which starts with "passed", "unusable" or "failed", and the outputs."""
    try:
        expected = in_new_process(lambda: outputs(build()))
    except Failed as error:
        return f"unusable without shmd: {str(error).strip().splitlines()[-1][:200]}", {}

    def builder():
        client = shmd.Client()
        fresh = client.load(name, build, keep=_SECONDS)

        def used():
            """Asking for optional outputs leaves hooks on a model."""
            outputs(model := build())
            return model

        client.load(f"{name}/used", used, keep=_SECONDS)
        return shmd.private_bytes(fresh), outputs(fresh)

    def reader(name, build=None):
        before, records = _state_of_process(), logging.handlers.BufferingHandler(9)
        logging.root.addHandler(records)
        objects._store = _never
        model = shmd.Client().load(name, build)
        assert (_state_of_process(), records.buffer) == (before, []), "the load left traces"
        # As a pool's worker would get it.
        message = bytes(ForkingPickler.dumps(model))
        return outputs(model), message

    try:
        private, built = in_new_process(builder)
        results = {"the builder": built}
        with new_process(functools.partial(reader, name, build)) as (results["a reader"], message):
            results["a worker"] = in_new_process(lambda: outputs(ForkingPickler.loads(message)))
        results["a reader of a used one"] = in_new_process(lambda: reader(f"{name}/used"))[0]
        if by_every_route:
            results |= _by_other_routes(name, build, outputs)
    except Failed as error:
        return f"failed: {error}", expected
    finally:
        in_new_process(lambda: _remove(name, f"{name}/used"))
    for who, got in results.items():
        if wrong := [key for key in expected | got if got.get(key) != expected.get(key)]:
            return f"failed: in {who}, {len(wrong)} outputs differ, such as {wrong[0]}", expected
    return f"passed with {private} private bytes", expected


def _by_other_routes(name, build, outputs):
    def send():
        client, model = shmd.Client(), build()
        client.channel(f"{name}/channel").publish(model)
        for item in (model, client.share(model)):
            client.queue(f"{name}/queue").put(item)

    def get():
        return outputs(shmd.Client().queue(f"{name}/queue").get())

    def subscribe():
        return outputs(shmd.Client().channel(f"{name}/channel").latest()[1])

    routes = {"a subscriber": subscribe, "a queue's getter": get, "a getter of a share": get}
    with new_process(send):
        return {who: in_new_process(receive) for who, receive in routes.items()}


def _state_of_process():
    generators = random.getstate(), repr(np.random.get_state()[2:]), torch.get_rng_state().tolist()
    defaults = (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.backends.quantized.engine,
    )
    return generators, defaults, logging.root.manager.disable


def _never(*arguments):
    raise AssertionError("a reader was asked to build")


def _remove(*names):
    for name in names:
        with contextlib.suppress(shmd.NotFound):
            shmd.Client().remove(name)


def architecture(name):
    with contextlib.suppress(Exception):
        tiny.class_of(name)  # imported once, and not in each child
    for sizes in tiny.SIZES:
        verdict, found = judge(name, functools.partial(tiny.build, name, sizes), tiny.outputs)
        if not verdict.startswith("unusable"):
            break
    return verdict, found


@contextlib.contextmanager
def court():
    """Sets this process up to be the parent of all that a judgement starts."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    gc.freeze()
    with Daemon() as daemon, tempfile.TemporaryDirectory() as folder:
        os.environ["SHMD_ADDRESS"] = daemon.address
        os.chdir(folder)
        tempfile.tempdir = folder  # for what a killed child leaves
        yield


def _verdicts(names):
    for name in names:
        if name not in libraries.SUITES:
            yield name, architecture(name)
            continue
        for part, (build, outputs) in libraries.SUITES[name]().items():
            yield f"{name}.{part}", judge(f"{name}.{part}", build, outputs, name == "extensions")


def main(names):
    verdicts = collections.defaultdict(list)
    with court():
        for name, (verdict, found) in _verdicts(names or tiny.names()):
            gc.freeze()
            kinds = sorted({key.split("/")[1] for key in found})
            print(f"{name}: {verdict} ({len(found)} tensors of {', '.join(kinds)})", flush=True)
            verdicts[verdict.split()[0].rstrip(":")].append(name)
    print(", ".join(f"{len(found)} {verdict}" for verdict, found in sorted(verdicts.items())))
    return " ".join(verdicts["failed"]) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
