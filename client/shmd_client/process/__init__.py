"""All that shmd does when this process forks or exits, in order.

The layers above supply the actions when they are imported. This module imports none of them, so a
process pays only for the features that it uses.
"""

import _thread
import contextlib
import enum
import multiprocessing.util
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol


class AfterFork(enum.Enum):
    """What a forked child does, from the top, once it has closed what `close_in_children` lists."""

    # The call that paused the garbage collector may be in a thread that the child does not have.
    RESUME_COLLECTION = enum.auto()
    # It inherits the greenlets that were waiting for the sockets that it has just closed.
    STOP_WATCHING = enum.auto()
    # It gets its own connections and presence at its first call.
    RESET_LINKS = enum.auto()
    # It cannot use its parent's CUDA context. This comes before any step that drops a mapping.
    FORGET_GPU_WORK = enum.auto()
    # At its first use of each, it checks that the daemon has not been replaced.
    DISTRUST_HANDLES = enum.auto()
    # Its copies would keep batches in transit alive, and hide the parent's death from the workers.
    DROP_LOADERS = enum.auto()
    # It lacks the thread that lets go of a channel's version once there is a newer one.
    DROP_KEPT_VERSIONS = enum.auto()
    # It does not have the threads that are finishing its parent's saves.
    FORGET_SAVES = enum.auto()


class AtExit(enum.Enum):
    """What a clean exit does, from the top. The values are multiprocessing's exit priorities.

    These are not atexit handlers, because a multiprocessing child leaves through `os._exit`. It
    does run multiprocessing's finalizers, and so does every other process.

    A process group alone is left from atexit, by its `weakref.finalize`. A multiprocessing child
    runs these steps before it joins its threads, which may still be using the group.
    """

    # At 0 multiprocessing terminates its children, which would count as the workers' crash.
    STOP_LOADERS = 10
    # A save that overlaps has yet to hand its step to a writer.
    FINISH_SAVES = 5
    # torch aborts if the interpreter ends while another thread is freeing a tensor.
    DROP_KEPT_VERSIONS = -800
    # An exit cuts kernels short, and others may go on to read what they write. This comes after
    # multiprocessing's queues have flushed, at -5, since that may send tensors.
    FINISH_GPU_WORK = -900
    # A trainer's last folder gets a new writer if its own was killed.
    WAIT_FOR_FOLDERS = -940
    # A scheduler or a container ends what a job leaves running, a checkpoint's writer included.
    FINISH_CHECKPOINTS = -950
    # The daemon counts an end with no goodbye as a crash.
    SAY_GOODBYE = -1000


class _Closable(Protocol):
    def close(self) -> None: ...


# Held while this process has a descriptor that a child must not get: a socket not yet tracked, or a
# lease not yet mapped. fork() waits for it, so never block while holding it. It is not
# threading's, which gevent turns into a lock that a finalizer in its hub cannot wait for.
no_fork = _thread.RLock()

# `os.getpid()` without the system call. It is still the parent's while fork hooks that were
# registered before shmd's are running, so code that a destructor can reach must not rely on it.
pid = os.getpid()

_actions: defaultdict[AfterFork | AtExit, list[Callable[[], object]]] = defaultdict(list)
_uninherited: "weakref.WeakSet[_Closable]" = weakref.WeakSet()


def register(step: AfterFork | AtExit, action: Callable[[], object]) -> None:
    """For the life of this process and of those forked from it."""
    _actions[step].append(action)


def close_in_children(end: _Closable) -> None:
    """A child's copy of a socket would keep the leases queued in it, and hide our death."""
    _uninherited.add(end)


def _run(*steps: AfterFork | AtExit) -> None:
    # The stack runs the last callback first, and goes on to the rest if one raises.
    with contextlib.ExitStack() as stack:
        for action in reversed([action for step in steps for action in _actions[step]]):
            stack.callback(action)


def _arrange_exit(_: object = None) -> None:
    for step in AtExit:
        multiprocessing.util.Finalize(None, _run, (step,), exitpriority=step.value)  # noqa: TID251


def _release_no_fork(_: object) -> None:
    """A child that a signal handler started never returns to the code that held the lock."""
    with contextlib.suppress(RuntimeError):
        while True:
            no_fork.release()


def _after_fork_in_child() -> None:
    global pid
    pid = os.getpid()
    no_fork.release()
    for end in list(_uninherited):
        end.close()
    # A finalizer runs only in the process that made it.
    _arrange_exit()
    _run(*AfterFork)


os.register_at_fork(  # noqa: TID251
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_after_fork_in_child
)
_arrange_exit()
# A multiprocessing child drops all finalizers when it starts, which is after it has been forked
# and has unpickled its arguments.
multiprocessing.util.register_after_fork(_arrange_exit, _arrange_exit)
multiprocessing.util.register_after_fork(_release_no_fork, _release_no_fork)
