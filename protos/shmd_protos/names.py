"""The names of segments and pools."""

import reprlib

from shmd_protos.errors import InvalidRequest

MAX_NAME_BYTES = 1024
MAX_NAMESPACE_BYTES = 255
MAX_FULL_NAME_BYTES = MAX_NAME_BYTES + MAX_NAMESPACE_BYTES + 2
WEIGHTS_PREFIX = "/shmd.weights"
# The daemon treats all kinds of segment alike. It knows these only to report and to explain them.
CACHE_KIND, WEIGHTS_KIND = "cache", "weights"
IMAGE_KIND, LABEL_KIND, GUARD_KIND = "checkpoint", "checkpoint label", "checkpoint guard"
# One epoch, in the word at a spec's `bounds_at`.
BOUNDS_EPOCH = 1 << 45


def check_text(text: object, what: str, limit: int) -> str:
    """Return `text` if it is a non-empty, printable string of at most `limit` bytes."""
    if isinstance(text, str) and text and text.isprintable() and len(text.encode()) <= limit:
        return text
    raise InvalidRequest(
        f"{what} must be printable text of 1 to {limit:,} bytes, not {reprlib.repr(text)}"
    )


def check_full_name(name: str) -> None:
    check_text(name, "a full name", MAX_FULL_NAME_BYTES)
    if not name.startswith("/") or name == "/":
        raise InvalidRequest(f'a full name is a slash and more, as in "/job/x", not "{name}"')


def full_name(name: str, namespace: str) -> str:
    if isinstance(name, str) and name.startswith("/"):
        # As long as a namespace can make it, so that whatever is listed can be given back.
        return check_text(name, "a full name", MAX_FULL_NAME_BYTES)
    return f"/{namespace}/{check_text(name, 'a name', MAX_NAME_BYTES)}"


def is_version(variant: str, pool: str, version: str) -> bool:
    """Whether a copy is of this version. On a GPU, its variant ends with its pool."""
    return variant in (version, f"{version}@{pool}")


def is_gpu_pool(name: str) -> bool:
    return name.startswith(("GPU-", "MIG-"))
