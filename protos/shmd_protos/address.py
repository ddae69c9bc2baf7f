"""Where a daemon listens: a folder of sockets, or `@name` for a pair of abstract sockets."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shmd_protos.errors import InvalidRequest

SYSTEM_FOLDER = "/run/shmd"
GRPC_SOCKET = "shmd.sock"
DESCRIPTOR_SOCKET = "descriptors.sock"
_MAX_SOCKET_PATH = 107
_UCRED = struct.Struct("iII")


@dataclass(frozen=True)
class Address:
    location: str

    @classmethod
    def parse(cls, given: "str | os.PathLike[str]") -> "Address":
        """Accept the socket folder, the gRPC socket in it, or that socket as a `unix:` URL."""
        text = os.fspath(given) if isinstance(given, os.PathLike) else given
        if isinstance(text, str) and "\0" not in text:
            path = text.removeprefix("unix://").removeprefix("unix:")
            if path.startswith("@") and len(os.fsencode(path)) <= 80:
                return cls(path)
            host_and_port = "/" not in path and path.rpartition(":")[2].isdigit() and ":" in path
            if path and "://" not in path and not host_and_port and not path.startswith("@"):
                path = os.path.abspath(os.path.expanduser(path))
                folder, leaf = os.path.split(path)
                return cls(folder if leaf == GRPC_SOCKET else path)
        raise InvalidRequest(
            f"{given!r} is not a shmd address. Give the socket folder ({SYSTEM_FOLDER}), the "
            f"{GRPC_SOCKET} in it, or that socket as a unix: URL; shmd does not listen on TCP"
        )

    @classmethod
    def of_this_user(cls) -> "Address":
        """Slurm kills what a job started when the job ends, so each job has a daemon of its own."""
        job = os.environ.get("SLURM_JOB_ID")
        return cls(f"@shmd-{os.geteuid()}" + (f"-job-{job[:40]}" if job else ""))

    @property
    def abstract(self) -> bool:
        return self.location.startswith("@")

    @contextmanager
    def socket_path(self, leaf: str) -> Iterator[str]:
        """What to bind or connect to. It is valid only inside the block."""
        path = f"{self.location}/{leaf}"
        if self.abstract:
            yield "\0" + path[1:]
        elif len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
            yield path
        else:
            folder = os.open(self.location, os.O_PATH | os.O_DIRECTORY)
            try:
                yield f"/proc/self/fd/{folder}/{leaf}"
            finally:
                os.close(folder)

    def __str__(self) -> str:
        return self.location


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The pid and uid of the other end, as the kernel vouches for them."""
    pid, uid, _ = _UCRED.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    )
    return pid, uid
