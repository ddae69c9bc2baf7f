"""What the daemon writes at the start of a channel's segment, so that readers need not ask.

Three native u64: the id of the newest generation, its number, and the two XORed, by which a reader
tells a write that is half done. With no generation they describe the channel's own segment, whose
number is 0. An id of 0 says nothing, as in a channel that has been removed: ask the daemon.
"""

import struct

CHANNEL_KIND = "channel"
_NEWS = struct.Struct("3Q")
SIZE = _NEWS.size


def encode(segment_id: int, number: int) -> bytes:
    return _NEWS.pack(segment_id, number, segment_id ^ number)


def decode(page: memoryview) -> tuple[int, int]:
    """The id and the number."""
    segment_id, number, check = _NEWS.unpack_from(page)
    return (segment_id, number) if segment_id ^ number == check else (0, 0)
