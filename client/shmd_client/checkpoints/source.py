"""Opens the files of a step, from this node's memory or from disk."""

import bisect
import contextlib
import logging
import os
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed.checkpoint as dcp

from shmd_client.checkpoints import disk, mounts, stamps, store
from shmd_client.checkpoints.disk import Save
from shmd_client.checkpoints.errors import Vanished as Vanished
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.run import Run
from shmd_client.process import threads
from shmd_protos.errors import ShmdError
from shmd_protos.units import format_size

log = logging.getLogger("shmd")

_LARGE = 1 << 20


class Source:
    """The files of one save, as this rank can reach them."""

    def __init__(self, run: Run, save: Save, wanted: Iterable[Part] = ()) -> None:
        """Those of the `wanted` parts that are still in memory are read from there."""
        self._folder, self._save, self.path = run.folder, save, run.folder.step(save.step)
        opened = store.open_images(run.store.link, wanted)
        self._images = {part.file: (part, mapping) for part, mapping in opened.items()}
        self._gaps: dict[str, dict[int, memoryview]] = {}
        # The length of each item that has been asked for, by its file and offset.
        self._asked = asked = dict[object, int]()
        run.progress.show(lambda: f"read {format_size(sum(list(asked.values())))}")
        self._files: dict[str, mounts.View] = {}
        self._checksums: dict[str, stamps.Checksums] = {}
        # The items that other nodes have sent, by file and offset.
        self.received: dict[tuple[str, int], bytes] = {}

    def in_memory(self, name: str) -> bool:
        return name in self._images

    def is_checked(self, name: str) -> bool:
        """Whether `item` checks every byte that it gives of this file on disk."""
        self.content(name)
        return name in self._checksums and bool(self._checksums[name].rows)

    def content(self, name: str) -> mounts.View:
        if name in self._images:
            part, mapping = self._images[name]
            return mapping.whole().data[: part.nbytes]
        if name not in self._files:
            mapped, ending = self._open(name), stamps.ending(self._save.id)
            if self._save.ranks and name != disk.METADATA and mapped[-len(ending) :] != ending:
                raise disk.damaged(self.path, f"{name} is cut short, or is from another save")
            self._files[name] = mapped
            self._checksums[name] = stamps.Checksums(self._files[name])
        return self._files[name]

    def metadata(self) -> list[bytes]:
        """One, or one for each rank if `dcp.save` wrote the step with `use_collectives=False`."""
        names = [disk.METADATA]
        if not (self._save.ranks or mounts.is_file(os.path.join(self.path, disk.METADATA))):
            there = self._folder.names_of(self._save.step)
            count = sum(name.endswith(disk.METADATA) for name in there)
            names = [f"__{rank}{disk.METADATA}" for rank in range(count)] or names
        with as_damage(self.path, disk.METADATA):
            return [bytes(self.content(name)[:]) for name in names]

    def item(self, place: Any, check: bool = True) -> memoryview:
        if (sent := self.received.get((place.relative_path, place.offset))) is not None:
            return memoryview(sent)
        found = self.content(place.relative_path)[place.offset : place.offset + place.length]
        if len(found) != place.length:
            raise disk.damaged(self.path, f"{place.relative_path} is cut short")
        self._asked[place.relative_path, place.offset] = place.length
        checksums = self._checksums.get(place.relative_path)
        if check and checksums and not checksums.hold(place.offset, place.offset + place.length):
            raise disk.damaged(self.path, f"{place.relative_path} fails its checksum")
        return found

    def check_large(self, places: Iterable[Any]) -> None:
        """Ahead of `item`, on several cores. A bucket's download has threads of its own."""

        def check(place: Any) -> None:
            with as_damage(self.path, place.relative_path):
                self.item(place)

        large = [place for place in places if place.length >= _LARGE and not self._folder.is_url]
        for name in {place.relative_path for place in large}:
            with as_damage(self.path, name):
                self.content(name)
        threads.for_each(check, large, worth=len(large))

    def values(self, place: Any) -> memoryview | None:
        """A dense tensor's bytes within its archive, if the image or the file has a table."""
        if (name := place.relative_path) in self._images:
            if name not in self._gaps:
                part, memory = self._images[name][0], self._images[name][1].whole().data
                self._gaps[name] = {r[0]: memory[r[1] : r[1] + r[2]] for r in part.table(memory)}
            return self._gaps[name].get(place.offset)
        item, rows = self.item(place), self._checksums[name].rows
        # Of the spans that have checksums, one ends where these bytes begin, and the next is them.
        index = bisect.bisect_left(rows, (place.offset + 1,))
        ends = [end - place.offset for end, _ in rows[index : index + 2]]
        return item[ends[0] : ends[1]] if len(ends) == 2 and ends[1] < place.length else None

    def _open(self, name: str) -> mounts.View:
        folder, save = self._folder, self._save
        if save.ranks:
            with contextlib.suppress(FileNotFoundError):
                return mounts.view(folder.staged_file(save, name))
        try:
            return mounts.view(os.path.join(self.path, name))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise disk.damaged(self.path, f"it has no file {name}") from None
        finally:
            # After opening, in case the step is being replaced.
            there = folder.save_of(save.step)
            if there != (save if save.ranks else None) and not self._is_still_there(name):
                raise Vanished(f"{self.path} was dropped, deleted or replaced while it was read")

    def _is_still_there(self, name: str) -> bool:
        """For a save whose metadata on disk is damaged, or has yet to follow its data."""
        path = os.path.join(self.path, name)
        return bool(self._save.ranks) and stamps.id_at_end(path) == self._save.id


@contextlib.contextmanager
def as_damage(path: str, name: str) -> Iterator[None]:
    """Parsers raise all kinds of things at bytes that make no sense."""
    try:
        with disk.explained(f"read {os.path.join(path, name)}"):
            yield
    except (ShmdError, MemoryError):
        raise
    except Exception as error:
        raise disk.damaged(path, f"{name} cannot be read ({error!r:.200})") from error


def parse(content: bytes, path: str) -> dcp.Metadata:
    if (stamp := stamps.stamp_in(content)) and stamp["format"] > stamps.FORMAT:
        raise disk.CheckpointError(f"{path} has format {stamp['format']}, which needs a later shmd")
    if stamp and stamp["crc"] != stamps.crc_before_stamp(content):
        raise disk.damaged(path, f"{disk.METADATA} does not match its checksum")
    with as_damage(path, disk.METADATA):
        metadata = pickle.loads(content)
        if not isinstance(metadata, dcp.Metadata) or not isinstance(metadata.storage_data, dict):
            raise TypeError(f"it holds a {type(metadata).__name__}")
    return metadata


def is_sound(run: Run, save: Save) -> bool:
    """Whether a save on disk has all its files, at their full length. It reads no tensor."""
    source = Source(run, save)
    try:
        parsed = [parse(content, source.path) for content in source.metadata()]
        places = [place for metadata in parsed for place in metadata.storage_data.values()]
        last = {place.relative_path: place for place in sorted(places, key=lambda p: p.offset)}
        for name, place in last.items():
            with as_damage(source.path, name):
                source.item(place, check=False)
    except Vanished:
        return False
    except disk.CheckpointError as error:
        log.warning("%s", error)
        return False
    return True
