"""Gets the node's one copy of some weights, and makes it if there is none."""

import contextlib
import fcntl
import functools
import hashlib
import mmap
import os
import reprlib
import urllib.parse
import warnings
from typing import Any

import torch

from shmd_client.inputs import files
from shmd_client.inputs.choosing import Choice, StaleWarning
from shmd_client.inputs.record import Inputs
from shmd_client.link.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.receiving import receive
from shmd_client.objects import building
from shmd_client.objects.progress import Progress
from shmd_client.objects.weights.image import Image, tensors_in
from shmd_client.objects.weights.source import DTYPES, PAIRED, Source, is_floating
from shmd_client.process import libc
from shmd_client.process.collector import without_collection
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_client.torch_glue.tensors import dtype_name, find_dtype
from shmd_protos.errors import InvalidRequest
from shmd_protos.names import MAX_NAME_BYTES, WEIGHTS_KIND, WEIGHTS_PREFIX
from shmd_protos.public import digest_of, stamp_of
from shmd_protos.system import memfd
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb

_TARGETS = {dtype: code for code, dtype in DTYPES.items() if is_floating(code) and code != PAIRED}


def name_of(source: Source) -> str:
    """Every way to the same files gives the same name, in every job."""
    first, *others = paths = [os.fsencode(shard.real_path) for shard in source.shards]
    text = urllib.parse.quote(first)
    if others or len(text) > MAX_NAME_BYTES:
        digest = hashlib.blake2b(b"\0".join(paths), digest_size=6).hexdigest()
        text = f"{text[:MAX_NAME_BYTES]}+{digest}"
    return WEIGHTS_PREFIX + text


@releasing_on_failure
def weights(
    link: Link, request: pb.AcquireRequest, source: Source, dtype: Any, pin: bool
) -> dict[str, torch.Tensor]:
    if pin:
        from shmd_client.memory.cuda import pinning

    mapping = obtain(link, request, source, dtype, own=pin and not pinning.can_be_read_only())
    if pin:
        mapping = pinning.protected_view(mapping)
    return without_collection(functools.partial(tensors_in, mapping))


def obtain(
    link: Link,
    request: pb.AcquireRequest,
    source: Source,
    dtype: Any,
    *,
    own: bool = False,
    publish: bool = False,
) -> SegmentMapping:
    """A public copy if there is one, unless the caller needs its `own`, or is to `publish` one."""
    spec, code = request.spec, _code_for(source, dtype)
    spec.kind, spec.parameters = WEIGHTS_KIND, code and f"dtype={code}"
    digest = digest_of(stamp_of(shard.status) for shard in source.shards)
    if publish:
        spec.public = digest
        _remove_outdated(link, request)
    elif spec.pool == "cpu" and not own and (found := _public_copy(link, request, source, digest)):
        return found
    version = " ".join(filter(None, (code, "public" * publish)))
    request.variant = building.variant_of(version, spec.pool)
    stamps = {str(shard.real_path): files.stamp_of(shard.status) for shard in source.shards}
    choice = Choice(link, request, Inputs.of_files(stamps))

    def fill(progress: Progress) -> SegmentMapping:
        image = without_collection(lambda: Image(source, code, on_cpu=spec.pool == "cpu"))
        choice.describe()
        mapping = building.allocate(link, spec, image.size, str(source.path))
        if publish:  # a child that another thread forked meanwhile would stand in the seal's way
            libc.madvise(mapping.address, mapping.size, mmap.MADV_DONTFORK)
        image.write(mapping, progress.copying(image.size))
        readable = segments.redeem(link, mapping.segment.id, "", readonly=True)
        del mapping  # the kernel seals no file that has a writable mapping
        if publish:
            with contextlib.closing(link.file_of(readable.segment.id)) as file:
                fcntl.fcntl(file.number, memfd.F_ADD_SEALS, memfd.SEAL_WRITE | memfd.SEAL_SEAL)
        return readable

    return building.once(choice, fill)


def _public_copy(
    link: Link, request: pb.AcquireRequest, source: Source, digest: bytes
) -> SegmentMapping | None:
    def use(reply: wire.DescriptorReply, sent: list[int]) -> tuple[SegmentMapping | None, bool]:
        return receive(link, True, reply, sent).mapping, reply.outdated

    call = wire.OpenPublic(files=digest, parameters=request.spec.parameters, name=request.name)
    openers = [shard.open for shard in source.shards]
    mapping, outdated = link.open_public(call, openers, use) or (None, False)
    if outdated:
        warnings.warn(
            f"{source.path} has changed since its public copy was made, so this call uses a copy "
            "of your own. Even chmod or a new hard link is a change. Ask its publisher to run "
            "`shmd preload --public` again.",
            StaleWarning,
            stacklevel=6,
        )
    return mapping


def _remove_outdated(link: Link, request: pb.AcquireRequest) -> None:
    """This user's public copies that no reader can get any more. Their room may be needed."""
    for entry in list(link.entries(request.name)):
        copy = entry.segment
        if copy.id and copy.spec.public not in (b"", request.spec.public):
            link.remove(request.name, missing_ok=True, only_segment=copy.id)


def _code_for(source: Source, dtype: Any) -> str:
    """The format's code for the dtype. Empty if that is no change, so one copy serves both."""
    if dtype is None:
        return ""
    if (element := find_dtype(dtype)) not in _TARGETS:
        raise InvalidRequest(
            f"dtype is None or one of {', '.join(map(dtype_name, _TARGETS))}, not "
            f"{reprlib.repr(dtype)}"
        )
    code = _TARGETS[element]
    return code if any(shard.has_floats_other_than(code) for shard in source.shards) else ""
