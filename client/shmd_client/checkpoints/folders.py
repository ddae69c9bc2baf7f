"""Checkpoints that are folders, which a framework's own code saves and loads.

That code is sent to a work folder (staging.py), where it writes its small files itself. Its calls
of `torch.save` and of safetensors go to memory instead, and the writer does those and then commits
the folder. Meanwhile any use of the checkpoint's path waits (readers.py).
"""

import abc
import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from shmd_client.checkpoints import disk, meeting, mounts, parts, readers, staging
from shmd_client.checkpoints.arrays import is_dense
from shmd_client.checkpoints.files import Files, warn_once
from shmd_client.checkpoints.image import Image, Window
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.store import Store, open_images
from shmd_client.client import Client
from shmd_client.link.link import Link
from shmd_client.link.sockets import DescriptorConnection
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.objects.weights.image import tensors_in
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_client.torch_glue import patches
from shmd_protos.errors import ShmdError

log = logging.getLogger("shmd")

# Memory has so many versions of a file while the disk is behind, and otherwise one.
_HISTORY = 2
_KEEP_SECONDS = 3600
# A small file is quicker to write than to put in memory. That is done once a save has a large one,
# since a later job finds a dead one's work folders by what is in memory.
_SMALL, _LARGE = 64 << 10, 1 << 20


@dataclasses.dataclass
class _Save:
    target: str
    work: str
    # The path in the work folder that the framework takes for `target`.
    staged: str
    # The files that are in memory, and that nothing has used since, by their paths.
    parts: dict[str, Part] = dataclasses.field(default_factory=dict)
    # These are set as it is sealed: its time, and the folders beside it that it replaces.
    time: int = 0
    unwanted: set[str] = dataclasses.field(default_factory=set)


