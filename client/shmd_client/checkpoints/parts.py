"""The parts of checkpoints that a daemon has. A part is the image of one file, in two segments.

- The image has no name, so that the process that made it can fill it again for a later save.
- The label has a name, a `keep`, and a note that describes the part. It keeps the image alive with
  a ticket. It is published once the image is complete, and removed before the image is touched
  again. Until the part is on disk the label is protected, so it neither expires nor is evicted.

A part that is sent to disk after its save gets a mark, since its note cannot change. That is a
generation of the label, and so ends with it.

Under a 0.3.0 daemon, whose protection does not stop a name expiring, a guard keeps the label too.
"""

import hashlib
import json
import os
import re
import struct
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from shmd_protos.errors import InvalidRequest, Mismatch
from shmd_protos.names import LABEL_KIND
from shmd_protos.v1 import shmd_pb2 as pb

if TYPE_CHECKING:
    from shmd_client.link.link import Link

PREFIX = "/shmd.checkpoints/"
LAYOUT = "layout=2"
# The notes of layout 1 lack `inode`, `volume` and `after`.
_KNOWN_LAYOUTS = ("layout=1", LAYOUT)
# A row of an image's table, for one storage: where its archive starts, the offset and length of its
# bytes, and the two places for their CRC-32, which the writer fills in.
ROW = struct.Struct("=5q")
# The path has to fit in a label's note.
_MAX_PATH_BYTES = 3000
_URL = re.compile(r"(?!memory:|http)[a-z][\w+.-]*://[\w.@-]+(:\d+)?(/[^/?]+)*")


class Part(NamedTuple):
    # Shared by the parts of one call of `save`, and by no others. A later save has a greater one.
    # In a writer's queue, a part with none stands for the deletion of its file.
    save: str
    folder: str
    file: str
    persist: bool = True
    # These three are for a part of a step. A file that stands alone, as Lightning's do, has none.
    run: str = ""
    step: int = 0
    ranks: int = 0
    # The image. Its segment has the file's bytes and then a table with `rows` rows.
    segment: int = 0
    nbytes: int = 0
    rows: int = 0
    # Where the run was: the inode of its file `id`, and what this node had mounted at `folder`.
    inode: int = 0
    volume: str = ""
    # The last save that the run had sent to disk before this one, if any.
    after: str = ""
    # These two are not in the note. The label's name identifies the part.
    label: str = ""
    protected: bool = False

    @property
    def guard(self) -> str:
        return f"{self.label}/unwritten"

    @property
    def ticket(self) -> str:
        """The ticket by which the label keeps the image."""
        return f"{self.save}.{self.segment:x}"

    def note(self) -> bytes:
        fields = self._asdict()
        del fields["label"], fields["protected"]
        return json.dumps(fields, ensure_ascii=False).encode(errors="surrogateescape")

    def table(self, image: memoryview) -> Iterator[tuple[int, ...]]:
        return ROW.iter_unpack(image[self.nbytes : self.nbytes + self.rows * ROW.size])


def new_save(after: str = "") -> str:
    """Greater than `after`, even if that came from a node whose clock was ahead."""
    return f"{max(time.time_ns(), int(after[:16] or '0', 16) + 1):016x}{os.urandom(4).hex()}"


def real_path(given: "str | os.PathLike[str]") -> str:
    path = os.fsdecode(given) if isinstance(given, (str, bytes, os.PathLike)) else ""
    path = re.sub(r"^(file|local)://", "", path)
    if not path or "\0" in path:
        raise InvalidRequest(f"checkpoints need a folder's path or URL, not {given!r}")
    if "://" not in path:
        path = os.path.realpath(os.path.expanduser(path))
    elif not _URL.fullmatch(path := path.rstrip("/")):  # not shown, since it may hold a secret
        raise InvalidRequest(
            "a URL for checkpoints is like s3://bucket/run, in storage that other processes can "
            "write to. It has no query or password: those go in storage_options."
        )
    if len(json.dumps(path, ensure_ascii=False).encode(errors="surrogateescape")) > _MAX_PATH_BYTES:
        raise InvalidRequest(f"the path {path[:60]}... is too long for a checkpoint's")
    return path


def prefix_of(folder: str) -> str:
    """A full name, so that it does not depend on the job's namespace."""
    return f"{PREFIX}{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}/"


def find(link: "Link", folder: str = "", everywhere: bool = False) -> list[Part]:
    """This user's parts that were saved to `folder`, or to any, oldest first."""
    prefix = prefix_of(folder)
    entries = _own_entries(link, PREFIX if everywhere else prefix)
    names, marked = {e.segment.name for e in entries}, {entry.parent for entry in entries}
    found = []
    for entry in entries:
        spec, name = entry.segment.spec, entry.segment.name
        if part := described_by(spec):
            persist = part.persist or entry.segment.id in marked
            part = part._replace(label=name, persist=persist)
            found.append(part._replace(protected=entry.unevictable or part.guard in names))
        elif name.startswith(prefix) and spec.parameters not in ("", *_KNOWN_LAYOUTS):
            raise Mismatch(f"the checkpoints of {folder} in memory need a later release of shmd")
    return sorted(found)


def still_labelled(link: "Link", wanted: Iterable[Part]) -> set[str]:
    prefix = os.path.commonpath([part.label for part in wanted] or [""])
    return {entry.segment.name for entry in _own_entries(link, prefix)} if prefix else set()


def unprotect(link: "Link", part: Part) -> None:
    for entry in _own_entries(link, part.label):
        if entry.segment.name == part.guard:
            link.remove(entry.segment.name, missing_ok=True)
        elif entry.unevictable:
            link.protect(entry.segment.id, False)


def described_by(spec: pb.Spec) -> Part | None:
    if spec.kind != LABEL_KIND or spec.parameters not in _KNOWN_LAYOUTS:
        return None
    try:
        part = Part(**json.loads(spec.note.decode(errors="surrogateescape")))
    except (ValueError, TypeError, RecursionError):  # root lists what any user has made
        return None
    return part if list(map(type, part)) == list(map(type, Part("", "", ""))) else None


def is_own(entry: pb.Entry) -> bool:
    """Only root is shown other users' segments, and it must not open a path that they named."""
    return os.geteuid() != 0 or entry.uid == 0


def _own_entries(link: "Link", prefix: str) -> list[pb.Entry]:
    named = (e for e in link.entries(prefix) if e.state != "filling" and not e.removed)
    return list(filter(is_own, named))
