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
import struct
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from shmd_client.checkpoints import disk, parts
from shmd_client.checkpoints.archive import ROW, Gap
from shmd_client.checkpoints.parts import Part
from shmd_client.link.link import Link, link_to
from shmd_client.process import address_space
from shmd_protos.address import Address
from shmd_protos.errors import OutOfMemory, ShmdError

# The exit status after a failure to write is this plus the errno, with the message on stderr.
FAILED = 100
HOLD, GO = b"hold", b"go"
_HOLD_SECONDS = 1.0
_MAX_JOB_BYTES = 1 << 16
_CHUNK = 16 << 20


def main() -> None:
    # A scheduler sends these to a whole job, some time before it kills it. That time is ours.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    link, trainer = link_to(Address(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    with contextlib.suppress(OSError):  # so that waking up does not push a rank off its core
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for message, descriptors in _jobs(trainer):
        number, job = json.loads(message)
        try:
            if isinstance(job, str):
                _delete(job)
            else:
                _persist(link, Part(**job), descriptors[0])
        except disk.CheckpointError as error:
            print(error.strerror or error, file=sys.stderr)
            sys.exit(FAILED + (error.errno or 0))
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ConnectionError):
            trainer.send(str(number).encode())


def _jobs(trainer: socket.socket) -> Iterator[tuple[bytes, list[int]]]:
    """Those that come between HOLD and GO are held back, unless the trainer dies or goes silent."""
    held, holding = [], False
    while True:
        trainer.settimeout(_HOLD_SECONDS if holding else None)
        try:
            message, descriptors, _, _ = socket.recv_fds(trainer, _MAX_JOB_BYTES, 1)
        except ConnectionResetError:
            continue  # it died with answers unread. Linux says so first, and still has its jobs
        except TimeoutError:
            message = GO
        if message in (HOLD, GO, b""):
            holding = message == HOLD
        else:
            held.append((message, descriptors))
        while held and not holding:
            yield held.pop(0)
        if not message:
            return


def _delete(path: str) -> None:
    with disk.explained(f"delete {path}"), contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _persist(link: Link, part: Part, image: int) -> None:
    # The writers of a dead job and of its successor may both have this part.
    fcntl.flock(image, fcntl.LOCK_EX)
    folder, staging = disk.Folder(part.folder), disk.staging_of(part)
    target = folder.step(part.step) if part.run else os.path.join(part.folder, part.file)
    with disk.explained(f"write {target}"):
        try:
            if part.run:
                _write_to_step(part, image, os.path.join(staging, part.file))
                folder.commit(disk.Save.of(part))
            else:
                _write(part, image, os.open(staging, os.O_WRONLY))
                if disk.is_due(part):
                    os.rename(staging, target)
                    disk.sync(part.folder)
                else:
                    os.unlink(staging)
        except OSError as error:
            # NFS has an error of its own for what has been deleted, so look rather than ask errno.
            if os.path.exists(staging) or isinstance(error, PermissionError):
                raise
    with contextlib.suppress(ShmdError):  # with no daemon there is no guard
        parts.remove(link, part.guard)


def _write_to_step(part: Part, image: int, path: str) -> None:
    if not os.path.exists(path):
        _write(part, image, os.open(f"{path}.partial", os.O_WRONLY | os.O_CREAT, 0o666))
        os.rename(f"{path}.partial", path)


def _write(part: Part, image: int, descriptor: int) -> None:
    try:
        # Unmapped when it is collected: closing it would fail while a traceback has a view.
        memory = memoryview(address_space.map_file(image, "its image"))
    except OutOfMemory as error:  # the trainer hears of a failure by its errno
        raise OSError(errno.ENOMEM, str(error)) from error
    with open(descriptor, "wb", buffering=0) as file, ThreadPoolExecutor(1) as thread:
        checksums = thread.submit(_checksums, part, memory)
        try:
            _copy(memory[: part.nbytes], file)
            for offset, checksum in checksums.result():
                os.pwrite(descriptor, checksum, offset)
            os.fsync(descriptor)
        except OSError:
            with contextlib.suppress(OSError):
                file.truncate(0)  # a full disk gets its space back
            raise


def _copy(content: memoryview, file: BinaryIO) -> None:
    done = 0
    while done < len(content):
        written = file.write(content[done : done + _CHUNK])
        # This starts the write-back, so that the disk works while we copy, not only in fsync.
        os.posix_fadvise(file.fileno(), done, written, os.POSIX_FADV_DONTNEED)
        done += written


def _checksums(part: Part, memory: memoryview) -> list[tuple[int, bytes]]:
    found = []
    for row in ROW.iter_unpack(memory[part.nbytes : part.nbytes + part.rows * ROW.size]):
        gap = Gap(*row[1:])
        checksum = struct.pack("<L", zlib.crc32(memory[gap.offset : gap.offset + gap.length]))
        found += [(gap.local_checksum, checksum), (gap.central_checksum, checksum)]
    return found


if __name__ == "__main__":
    main()
