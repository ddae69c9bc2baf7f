"""The words of a cache's header, and the encoding of its keys. cache.c has the rest."""

import contextlib
import mmap
import operator
import reprlib
import struct
from typing import Any

from shmd_client.memory.sizes import round_up
from shmd_protos.errors import InvalidRequest

# Offsets in the header. The token of the thread whose turn it is to grow, and its wake-up word.
TURN, WAKEUP = 0, 8
# A CachedDataset's length plus one, and the keys of the openers that have been warned.
DATASET_LENGTH, WARNED, WARNED_WORDS = 16, 24, 61
# The epoch and the end of the usable memory, and the stripes that count hits and show writers.
BOUNDS, _STRIPES, _STRIPE_BYTES = 648, 768, 128
_WRITERS = range(16, _STRIPE_BYTES, 8)
# What the top of the index takes for each stripe.
_ROOT_BYTES = 64

_MAX_KEY = 16 << 20


def stripes_for(capacity: int) -> int:
    """One for each 64 KiB, as a power of two up to 256."""
    return min(1 << max((capacity >> 16) - 1, 0).bit_length(), 256)


def first_piece(capacity: int) -> int:
    """The header's pages, which the cache has from the start."""
    return round_up(_STRIPES + (_STRIPE_BYTES + _ROOT_BYTES) * stripes_for(capacity), mmap.PAGESIZE)


def writer_words(capacity: int) -> list[int]:
    stripes = (_STRIPES + _STRIPE_BYTES * stripe for stripe in range(stripes_for(capacity)))
    return [stripe + word for stripe in stripes for word in _WRITERS]


def encode_key(key: object) -> bytes:
    """It starts with its whole size, so that no key is the beginning of another."""
    with contextlib.suppress(TypeError, struct.error):
        body = b"t" + b"".join(map(_encode, key)) if isinstance(key, tuple) else _encode(key)
        if 4 + len(body) <= _MAX_KEY:
            return struct.pack("=I", 4 + len(body)) + body
    raise InvalidRequest(
        "a cache's key is an int, str or bytes, or a tuple of those, of less than 16 MiB, not "
        f"{reprlib.repr(key)}"
    )


def _encode(part: Any) -> bytes:
    if isinstance(part, str):
        # A file name that is not UTF-8 has lone surrogates.
        tag, data = b"s", str.encode(part, errors="surrogatepass")
    elif isinstance(part, bytes):
        tag, data = b"b", part
    elif isinstance(part, bool):
        raise TypeError
    # Samplers yield NumPy's integers, and a Subset over a tensor yields tensors.
    elif -(2**63) <= (number := operator.index(part)) < 2**63:
        return struct.pack("=cq", b"i", number)
    else:
        tag, data = b"I", hex(number).encode()
    return struct.pack("=cI", tag, len(data)) + data
