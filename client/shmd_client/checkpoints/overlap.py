"""Lets a save copy large tensors while training goes on.

What training may change unnoticed is cloned at the call. An optimizer's step waits until the rest
has been copied, and any other change to it shows in torch's version counters.
"""

import contextlib
import functools
import gc
import glob
import inspect
import itertools
import logging
import pathlib
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Embedding, EmbeddingBag, Module
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from shmd_client import process
from shmd_client.checkpoints import arrays, background
from shmd_client.checkpoints.disk import CheckpointError
from shmd_client.checkpoints.flattening import Flat
from shmd_client.checkpoints.owners import Owner
from shmd_client.memory.cuda import pending
from shmd_client.process import greenlets
from shmd_client.process.tracebacks import clear_frames
from shmd_client.torch_glue import patches
from shmd_client.torch_glue.compiling import untraced

log = logging.getLogger("shmd")

_LARGE = 128 << 10
_thread_id = greenlets.original("_thread", "get_ident")

# Whether a storage may change unnoticed. Finding that out takes a search of the whole heap.
_volatile: "weakref.WeakKeyDictionary[torch.UntypedStorage, bool]" = weakref.WeakKeyDictionary()
_copying: list["Overlap"] = []


class Overlap:
    """One rank's tensors, from the call of `save` until they have been copied."""

    def __init__(self, flat: Flat) -> None:
        """It replaces each of the flat state's tensors with a clone, or with an alias."""
        self.errors: list[Exception] = []
        self._caller = _thread_id()
        self._entries, pieces = flat.shape.entries, flat.pieces
        tensors = {n: piece.detach() for n, piece in enumerate(pieces) if type(piece) is not bytes}
        storages = {n: t.untyped_storage() for n, t in tensors.items() if t.nbytes >= _LARGE}
        if not all(map(_volatile.__contains__, storages.values())):
            _survey(list(storages.values()), flat.objects)
        # By address, the pieces that are copied later. An inference tensor has no counter.
        self._later: dict[int, int] = {}
        for place, tensor in tensors.items():
            if place in storages and not (_volatile[storages[place]] or tensor.is_inference()):
                self._later[tensor.data_ptr()], pieces[place] = place, tensor
            else:
                pieces[place] = tensor.clone()
        self._gpus = arrays.wait_for_gpus(pieces)
        # Tied tensors may have a counter each, and so do a DTensor and its shard.
        shards = [arrays.local_part(tensor) for tensor in flat.tensors]
        pairs = zip(flat.tensors + shards, shards * 2, strict=True)
        watched = {id(t): (t, shard.data_ptr()) for t, shard in pairs if not t.is_inference()}
        self._watched = [(t, t._version, at) for t, at in watched.values() if at in self._later]
        self._watched += [(pieces[n], pieces[n]._version, at) for at, n in self._later.items()]

    def start(self, step: int, save: Callable[[], object]) -> None:
        """`save` calls `check` once it has copied the tensors."""

        def work() -> None:
            try:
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
        _copying.append(self)
        # A save from an optimizer's closure comes after that step's hook.
        if _is_in_a_step() or not background.start(work):
            work()

    def check(self) -> None:
        self._let_caller_finish_operation()
        for tensor, version, address in self._watched:
            if tensor._version != version:
                place = self._later[address]
                names = (n for n, e in self._entries.items() for c in e.chunks if c[2] == place)
                raise CheckpointError(
                    f'"{next(names)}" changed while a save with overlap=True was copying it, so '
                    "that step was dropped. Save after the change, or with overlap=False."
                )
        self._end()

    def _end(self) -> None:
        self._watched = []
        if self in _copying:
            _copying.remove(self)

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
    background.wait(only_while=lambda: _copying)


def _after_copies(theirs: Any, subject: Any, *arguments: Any, **keywords: Any) -> Any:
    # FSDP resizes storages in each forward pass, but not those that are saved.
    if not isinstance(subject, torch.UntypedStorage) or subject in _volatile:
        _wait_for_copies()
    return theirs(subject, *arguments, **keywords)


@functools.cache
def _hook_torch() -> None:
    register_optimizer_step_pre_hook(_wait_for_copies)
    # These free the memory that is being read.
    for name in ("Tensor.resize_", "UntypedStorage.resize_", "UntypedStorage.share_memory_"):
        patches.around(f"torch.{name}", _after_copies)


@functools.cache
def _hook_graphs() -> None:
    """A replay may have an optimizer's step in it, with no hook. A copy would ruin a capture."""
    for graph in pending.graph_classes():
        patches.around(f"{graph}.replay", _after_copies)
        patches.around(f"{graph}.capture_begin", _after_copies)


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


def _survey(storages: list[torch.UntypedStorage], objects: list[object]) -> None:
    """A state may have only a module's tensors, and BatchNorm changes those without counting."""
    kinds = [Module]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    found = gc.get_objects()
    if gc.get_freeze_count():  # which leaves those out
        found += [part for one in objects for part in Owner(one, "").held]
    found = list(itertools.compress(found, map(set(kinds).__contains__, map(type, found))))
    changing, parameters = list[Any](), list[Any]()
    for module in found:
        own = vars(module)
        renorms = isinstance(module, (Embedding, EmbeddingBag)) and own.get("max_norm") is not None
        changing += *own.values(), *own.get("_buffers", {}).values()
        (changing if renorms else parameters).extend(own.get("_parameters", {}).values())
    changes, is_parameter = _storages_of(changing), _storages_of(parameters)
    for storage in storages:
        # torch cannot resize memory that it shares with NumPy, a file or another process.
        foreign = not (storage.resizable() or storage in is_parameter)
        _volatile[storage] = foreign or storage in changes


def _storages_of(values: list[Any]) -> set[torch.UntypedStorage]:
    return {t.untyped_storage() for t in map(arrays.local_part, values) if arrays.is_dense(t)}


process.register(process.AfterFork.FORGET_SAVES, _copying.clear)
