"""Lets a save copy large tensors while training goes on.

What a forward pass may change is cloned at the call. An optimizer's step waits until the rest has
been copied, and so do `.data` and the other ways around torch's version counters. Any other change
shows in those counters. Collectives, other libraries' kernels and foreach on DTensors do not raise
them, but they write all over a tensor, so a sample of its values shows that.
"""

import collections
import contextlib
import functools
import glob
import inspect
import logging
import pathlib
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from shmd_client import process
from shmd_client.checkpoints import arrays, background, sharers
from shmd_client.checkpoints.disk import CheckpointError
from shmd_client.checkpoints.flattening import Flat
from shmd_client.memory.cuda import pending
from shmd_client.pickling.pack import form_of
from shmd_client.process import greenlets, threads
from shmd_client.process.tracebacks import clear_frames
from shmd_client.torch_glue import patches
from shmd_client.torch_glue.compiling import untraced

log = logging.getLogger("shmd")

_LARGE = 128 << 10
# A tensor's sample is so many runs, each of so many elements, from its start to its end.
_RUNS, _RUN_LENGTH = 16, 32
_thread_id = greenlets.original("_thread", "get_ident")

_copying: list["Overlap"] = []


class Overlap:
    """One rank's tensors, from the call of `save` until they have been copied."""

    def __init__(self, flat: Flat) -> None:
        """It replaces each of the flat state's tensors with a clone, or with an alias."""
        self.errors: list[Exception] = []
        self._caller, self.worker = _thread_id(), 0
        self._entries, pieces = flat.shape.entries, flat.pieces
        spans = {n: form_of(piece)[0] for n, piece in enumerate(pieces) if type(piece) is not bytes}
        large = {n: pieces[n].untyped_storage() for n, span in spans.items() if span >= _LARGE}
        sharers.survey(large.values(), flat)
        # Each tensor whose version counter is watched, and its piece's place.
        watched: list[tuple[torch.Tensor, int]] = []
        # By device and dtype, and then by place: a view of a piece's sample.
        self._views = collections.defaultdict[object, dict[int, torch.Tensor]](dict)
        later = {}
        for place, span in spans.items():
            pieces[place] = tensor = pieces[place].detach()
            storage = large.get(place)
            if storage is None or tensor.is_inference() or sharers.may_change_unnoticed(storage):
                pieces[place] = tensor.clone()
                continue
            later[storage] = place
            watched += [(one, place) for one in (tensor, *sharers.known[storage].counters)]
            stride = (span // tensor.itemsize - _RUN_LENGTH) // (_RUNS - 1)
            view = tensor.as_strided((_RUNS, _RUN_LENGTH), (stride, 1))
            self._views[tensor.device, tensor.dtype][place] = view
        # Tied tensors may have a counter each, and so do a DTensor and its shard.
        for tensor in flat.tensors:
            if (storage := sharers.storage_of(tensor)) in later and not tensor.is_inference():
                watched += [(one, later[storage]) for one in (tensor, arrays.local_part(tensor))]
        self._watched = [(tensor, tensor._version, place) for tensor, place in watched]
        self._gpus = arrays.wait_for_gpus(pieces)
        self._samples = self._sample()

    def start(self, step: int, save: Callable[[], object]) -> None:
        """`save` calls `check` once it has copied the tensors."""

        def work() -> None:
            try:
                self.worker = threads.caller()
                with contextlib.ExitStack() as streams:
                    for gpu in self._gpus:
                        streams.enter_context(torch.cuda.stream(torch.cuda.Stream(gpu)))
                    save()
            except Exception as error:
                log.error("step %d was not saved: %s", step, error)
                clear_frames(error, None)
                self.errors.append(error)
            finally:
                self._end()

        _hook_torch()
        if self._gpus:
            _hook_graphs()
        if "data" not in vars(torch.Tensor):
            patches.wrap("torch.Tensor.data", _waiting_attribute)
        _copying.append(self)
        # A save from an optimizer's closure comes after that step's hook.
        if _is_in_a_step() or not background.start(work):
            work()

    def check(self) -> None:
        self._let_caller_finish_operation()
        changed = [place for tensor, version, place in self._watched if tensor._version != version]
        if not changed:
            for gpu in self._gpus:
                torch.cuda.synchronize(gpu)  # a write may be under way there too
            changed = [
                place for place, now in self._sample().items() if now != self._samples[place]
            ]
        if changed:
            names = (n for n, e in self._entries.items() for c in e.chunks if c[2] == changed[0])
            raise CheckpointError(
                f'"{next(names)}" changed while a save with overlap=True was copying it, so '
                "that step was dropped. Save after the change, or with overlap=False."
            )
        self._end()

    def _sample(self) -> dict[int, bytes]:
        samples: dict[int, bytes] = {}
        for views in self._views.values():
            rows = torch.stack(list(views.values())).cpu().view(torch.uint8).numpy()
            samples.update(zip(views, (row.tobytes() for row in rows), strict=True))
        return samples

    def _end(self) -> None:
        self._watched.clear()
        self._views.clear()
        if self in _copying:
            _copying.remove(self)
            if not _copying and isinstance(vars(torch.Tensor).get("data"), property):
                del torch.Tensor.data  # which leaves that of its base class

    def _let_caller_finish_operation(self) -> None:
        """torch counts a change only once it is complete, so one that is under way would not show.

        It is complete if the caller has moved on, or if no thread of the process is at work.
        """
        first = _position_of(self._caller)
        while not (background.waiting or self._caller == _thread_id()):
            idle, now = _is_idle(), _position_of(self._caller)
            if now is not None and (idle or now != first):
                return
            greenlets.sleep(0.001)


@untraced
def _wait_for_copies(*_: object) -> None:
    me = threads.caller()
    background.wait(only_while=lambda: any(one.worker != me for one in _copying))


def _after_copies(theirs: Any) -> Any:
    """FSDP resizes storages in each forward pass, so only what has been saved waits."""

    @untraced
    def ours(subject: Any, *arguments: Any, **keywords: Any) -> Any:
        if _copying and (
            (storage := sharers.storage_of(subject)) is None or storage in sharers.known
        ):
            _wait_for_copies()
        return theirs(subject, *arguments, **keywords)

    return ours


def _waiting_attribute(theirs: Any) -> property:
    """Only for the length of a copy, since tensor subclasses know torch's own by its identity."""
    return property(_after_copies(theirs.__get__), theirs.__set__)


@functools.cache
def _hook_torch() -> None:
    register_optimizer_step_pre_hook(_wait_for_copies)
    # These free the memory that is being read, or lend it to what has no version counter.
    for name in ("resize_", "resize_as_", "numpy", "__dlpack__"):
        patches.wrap(f"torch.Tensor.{name}", _after_copies)
    for name in ("resize_", "_share_fd_cpu_", "_share_filename_cpu_"):
        patches.wrap(f"torch.UntypedStorage.{name}", _after_copies)


@functools.cache
def _hook_graphs() -> None:
    """A replay may have an optimizer's step in it, with no hook. A copy would ruin a capture."""
    for graph in pending.graph_classes():
        patches.wrap(f"{graph}.replay", _after_copies)
        patches.wrap(f"{graph}.capture_begin", _after_copies)


def _is_in_a_step() -> bool:
    file = inspect.getfile(Optimizer)
    return any(frame.f_code.co_filename == file for frame, _ in traceback.walk_stack(None))


def _position_of(thread: int) -> object:
    """None within an operation on a DTensor, which runs Python before it counts the change."""
    frame = sys._current_frames().get(thread)
    modules = (f.f_globals.get("__name__") for f, _ in traceback.walk_stack(frame))
    if frame and any(
        str(name).startswith(("torch.distributed.tensor", "torch._ops")) for name in modules
    ):
        return None
    return (frame.f_code, frame.f_lasti) if frame else ()


def _is_idle() -> bool:
    """Whether all other threads are asleep. Twice over, since one may wake another meanwhile."""
    for path in glob.glob("/proc/self/task/*/stat") * 2:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            stat = pathlib.Path(path).read_bytes()
            if int(stat.split()[0]) != threading.get_native_id() and b") S " not in stat:
                return False
    return True


process.register(process.AfterFork.FORGET_SAVES, _copying.clear)
