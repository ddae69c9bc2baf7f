"""What makes a request well formed, and within its user's limits."""

from shmd.daemon.registry.state import Limits
from shmd_protos.errors import InvalidRequest, LimitReached, limit_reached
from shmd_protos.names import MAX_NAME_BYTES, check_full_name, check_text
from shmd_protos.v1 import shmd_pb2 as pb

_MAX_DIMENSIONS = 64
_DIGEST_BYTES = 32
_MAX_NOTE_BYTES = 4096
# No pool bounds a sparse segment's length. No process could map more than this.
_MAX_SPARSE_BYTES = 128 << 40
_FIRST_PAGE = 4096
_WAYS_OUT = {
    "clients": "A process counts until it exits: end some, or start fewer workers.",
    "connections": "End some processes, or call client.close() in those that are idle.",
    "waiters": "Let some finish first, or make these calls from fewer threads and processes.",
}


def check_limit(limits: Limits, limit: str, count: int, what: str) -> None:
    if count >= getattr(limits, limit):
        raise past_limit(limits, limit, count, what, _WAYS_OUT[limit])


def past_limit(
    limits: Limits, limit: str, count: int, what: str, way_out: str, remark: str = ""
) -> LimitReached:
    allowed = getattr(limits, limit)
    message = (
        f"you have {count:,} {what}, and the daemon allows one user {allowed:,}. {way_out} "
        f"Or raise `{limit}` under [limits]."
    )
    sentences = filter(None, (message, limits.how_to_change, remark))
    return limit_reached(limit, allowed, " ".join(sentences))


def check_id(request_id: str) -> None:
    check_text(request_id, "a request or ticket id", 64)


def check_spec(spec: pb.Spec) -> None:
    check_text(spec.kind, "a kind", 64)
    check_text(spec.pool, "a pool", 64)
    if spec.dtype:
        check_text(spec.dtype, "a dtype", 64)
    if spec.parameters:
        check_text(spec.parameters, "parameters", 256)
    if len(spec.shape) > _MAX_DIMENSIONS:
        raise InvalidRequest(
            f"a shape has at most {_MAX_DIMENSIONS} dimensions, not {len(spec.shape)}"
        )
    if spec.sparse and not (spec.pool == "cpu" and spec.sparse <= spec.nbytes <= _MAX_SPARSE_BYTES):
        raise InvalidRequest(
            "a sparse segment is in the cpu pool, and has from `sparse` bytes to 128 TiB"
        )
    if spec.public and (spec.pool != "cpu" or spec.sparse or len(spec.public) != _DIGEST_BYTES):
        raise InvalidRequest(
            "a public segment is in the cpu pool, is not sparse, and has a SHA-256"
        )
    if spec.bounds_at and (spec.bounds_at % 8 or spec.bounds_at >= min(spec.sparse, _FIRST_PAGE)):
        raise InvalidRequest("`bounds_at` is a multiple of 8 in a sparse segment's first page")
    if len(spec.note) > _MAX_NOTE_BYTES:
        raise InvalidRequest(f"a note has at most {_MAX_NOTE_BYTES} bytes, not {len(spec.note)}")


def check_acquire(request: pb.AcquireRequest) -> None:
    check_full_name(request.name)
    if request.variant:
        check_text(request.variant, "a version", MAX_NAME_BYTES)
    if not (request.keep >= 0 and request.wait >= 0 and request.wait_filling >= 0):
        raise InvalidRequest(
            "keep, wait and wait_filling are seconds, 0 or more, not "
            f"{request.keep}, {request.wait} and {request.wait_filling}"
        )
    if request.create:
        check_spec(request.spec)
        if request.WhichOneof("which"):
            raise InvalidRequest("a generation is published, not created by Acquire")
        if request.zeros and not (request.spec.pool == "cpu" and request.spec.HasField("nbytes")):
            raise InvalidRequest("`zeros` needs the cpu pool and a size")
