"""The writer: a process that puts images on disk, in order, whatever becomes of the trainer.

It reads jobs from a socket, with a descriptor of each image, and answers each when it is done. It
ends when the socket is closed and drained, or at the first failure: a later job may be to delete
the file that this one was to succeed. It imports neither torch nor NumPy.
"""

import contextlib
import errno
import fcntl
import json
import os
import signal
import socket
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

from shmd_client.checkpoints import disk, parts
from shmd_client.checkpoints.parts import Part
from shmd_client.link.link import link_to
from shmd_client.process import address_space
from shmd_protos.address import Address
from shmd_protos.errors import OutOfMemory, ShmdError

# The exit status after a failure to write is this plus the errno, with the message on stderr.
FAILED = 100
_MAX_JOB_BYTES = 1 << 16
_CHUNK = 16 << 20


def main() -> None:
    # A scheduler sends these to a whole job, some time before it kills it. That time is ours.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    link, trainer = link_to(Address(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    trainer.setblocking(True)  # gevent makes its sockets non-blocking
    with contextlib.suppress(OSError):  # so that waking up does not push a rank off its core
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    while True:
        try:
            message, images, _, _ = socket.recv_fds(trainer, _MAX_JOB_BYTES, 1)
        except ConnectionResetError:
            continue  # it died with answers unread. Linux says so first, and still has its jobs
        if not message:
            return
        number, *fields = json.loads(message)
        part = Part(*fields)
        try:
            if part.save:
                _persist(part, images[0])
                with contextlib.suppress(ShmdError):  # with no daemon there is no label
                    parts.unprotect(link, part)
                os.close(images[0])
            else:
                disk.delete(disk.target_of(part))
        except disk.CheckpointError as error:
            print(error.strerror or error, file=sys.stderr)
            sys.exit(FAILED + (error.errno or 0))
        with contextlib.suppress(ConnectionError):
            trainer.send(str(number).encode())


def _persist(part: Part, image: int) -> None:
    # The trainer has this lock until its save ends. So may the writer of a job that died.
    fcntl.flock(image, fcntl.LOCK_EX)
    staging, target = disk.staging_of(part), disk.target_of(part)
    with disk.explained(f"write {target}"):
        try:
            if part.run:
                if not os.path.exists(path := os.path.join(staging, part.file)):
                    _write(part, image, f"{path}.partial", os.O_CREAT)
                    os.rename(f"{path}.partial", path)
                disk.Folder(part.folder).commit(disk.Save.of(part))
            else:
                _write(part, image, staging, 0)
                if disk.is_due(part):
                    os.rename(staging, target)
                    disk.sync(part.folder)
                else:
                    os.unlink(staging)
        except OSError as error:
            # NFS has an error of its own for what has been deleted, so look rather than ask errno.
            if os.path.exists(staging) or isinstance(error, PermissionError):
                raise


def _write(part: Part, image: int, path: str, flags: int) -> None:
    try:
        # Unmapped when it is collected: closing it would fail while a traceback has a view.
        memory = memoryview(address_space.map_file(image, "its image"))
    except OutOfMemory as error:  # the trainer hears of a failure by its errno
        raise OSError(errno.ENOMEM, str(error)) from error
    descriptor = os.open(path, os.O_WRONLY | flags, 0o666)
    with open(descriptor, "wb", buffering=0) as file, ThreadPoolExecutor(1) as thread:
        checksums, done = thread.submit(_checksums, part, memory), 0
        try:
            while done < part.nbytes:
                written = file.write(memory[done : min(done + _CHUNK, part.nbytes)])
                # This starts the write-back, so that the disk works while we copy.
                os.posix_fadvise(descriptor, done, written, os.POSIX_FADV_DONTNEED)
                done += written
            for offset, checksum in checksums.result().items():
                os.pwrite(descriptor, checksum.to_bytes(4, "little"), offset)
            os.fsync(descriptor)
        except OSError:
            with contextlib.suppress(OSError):
                file.truncate(0)  # a full disk gets its space back
            raise


def _checksums(part: Part, memory: memoryview) -> dict[int, int]:
    """By the offsets at which they belong."""
    found = {}
    for _, offset, length, first, second in part.table(memory):
        found[first] = found[second] = zlib.crc32(memory[offset : offset + length])
    return found


if __name__ == "__main__":
    main()
