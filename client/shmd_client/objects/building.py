"""Runs a `build` in one process of the node, for all that ask."""

import contextlib
import reprlib
from collections.abc import Callable
from typing import Any

from shmd_client.inputs.choosing import Choice
from shmd_client.inputs.record import Inputs
from shmd_client.link.link import Link
from shmd_client.memory import segments
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.memory.reservations import reserve
from shmd_client.objects import garbage, room
from shmd_client.objects.progress import Progress
from shmd_client.pickling.pack import is_array_kind
from shmd_protos.errors import InvalidRequest, OutOfMemory, out_of_memory
from shmd_protos.names import check_text
from shmd_protos.v1 import shmd_pb2 as pb

# A process group's way to get a name's segment. It calls the function in the one that builds.
Obtain = Callable[[Choice, bool, Callable[[], SegmentMapping], Progress], SegmentMapping]

_MAX_VERSION_BYTES = 512


def variant_of(version: object, pool: str) -> str:
    if isinstance(version, int) and not isinstance(version, bool):
        version = str(version)
    none = isinstance(version, str) and not version
    text = "" if none else check_text(version, "a version", _MAX_VERSION_BYTES)
    return text if pool == "cpu" else f"{text}@{pool}"


def inputs_of(build: object, check: object) -> Inputs | None:
    """None if any copy will do."""
    if build is None:
        return None
    if not callable(build) or is_array_kind(type(build)):
        raise InvalidRequest(
            "build is a function of no arguments that makes the data, so that only one process "
            f"has to, not {reprlib.repr(build)}"
        )
    return Inputs("build", build) if check else None


def once(
    choice: Choice,
    fill: Callable[[Progress], SegmentMapping],
    readonly: bool = True,
    obtain: Obtain | None = None,
) -> SegmentMapping:
    """`fill` runs only in the process that gets the claim, and is what calls `build`."""
    with Progress(choice.request.name) as progress:

        def run() -> SegmentMapping:
            progress.show(lambda: "building")
            return fill(progress)

        if obtain:
            return obtain(choice, readonly, run, progress)
        return choice.obtain(choice.request, readonly, run)


def allocate(link: Link, like: pb.Spec, nbytes: int, what: str, **options: Any) -> SegmentMapping:
    """As `segments.allocate`, but it may wait for room, and reports a lack as that of `what`."""
    spec = pb.Spec(nbytes=nbytes)
    spec.MergeFrom(like)
    if prepare := options.get("prepare"):
        options["prepare"] = room.ending_the_wait(prepare)

    def attempt() -> SegmentMapping:
        try:
            return segments.allocate(link, spec, **options)
        except OutOfMemory as error:
            if error.needed is None:
                raise
            # It has no name yet, so neither the daemon nor the check of the cgroup could give one.
            raise out_of_memory(
                what, error.needed, error.free, error.shortage, error.lacking
            ) from None

    return room.wait_for(link, spec, attempt, lambda: garbage.free_if_there_is_room(link))


def wait_to_build(link: Link, like: pb.Spec) -> None:
    """In a rollout, waits until the cgroup has room for as much again as the older copy.

    A `build` takes its memory without asking, so the kernel would kill it or a worker beside it.
    The new object may be smaller, so the build goes ahead if that room does not come.
    """

    def attempt() -> None:
        with reserve(link, size, size, ""):
            pass

    if size := room.largest_older(link, like):
        with contextlib.suppress(OutOfMemory):
            room.wait_for(link, like, attempt, lambda: garbage.free_if_there_is_room(link))
