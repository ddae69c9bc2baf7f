"""Goes through a name's copies, the newest first, until one has the caller's inputs.

The daemon keeps any number of copies under a name and version, and lets one process at a time add
another. Each has its builder's record in its note, or if that is too long, in a second segment that
ends with it.
"""

import base64
import contextlib
import functools
import json
import warnings
import zlib
from collections.abc import Callable
from typing import TypeVar

from shmd_client.inputs import code, files
from shmd_client.inputs.record import Difference, Inputs, Record
from shmd_client.link import marks
from shmd_client.link.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_protos.advice import removal
from shmd_protos.errors import DaemonUnavailable, Mismatch, NotFound
from shmd_protos.labels import creator_of
from shmd_protos.v1 import shmd_pb2 as pb

T = TypeVar("T")

FORMAT = 1

# A note has at most 4,096 bytes.
_MAX_INLINE = 3700
# Older copies lose the name, so that a long sweep with a `keep` does not get ever slower.
_MAX_COPIES = 64
_UNRECORDED = Difference("it has no record of them, being from check=False or another release")


class StaleWarning(UserWarning):
    """The name had a copy from other inputs, so this call has made its own.

    The message names the code, value or file that differs.
    """


class Choice:
    """One call's search. With no `inputs` any copy will do.

    A `writer` never adds a copy beside another, since it would not see the others' writes.
    """

    def __init__(
        self, link: Link, request: pb.AcquireRequest, inputs: Inputs | None, writer: bool = False
    ) -> None:
        self.link, self.request, self.inputs, self.writable = link, request, inputs, writer
        self._writer, self._refusal, self._overflow = writer, "", list[SegmentMapping]()
        self.created = False
        request.choosing = True

    def obtain(
        self,
        request: pb.AcquireRequest,
        readonly: bool = False,
        build: Callable[[], SegmentMapping] | None = None,
    ) -> SegmentMapping:
        """As `segments.obtain`. `request` is the call's own, or one that waits or claims less."""
        # No closure: a traceback would keep its variables, and through them the unfinished copy.
        made = build and functools.partial(self._made_by, build)
        link, init = self.link, None if build else self._adopt
        while True:
            request.refused[:] = self.request.refused[:]
            try:
                mapping = segments.obtain(link, request, readonly=readonly, init=init, build=made)
            except NotFound:
                if not (self._writer and self._refusal):
                    raise
                raise Mismatch(
                    f"{self._refusal} With readonly=False, a second copy would split the writers. "
                    f"Pass another version=, or free the name with {removal(request.name)}."
                ) from None
            if self.created:
                return mapping
            if self._will_do(mapping):
                if request.keep:
                    self.link.keep(mapping.segment.id, request.keep)
                return mapping
            del mapping  # whose room the new copy may need
            if self._writer:
                request.create, request.wait = False, 0

    def run(self, build: Callable[[], T] | None) -> T:
        """Calls the user's build, and records what it reads."""
        if build is None:
            raise NotFound(f'no node has "{self.request.name}", and the call has no build')
        with self.inputs.recording() if self.inputs else contextlib.nullcontext():
            built = build()
        self.describe()
        return built

    def describe(self) -> None:
        """Puts the inputs so far in the request's note, for the copy that is about to be made."""
        # 0.3.0 reads these three fields of every note.
        note: dict[str, object] = {"python": "", "code": "", "where": ""}
        note["version"] = marks.version_of(self.request)
        if self.writable:
            note["writable"] = True
        self._overflow.clear()
        if self.inputs:
            data = zlib.compress(json.dumps(vars(self.inputs.record)).encode(), 1)
            note |= {"format": FORMAT, "inputs": base64.b64encode(data).decode()}
            if len(data) * 4 > _MAX_INLINE * 3:
                spec = pb.Spec(kind="inputs", pool="cpu", nbytes=len(data))
                self._overflow.append(overflow := segments.allocate(self.link, spec))
                overflow.bytes(0, len(data)).data[:] = data
                note["inputs"] = overflow.segment.id
        self.request.spec.note = json.dumps(note).encode()

    def warn_if_stale(self) -> None:
        if self.created and self._refusal:
            advice = "This call made a new copy. If the difference is harmless, pass check=False."
            warnings.warn(f"{self._refusal} {advice}", StaleWarning, stacklevel=len(code.callers()))

    def _made_by(self, build: Callable[[], SegmentMapping]) -> SegmentMapping:
        return self._adopt(build())

    def _adopt(self, mapping: SegmentMapping) -> SegmentMapping:
        self.created = True
        if self._overflow:
            segments.lend(self._overflow.pop(), parent=mapping.segment.id)
        return mapping

    def _will_do(self, mapping: SegmentMapping) -> bool:
        segment, refused = mapping.segment, self.request.refused
        if not self.inputs:
            return True
        if segment.id in refused:
            raise DaemonUnavailable("the daemon is older than this client. Upgrade it first.")
        record = record_of(mapping)
        difference = self.inputs.difference(record) if record else _UNRECORDED
        if not difference:
            files.pass_on(record.files if record else {})
            return True
        self._refusal = self._refusal or (
            f'{creator_of(segment)} made "{segment.name}" from other inputs: {difference.reason}.'
        )
        # What has been written to a copy cannot be built again.
        if not (self._writer or _note_of(segment).get("writable")):
            if len(refused) >= _MAX_COPIES:
                self.link.remove(segment.name, missing_ok=True, only_segment=segment.id)
                return False
            if difference.outdated:
                self.link.keep(segment.id, 0)
        refused.append(segment.id)
        return False


def record_of(mapping: SegmentMapping) -> Record | None:
    note = _note_of(mapping.segment)
    if note.get("format") != FORMAT:
        return None
    if isinstance(stored := note["inputs"], str):
        return Record(**json.loads(zlib.decompress(base64.b64decode(stored))))
    assert isinstance(stored, int)
    overflow = segments.redeem(mapping.link, stored, "", readonly=True)
    data = overflow.bytes(0, overflow.segment.spec.nbytes).data
    return Record(**json.loads(zlib.decompress(data)))


def _note_of(segment: pb.Segment) -> dict[str, object]:
    """The note of a cache from `Client.cache` is empty, and 0.3.0 put its version there."""
    with contextlib.suppress(ValueError):
        if isinstance(note := json.loads(segment.spec.note), dict):
            return note
    return {}
