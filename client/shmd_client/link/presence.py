"""This process as the daemon and its peers know it."""

import mmap
import os
import sys
import warnings
from dataclasses import dataclass, field

from shmd_client import native
from shmd_client.process import address_space, libc
from shmd_client.process.interrupts import ignoring_os_errors
from shmd_protos import errors, locks
from shmd_protos.advice import SEE_DOCTOR
from shmd_protos.labels import MAX_DESCRIPTION_BYTES
from shmd_protos.v1 import descriptors_pb2 as wire

_BLIND = "this process cannot see the daemon's file locks, so it cannot tell that another has died"


@dataclass(frozen=True)
class Presence:
    token: str
    # Names this process to its peers, across PID namespaces. Never 0.
    key: int
    # Differs between daemons, and stays the same while one keeps its state through restarts.
    daemon_id: int
    # A descriptor of the presence page that is no lease.
    file: int
    # To ask about others' leases with. It is `file`, unless that would give wrong answers.
    probe: int
    # The address of the mapping that is its lease.
    page: int
    # Signs the marks of this user. It is empty where the daemon has no folder to keep one in.
    secret: bytes = field(repr=False)

    @classmethod
    def take(cls, reply: wire.DescriptorReply, descriptors: list[int]) -> "Presence":
        """Map the presence page for as long as this process lives, and not in its children."""
        lease, file = descriptors
        welcome, probe = reply.welcome, file
        if _hides_locks(file, welcome.presence):
            warnings.warn(f"{_BLIND}. {SEE_DOCTOR}", RuntimeWarning, stacklevel=1)
            # Every question to this fails, where `file` might say that a living peer has died.
            probe = os.open("/", os.O_PATH)
        try:
            region = native.core.Region(lease, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        except PermissionError:
            raise
        except OSError as error:  # which the caller would take for a broken connection
            what = "the page that shows the daemon that this process lives"
            raise address_space.cannot_map(what, mmap.PAGESIZE, error) from error
        region.detach()  # a forked child may have something else at that address
        libc.madvise(page := region.address, mmap.PAGESIZE, mmap.MADV_DONTFORK)
        # The file is never closed: another thread may be using it, and it pins the inode number.
        descriptors.remove(file)
        daemon_id = os.fstat(file).st_ino
        return cls(welcome.token, welcome.presence, daemon_id, file, probe, page, welcome.secret)

    def drop(self) -> None:
        """Only for one that was never used."""
        libc.munmap(self.page, mmap.PAGESIZE)
        for descriptor in {self.file, self.probe}:
            os.close(descriptor)

    @property
    def pid(self) -> int:
        """In the daemon's PID namespace."""
        return locks.pid_of(self.key)

    @property
    def device(self) -> int:
        """The one device that all memfds are on."""
        return os.fstat(self.file).st_dev

    @property
    def sees_locks(self) -> bool:
        """False in a sandbox that hides the locks of the daemon and of its other clients."""
        return self.probe == self.file

    def is_alive(self, key: int) -> bool:
        """Ask the kernel, not the daemon, whether the process with that key still lives."""
        try:
            return locks.is_locked(self.probe, key)
        except TimeoutError:
            raise  # from the caller's alarm
        except OSError as error:
            kind = (
                errors.PermissionDenied if isinstance(error, PermissionError) else errors.ShmdError
            )
            raise errors.with_remedy(kind, _BLIND, SEE_DOCTOR) from error


def _hides_locks(file: int, own_key: int) -> bool:
    """A sandbox may lack these locks, or keep a table of its own that the daemon's are not in."""
    with ignoring_os_errors():
        try:
            return not locks.is_locked(file, own_key)
        except PermissionError:
            return False  # a security policy's denial has its own error, once a call needs to ask
    return True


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
