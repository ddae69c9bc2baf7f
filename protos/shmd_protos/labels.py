"""How logs, listings and errors name a client. Nothing is decided by these names."""

import os
import sys

from shmd_protos.locks import pid_of
from shmd_protos.v1 import shmd_pb2 as pb

MAX_DESCRIPTION_BYTES = 200


def describe_this_process() -> str:
    """For operators, where the daemon cannot see our pid."""
    program = os.path.basename(str(sys.argv[0])) if sys.argv else ""
    if program == "__main__.py":
        program = os.path.basename(os.path.dirname(sys.argv[0]))
    if program in ("", "-", "-c", "-m"):
        program = "python"
    rank = os.environ.get("RANK", "")
    who = program[:24] + (f" rank {rank[:9]}" if rank.isdecimal() else "")
    text = f"{who}, pid {os.getpid()} on {os.uname().nodename}"
    printable = "".join(letter if letter.isprintable() else "?" for letter in text)
    return printable.encode()[:MAX_DESCRIPTION_BYTES].decode(errors="ignore")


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