class Folders(Files):
    """Only rank 0 uses memory, since the others have little more than their generators to save."""

    def __init__(self) -> None:
        super().__init__(Client()._link, _HISTORY, _KEEP_SECONDS, math.inf)
        self._current: _Save | None = None
        self._sealed: list[_Save] = []
        # What each part of this process's is within its checkpoint, by label.
        self._names: dict[str, str] = {}
        # While a checkpoint is being loaded: the parts, by their files' times and sizes.
        self._loadable: dict[tuple[int, int], Part] = {}

    @contextlib.contextmanager
    def saving(self, place: str, name: str, rank: int, ranks: int, rotates: bool) -> Iterator[str]:
        """Gives the folder in which the framework is to save `name`, instead of `place`.

        If it `rotates`, it finds an empty folder for each that is beside `name`. Those that it
        deletes are really deleted once the new one is on disk.
        """
        _patch(self)
        real = readers.real_path(place)
        target = readers.real_path(os.path.join(real, name))
        if rank:
            with meeting.following(target) as work:
                with readers.unwatched():
                    shared = work and mounts.exists(work)
                if not shared:
                    self._watch_rank_0()
                yield f"{work}/{staging.FILES}" if shared else place
            self._watch_rank_0()
            return
        with self._call() as store:
            store.queue.check()
            self._sealed = [save for save in self._sealed if staging.is_pending(save.work)]
            work = staging.start(real, name, [save.work for save in self._sealed])
        if not work:
            yield place
            return
        save = self._current = _Save(target, work, os.path.join(work, staging.FILES, name))
        try:
            stand_ins = self._mirror(save, Path(real, name).parent) if rotates else []
            with meeting.leading(target, work, ranks - 1) as missed:
                yield f"{work}/{staging.FILES}"
            self._seal(save, name, stand_ins)
        except BaseException:
            with self._call() as store, contextlib.suppress(ShmdError):
                staging.discard(work)
                store.drop([part for part in store.own.values() if part.folder == work])
            raise
        finally:
            self._current = None
            self._delay.close()
            self._store.reserved.clear()
        if missed():  # that rank's files are in place, so the folder shows already
            self.wait()

    @contextlib.contextmanager
    def loading(self, place: str, rank: int, ranks: int) -> Iterator[None]:
        """Finish what is saved in `place`, and read from memory whichever files it still has."""
        _patch(self)
        self.wait()
        if rank:  # rank 0 may have saved alone
            meeting.wait_until(lambda: not staging.is_pending(meeting.last_offer()[1]), place)
        with self._call():
            place = readers.real_path(place)
            found = self.finish_earlier_jobs(place) if _daemon_runs(self._link) else []
            for work in sorted(staging.found_in(place)):  # memory may have nothing of these
                staging.commit(work, left_over=True)
        if ranks > 1 and not rank:
            meeting.offer()
        self._loadable = {(staging.time_of(part), part.nbytes): part for part in found}
        try:
            yield
        finally:
            self._loadable = {}

    def expect(self, files: list[list[torch.Tensor]]) -> None:
        """Get pages ready for a first save, whose large files will have about these tensors."""
        sizes = [sum(t.numel() * t.element_size() for t in tensors) for tensors in files]
        gpus = {t.device for tensors in files for t in tensors if t.is_cuda}
        with self._call() as store:
            if not (store.own or store.reserved) and _daemon_runs(self._link):
                store.reserve([size + size // 50 for size in sizes], gpus)

    def wait(self, timeout: float | None = None) -> None:
        super().wait(timeout)
        readers.wait_for()

    @releasing_on_failure
    def _put(self, file: object, lay_out: Callable[[Image], object]) -> bool:
        """False if the caller is to write the file itself."""
        readers.before_using(file)
        save = self._current
        path = readers.real_path(file) if save and self._store.pid == os.getpid() else ""
        if not (save and path.startswith(f"{save.staged}/")):
            return False
        if not (self._link.may_start or _daemon_runs(self._link)):
            warn_once(f"no daemon answers at {self._link.address}")
            return False
        with self._call() as store:
            if os.path.lexists(path) or not os.path.isdir(os.path.dirname(path)):
                return False
            name, image = os.path.relpath(path, save.staged), Image()
            lay_out(image)
            if image.nbytes < _SMALL and any(p.nbytes >= _LARGE for p in save.parts.values()):
                return False
            part = Part(parts.new_save(), save.work, os.path.relpath(path, save.work))
            older = [p for p in store.own.values() if self._names.get(p.label, name) == name]
            older = [p for p in older if p.folder != save.work]
            try:
                store.queue.wait_for_room(older[: 1 - _HISTORY])
                store.drop_written(older[:1])  # its pages are filled again
                unwritten = [old for old in older if old.label in store.own]
                part = self._stage(
                    store, part, image, delay=self._delay, unwanted=unwritten, promised=False
                )
            except disk.CheckpointError:
                raise
            except ShmdError as error:
                warn_once(error)
                return False
            save.parts[path], self._names[part.label] = part, name

        def wait() -> None:
            Files.wait(self)
            save.parts.pop(path, None)

        readers.unfinished[path] = save.work, wait
        return True

    def _mirror(self, save: _Save, folder: Path) -> list[Path]:
        """Empty folders, with the names and times that `folder` will have once all is written."""
        with self._call(), disk.explained(f"write {save.target}"):
            times = {}
            for path in folder.iterdir() if folder.exists() else ():
                with contextlib.suppress(FileNotFoundError):
                    if path.is_dir() and not staging.is_work(str(path)):
                        times[path.name] = path.stat().st_mtime_ns
            for earlier in self._sealed:
                if Path(earlier.target).parent == folder.resolve():
                    times = {name: t for name, t in times.items() if name not in earlier.unwanted}
                    times[os.path.basename(earlier.staged)] = earlier.time
            stand_ins = [Path(save.staged).with_name(name) for name in times]
            for path in stand_ins:
                path.mkdir()
                staging.set_time(path, times[path.name])
            return stand_ins

    def _seal(self, save: _Save, name: str, stand_ins: list[Path]) -> None:
        with self._call() as store, disk.explained(f"write {save.target}"):
            for path in stand_ins:
                if not path.exists():
                    save.unwanted.add(path.name)
                with contextlib.suppress(OSError):  # something has been saved in it
                    path.rmdir()
            unwanted = [str(Path(name).with_name(old)) for old in save.unwanted]
            save.time = staging.seal(save.work, name, list(save.parts.values()), unwanted)
            store.queue.add(Part("", save.work, save.target), promised=True)
            self._sealed.append(save)
            with contextlib.suppress(ShmdError):
                self._drop_replaced(store, save)
        for file in save.parts:
            readers.forget(file, save.work)
        self._watch_folder(save.target, save.work)

    def _watch_rank_0(self) -> None:
        target, work = meeting.last_offer()
        if work:
            self._watch_folder(target, work)

    def _watch_folder(self, target: str, work: str) -> None:
        """The folders on the way from `work`'s place may also appear only with the commit."""
        place = Path(work).parent
        top = next((path for path in Path(target).parents if path.parent == place), target)
        self.watch(str(top), work)

    def _drop_replaced(self, store: Store, save: _Save) -> None:
        """Earlier jobs' parts for this place, and those of ours that no save will fill again."""
        if names := {self._names[part.label] for part in save.parts.values()}:
            store.drop_written(
                p for p in store.own.values() if self._names.get(p.label) not in names
            )
            self._names = {label: self._names.get(label, "") for label in store.own}
            for part in store.find("", everywhere=True):
                here = os.path.dirname(part.folder) == os.path.dirname(save.work)
                over = here and staging.is_work(part.folder) and not os.path.exists(part.folder)
                if over and not (part.protected or part.label in store.own):
                    store.drop([part])

    def _image_of(self, file: Any) -> tuple[SegmentMapping, int] | None:
        """With the file's size. The segment may have spare room after that."""
        readers.before_using(file)
        with contextlib.suppress(OSError, ShmdError):
            if self._loadable and (path := readers.real_path(file)):
                status = os.stat(path)
                part = self._loadable.get((status.st_mtime_ns, status.st_size))
                for mapping in open_images(self._link, [part] if part else []).values():
                    return mapping, status.st_size
        return None


@functools.cache
def shared() -> Folders:
    """This process's."""
    return Folders()


def finish_earlier_jobs() -> None:
    """A program looks for its last checkpoint on disk, without asking. This starts no daemon."""
    # Not in a loader's spawned worker, which imports the program again.
    if not getattr(multiprocessing.current_process(), "_inheriting", False):
        try:
            if _daemon_runs(link := Client()._link):
                Files(link, _HISTORY, _KEEP_SECONDS, math.inf).finish_earlier_jobs()
        except ShmdError as error:
            log.warning("%s", error)


def _daemon_runs(link: Link) -> bool:
    """A call would start one, or wait for seconds."""
    with contextlib.suppress(OSError):
        DescriptorConnection(link.address).close()
        return True
    return False


def _is_plain(tensors: Any) -> bool:
    """Otherwise safetensors gets them, to raise its own error or to pack them."""
    if not (isinstance(tensors, dict) and all(map(is_dense, tensors.values()))):
        return False
    spans = sorted((t.data_ptr(), t.nbytes) for t in tensors.values() if t.nbytes)
    apart = all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))
    return apart and not any(
        t.is_meta or not t.is_contiguous() or "float4" in str(t.dtype) for t in tensors.values()
    )


