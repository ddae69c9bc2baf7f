import gc
import importlib
import multiprocessing
import os
import traceback
import types

import cloudpickle

import shmd

# Forked from a process that has imported torch, so that a rank starts in milliseconds.
context = multiprocessing.get_context("forkserver")
_TORCH_SIDE = ["shmd_client.pickling.tensors", "shmd_client.memory.cuda.copying"]
context.set_forkserver_preload(["shmd_client.client", *_TORCH_SIDE, __name__, "pytest"])


class Rank:
    """A process that runs functions for a test.

    Each gets `me` first: `me.client` is a Client, and other attributes last between calls.
    Functions and results travel by value. The modules in `imports` are imported before the process
    takes its `uid`, since that user may be unable to read this Python's files.
    """

    def __init__(self, address, env=None, uid=None, imports=()):
        self._pipe, far_end = context.Pipe()
        args = far_end, address, env or {}, uid, imports
        self.process = context.Process(target=_serve, args=args)
        self.process.start()
        far_end.close()
        self.pid = self.process.pid

    def start(self, function, *args):
        self._pipe.send_bytes(cloudpickle.dumps((function, args)))
        return self

    def result(self, timeout=120):
        assert self._pipe.poll(timeout), f"rank {self.pid} gave no result in {timeout} s"
        value, trace = cloudpickle.loads(self._pipe.recv_bytes())
        if trace:
            raise value from RuntimeError(f"in rank {self.pid}:\n{trace}")
        return value

    def has_result(self):
        return self._pipe.poll()

    def run(self, function, *args):
        return self.start(function, *args).result()

    def hold(self, *args, **options):
        """Acquire a tensor and keep it as `me.tensor`."""
        self.run(lambda me: setattr(me, "tensor", me.client.acquire(*args, **options)))
        return self

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join(20)

    def exit(self):
        self._pipe.send_bytes(b"")
        self.process.join(20)
        assert self.process.exitcode == 0

    def close(self):
        self.kill()
        self._pipe.close()


def _serve(pipe, address, env, uid, imports=()):
    gc.freeze()  # or a collection would walk, and so copy, all that the fork server imported
    # The fork server keeps the environment of whichever test first started it.
    os.environ.pop("SHMD_ADDRESS", None)
    os.environ.update(env)
    for name in imports:
        importlib.import_module(name)
    if uid is not None:
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    if address:
        os.environ["SHMD_ADDRESS"] = address
    me = types.SimpleNamespace(client=shmd.Client())
    while message := pipe.recv_bytes():
        pipe.send_bytes(_outcome(me, message))


def _outcome(me, message):
    try:
        function, args = cloudpickle.loads(message)
        return cloudpickle.dumps((function(me, *args), ""))
    except BaseException as error:
        return cloudpickle.dumps((error, traceback.format_exc()))
