"""The part of shmd ls that shows checkpoints: a row for each step, in place of its segments."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from shmd.cli import output
from shmd_client.checkpoints import buckets, disk, parts
from shmd_client.checkpoints.parts import Part
from shmd_protos.names import GUARD_KIND
from shmd_protos.units import format_size
from shmd_protos.v1 import shmd_pb2 as pb

# How many of a run's steps that are only on disk are shown.
_SHOWN = 5


@dataclasses.dataclass
class Step:
    """As this node has it."""

    part: Part
    labels: list[pb.Entry] = dataclasses.field(default_factory=list)
    nbytes: int = 0
    on_disk: str = ""

    def json(self) -> dict[str, object]:
        return {"folder": self.part.folder, "step": self.title, "on_disk": self.on_disk}

    @property
    def title(self) -> int | str:
        return self.part.step if self.part.run else self.part.file


def steps_among(entries: Collection[pb.Entry]) -> list[Step]:
    steps: dict[tuple[str, str], Step] = {}
    for entry in entries:
        part = parts.described_by(entry.segment.spec)
        if part and entry.state != "filling" and not entry.removed:
            step = steps.setdefault((part.folder, part.save), Step(part))
            step.labels.append(entry)
            step.nbytes += part.nbytes
    marked = {entry.parent for entry in entries}
    for step in steps.values():
        step.part = step.part._replace(
            persist=step.part.persist or step.labels[0].segment.id in marked
        )
        step.on_disk = _on_disk(step) if parts.is_own(step.labels[0]) else "unknown"
    return [steps[key] for key in sorted(steps)]


def segments_of(steps: Iterable[Step], entries: Iterable[pb.Entry]) -> set[int]:
    """The ids of the segments that these steps' rows stand for."""
    labels = [label for step in steps for label in step.labels]
    found = filter(None, (parts.described_by(label.segment.spec) for label in labels))
    ids = {label.segment.id for label in labels} | {part.segment for part in found}
    guards = {f"{label.segment.name}/unwritten" for label in labels}
    names = guards | {label.segment.name for label in labels}  # a mark has its label's name
    return ids | {entry.segment.id for entry in entries if entry.segment.name in names}


def unwritten_among(entries: Collection[pb.Entry]) -> set[int]:
    """The ids of the labels, images and 0.3.0's guards of parts that are still to be written."""
    guards = {
        (entry.uid, entry.segment.name): entry.segment.id
        for entry in entries
        if entry.segment.spec.kind == GUARD_KIND and not entry.removed
    }
    ids = set(guards.values())
    for entry in entries:
        # A guard keeps even a label that was removed.
        guarded = (entry.uid, f"{entry.segment.name}/unwritten") in guards
        protected = entry.unevictable and not entry.removed
        if (guarded or protected) and (part := parts.described_by(entry.segment.spec)):
            ids |= {entry.segment.id, part.segment}
    return ids


def _on_disk(step: Step) -> str:
    if buckets.is_url((part := step.part).folder):  # only its job has the keys
        pending = any(label.unevictable for label in step.labels)
        return "pending" if pending else "sent" if part.persist else "no"
    try:
        if part.run and disk.Folder(part.folder).run() != part.run:
            return "deleted" if disk.run_was_deleted(part) or not part.volume else "unknown"
        if disk.is_staged(part):
            return "pending"
        return "yes" if disk.is_committed(part) else "no"
    except (OSError, ValueError):
        return "unknown"


def print_table(steps: Iterable[Step]) -> None:
    runs = defaultdict(list)
    for step in steps:
        runs[step.part.folder].append(step)
    headings = ("CHECKPOINTS IN", "STEP", "IN MEMORY", "NAMES START", "ON DISK")
    rows = (row for folder, run in runs.items() for row in _rows(folder, run))
    output.print_table(headings, rows, numeric={"IN MEMORY"})


def _rows(folder: str, steps: list[Step]) -> Iterator[list[str]]:
    others: list[int] = []
    if any(step.part.run and step.on_disk != "unknown" for step in steps):
        with contextlib.suppress(OSError):
            shown = {step.title for step in steps if step.on_disk == "yes"}
            others = [number for number in disk.Folder(folder).steps() if number not in shown]
    if len(others) > _SHOWN:
        yield [folder, f"({len(others) - _SHOWN} more)", "-", "-", "yes"]
    for number in others[-_SHOWN:]:
        yield [folder, str(number), "-", "-", "yes"]
    for step in steps:
        prefix = step.labels[0].segment.name[: len(parts.prefix_of(""))]
        yield [folder, str(step.title), format_size(step.nbytes), prefix, step.on_disk]