def _lay_out_safetensors(tensors: dict[str, torch.Tensor], metadata: Any, image: Image) -> None:
    """The library gives the order and the dtypes' names, in its header for tiny tensors."""
    tiny = {name: torch.empty(1, dtype=t.dtype, device="cpu") for name, t in tensors.items()}
    sample = safetensors.torch.save(tiny, metadata)
    header = json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])
    names, end = sorted(tensors, key=lambda name: header[name]["data_offsets"]), 0
    for name in names:
        span = [end, end := end + tensors[name].nbytes]
        header[name] |= {"shape": list(tensors[name].shape), "data_offsets": span}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    image.add_raw(len(text).to_bytes(8, "little") + text, [tensors[name] for name in names])


@functools.cache
def _patch(folders: Folders) -> None:
    def save(theirs: Any, obj: object, f: object, *args: Any, **options: Any) -> None:
        if args or options:
            readers.before_using(f)
        elif folders._put(f, lambda image: image.add_object(obj)):
            return
        theirs(obj, f, *args, **options)

    def save_file(theirs: Any, tensors: Any, filename: Any, *args: Any, **options: Any) -> None:
        metadata = args[0] if args else options.get("metadata")
        lay_out = functools.partial(_lay_out_safetensors, tensors, metadata)
        known = len(args) < 2 and options.keys() <= {"metadata"}
        if not (folders._current and known and _is_plain(tensors)):
            readers.before_using(filename)
        elif folders._put(filename, lay_out):
            return
        theirs(tensors, filename, *args, **options)

    def load(theirs: Any, f: Any, *args: Any, **options: Any) -> Any:
        as_file = options.get("mmap") or str(f).endswith(".safetensors")
        if (image := folders._image_of(f)) and not as_file:
            return theirs(
                Window(image[0].whole().data[: image[1]]), *args, **options | {"mmap": False}
            )
        return theirs(f, *args, **options)

    def load_file(theirs: Any, filename: Any, device: Any = "cpu", **options: Any) -> Any:
        if options.keys() <= {"backend"} and (image := folders._image_of(filename)):
            return {name: tensor.to(device) for name, tensor in tensors_in(image[0]).items()}
        return theirs(filename, device, **options)

    def opening(theirs: Any) -> type:
        class safe_open(abc.ABC):  # noqa: B024
            def __new__(cls, filename: Any, *args: Any, **options: Any) -> Any:
                readers.before_using(filename)
                return theirs(filename, *args, **options)

        safe_open.register(theirs)
        return safe_open

    calls: dict[str, Any] = {"torch.save": save, "safetensors.torch.save_file": save_file}
    calls |= {"torch.load": load, "safetensors.torch.load_file": load_file}
    with patches.also_where_imported(*calls, "safetensors.safe_open"):
        for name, call in calls.items():
            patches.around(name, call)
        patches.wrap("safetensors.safe_open", opening)
    readers.watch()  # last, since its hook slows that search of the modules
