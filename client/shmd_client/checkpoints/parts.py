"""The parts of checkpoints that a daemon has. A part is the image of one file.

It takes up to three segments, each of which keeps the one before alive with a ticket:

- The image has no name, so that the process that made it can fill it again for a later save.
- The label has a name, a `keep`, and a note that describes the part. It is published once the image
  is complete, and removed before the image is touched again.
- The guard is kept for ever. It is there for as long as the part is still to be written.
"""

import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Iterable

from shmd_client.link import listing
from shmd_client.link.link import Link, new_id
from shmd_protos.errors import InvalidRequest, Mismatch
from shmd_protos.names import GUARD_KIND, IMAGE_KIND, LABEL_KIND
from shmd_protos.v1 import shmd_pb2 as pb

PREFIX = "/shmd.checkpoints/"
IMAGE, LABEL, GUARD = IMAGE_KIND, LABEL_KIND, GUARD_KIND
LAYOUT = "layout=1"
# The path has to fit in a label's note.
_MAX_PATH_BYTES = 3000


@dataclasses.dataclass(frozen=True, order=True)
class Part:
    # Shared by the parts of one call of `save`, and by no others. A later save has a greater one.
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

    @property
    def label(self) -> str:
        return prefix_of(self.folder) + self.save + (f"/{self.file}" if self.run else "")

    @property
    def guard(self) -> str:
        return f"{self.label}/unwritten"

    @property
    def ticket(self) -> str:
        """By which the label keeps the image."""
        return f"{self.save}.{self.segment:x}"

    def note(self) -> bytes:
        return json.dumps(vars(self), ensure_ascii=False).encode(errors="surrogateescape")


def new_save(after: str = "") -> str:
    """Greater than `after`, even if that came from a node whose clock was ahead."""
    return f"{max(time.time_ns(), int(after[:16] or '0', 16) + 1):016x}{os.urandom(4).hex()}"


def real_path(given: "str | os.PathLike[str]") -> str:
    path = os.fsdecode(given) if isinstance(given, (str, bytes, os.PathLike)) else ""
    if not path or "\0" in path or "://" in path:
        raise InvalidRequest(
            f"checkpoints need the path of a local or mounted folder, not {given!r}"
        )
    path = os.path.realpath(os.path.expanduser(path))
    if len(Part("", path, "").note()) > _MAX_PATH_BYTES:
        raise InvalidRequest(f"the path {path[:60]}... is too long for a checkpoint's")
    return path


def prefix_of(folder: str) -> str:
    """A full name, so that it does not depend on the job's namespace."""
    return f"{PREFIX}{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}/"


def find(link: Link, folder: str | None = None) -> dict[Part, bool]:
    """This user's parts, oldest first, and whether each has its guard."""
    entries = listing.entries(link, prefix_of(folder) if folder else PREFIX)
    own = [entry for entry in entries if entry.uid == os.geteuid() or os.geteuid()]
    for entry in own if folder else ():
        if entry.segment.spec.kind == LABEL and entry.segment.spec.parameters != LAYOUT:
            raise Mismatch(f"the checkpoints of {folder} in memory need a later release of shmd")
    return among(own)


def among(entries: Iterable[pb.Entry]) -> dict[Part, bool]:
    ready = [e.segment for e in entries if e.state != "filling" and not e.removed]
    names = {segment.name for segment in ready}
    found = sorted(filter(None, (described_by(segment.spec) for segment in ready)))
    return {part: part.guard in names for part in found}


def described_by(spec: pb.Spec) -> Part | None:
    if (spec.kind, spec.parameters) != (LABEL, LAYOUT):
        return None
    try:
        fields = json.loads(spec.note.decode(errors="surrogateescape"))
        part = Part(**fields)
    except (ValueError, TypeError, RecursionError):  # root lists what any user has made
        return None
    like = vars(Part("", "", ""))
    return part if all(type(fields[key]) is type(like[key]) for key in fields) else None


def remove(link: Link, name: str) -> None:
    request = pb.RemoveRequest(request_id=new_id(), name=name, missing_ok=True)
    link.call("Remove", request, pb.RemoveReply)
