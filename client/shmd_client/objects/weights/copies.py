"""Gets the node's one copy of some weights, and makes it if there is none."""

import hashlib
import os
import reprlib
import urllib.parse
from typing import Any

import torch

from shmd_client.link.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.objects import building
from shmd_client.objects.progress import Progress
from shmd_client.objects.weights.image import Image, tensors_in
from shmd_client.objects.weights.source import DTYPES, PAIRED, Source, is_floating
from shmd_client.process.tracebacks import releasing_on_failure
from shmd_client.torch_glue.tensors import dtype_name, find_dtype
from shmd_protos.errors import InvalidRequest
from shmd_protos.names import MAX_NAME_BYTES, WEIGHTS_PREFIX
from shmd_protos.public import stamp_of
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
    code = _code_for(source, dtype)
    stamps = hashlib.blake2b(b"".join(stamp_of(s.status) for s in source.shards), digest_size=8)
    request.variant = building.variant_of(f"{code} {stamps.hexdigest()}", request.spec.pool)
    built = []

    def read(mapping: SegmentMapping) -> dict[str, torch.Tensor]:
        if pin:
            from shmd_client.memory.cuda import pinning

            mapping = pinning.protected_view(mapping)
        return tensors_in(mapping)

    def fill(progress: Progress) -> SegmentMapping:
        image = Image(source, code, on_cpu=request.spec.pool == "cpu")
        mapping = building.allocate(link, request.spec, image.size, str(source.path))
        image.write(mapping, progress.copying(image.size))
        own = segments.redeem(link, mapping.segment.id, "", readonly=True)
        # Before it is published, so that what this process cannot use does not take the name.
        built.append(read(own))
        return own

    mapping = building.once(link, request, os.getpid, fill, True, None)
    return built.pop() if built else read(mapping)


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
