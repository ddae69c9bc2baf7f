"""How logs, listings and errors name a client. Nothing is decided by these names."""

from shmd_protos.locks import pid_of
from shmd_protos.v1 import shmd_pb2 as pb

MAX_DESCRIPTION_BYTES = 200


def label_of(key: int, description: str = "") -> str:
    """By its pid if the daemon can see that, and else by its key and what it said of itself.

    A daemon in a PID namespace of its own sees pid 0 for everyone, and the pids that clients
    see for themselves repeat from one container to the next.
    """
    if pid := pid_of(key):
        return f"pid {pid}"
    return f"client {tag_of(key):06x}" + (f" ({description})" if description else "")


def creator_of(segment: pb.Segment) -> str:
    return segment.creator_label or f"pid {segment.creator_pid}"


def tag_of(key: int) -> int:
    """24 bits from the random part of a key."""
    return key >> 32 & 0xFFFFFF
