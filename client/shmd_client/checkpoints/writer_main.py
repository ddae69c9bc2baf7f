"""The writer: a process that puts images on disk, in order, whatever becomes of the trainer.

It reads jobs from a socket, with a descriptor of each image, and answers each with its number,
which is negated if the file's place had been deleted. It ends when the socket is closed and
drained, or at the first failure: a later job may be to delete the file that this one was to
succeed. Its standard output is a file that says how far it has got. It imports neither torch nor
NumPy.
"""

import contextlib
import errno
import fcntl
import gc
import os
import pickle
import signal
import socket
import sys
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from shmd_client.checkpoints import buckets, disk, errors, mounts, parts, stamps
from shmd_client.checkpoints.parts import Part
from shmd_client.checkpoints.staging import conclude, is_work
from shmd_client.link.link import Link, link_to
from shmd_client.process import address_space
from shmd_protos.address import Address
from shmd_protos.errors import OutOfMemory, ShmdError

# The exit status after a failure to write is this plus the errno, with the message on stderr.
FAILED = 100
_MAX_JOB_BYTES = 1 << 18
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
        number, part, bucket = pickle.loads(message)
        buckets.known.clear()
        if bucket:
            buckets.known[bucket.url] = bucket
            with contextlib.suppress(OSError):
                os.chdir(bucket.cwd)  # an option may name a file of keys
        try:
            if part.save:
                number *= 1 if _persist(link, part, images[0]) else -1
                _unprotect(link, part)
                fcntl.flock(images[0], fcntl.LOCK_UN)
                os.close(images[0])
                if bucket:
                    gc.collect()  # asyncio's errors leave cycles, through which the image is mapped
            elif is_work(part.folder):
                number *= 1 if conclude(part.folder, disk.target_of(part)) else -1
            else:
                disk.delete(disk.target_of(part))
        except disk.CheckpointError as error:
            print(error.strerror or error, file=sys.stderr)
            sys.exit(FAILED + (error.errno or 0))
        with contextlib.suppress(ConnectionError):
            trainer.send(str(number).encode())


def _unprotect(link: Link, part: Part) -> None:
    with contextlib.suppress(ShmdError):  # with no daemon there is no label
        parts.unprotect(link, part)


def _persist(link: Link, part: Part, image: int) -> bool:
    """False if it has been given up. A folder that is not there is a failure, and not that."""
    # The trainer has this lock until its save ends. So may the writer of a job that died.
    fcntl.flock(image, fcntl.LOCK_EX)
    with disk.explained(f"write {disk.target_of(part)}"):
        if part.run:
            with disk.folder_of(part) as folder:
                if folder:
                    return _write_to_step(folder, part, image)
            _unprotect(link, part)
        else:
            for _ in mounts.attempts():
                if (written := _write_alone(part, image)) is not None:
                    return written
            if not _is_unmounted(part):
                return False
    raise errors.away(part.folder)


def _write_to_step(folder: disk.Folder, part: Part, image: int) -> bool:
    save = disk.Save.of(part)
    path = os.path.join(folder.staging(save), part.file)
    try:
        if part.file not in folder.files_of(save):
            if folder.is_url:
                _upload(part, image, lambda: folder.place_for(save, part.file))
            else:
                _write(part, image, f"{path}.partial", os.O_CREAT)
            if not mounts.rename(f"{path}.partial", path):
                mounts.touch(f"{path}.done")
    except OSError as error:
        # NFS has an error of its own for what has been deleted, so look rather than ask errno.
        if isinstance(error, (PermissionError, ShmdError)) or mounts.exists(folder.staging(save)):
            raise
        if not folder.accounts_for(save):
            return False
    folder.commit(save)
    return True


def _write_alone(part: Part, image: int) -> bool | None:
    """None if its folder is away."""
    staging, target = disk.staging_of(part), disk.target_of(part)
    if bucket := buckets.of(target):
        with contextlib.suppress(FileNotFoundError):
            _upload(part, image, lambda: target if disk.is_due(part) else "")
        mounts.unlink(staging)
        bucket.check()
        return disk.save_at(target) >= part.save
    try:
        _write(part, image, staging, 0)
        if disk.is_due(part):
            mounts.move(staging, target)
            mounts.sync(part.folder)
        mounts.unlink(staging)
    except OSError as error:
        if not isinstance(error, FileNotFoundError) and os.path.exists(staging):
            raise
    if disk.save_at(target) >= part.save:
        return True
    # A work folder is gone once another process has committed it.
    home = os.path.dirname(part.folder) if is_work(part.folder) else part.folder
    away = os.path.exists(staging) or not os.path.isdir(home) or _is_unmounted(part)
    return None if away else False


def _is_unmounted(part: Part) -> bool:
    return part.volume not in ("", mounts.volume_of(part.folder))


def _upload(part: Part, image: int, place: Callable[[], str]) -> None:
    """`place` gives the URL for as long as the file is wanted."""
    if not (bucket := buckets.of(path := place())):
        raise FileNotFoundError(errno.ENOENT, "it was given up")
    bucket.upload(path, part.nbytes, lambda: _chunks(part, image), lambda: place() == path)


def _write(part: Part, image: int, path: str, flags: int) -> None:
    """From start to end, since a bucket's mount may allow nothing else."""
    descriptor, done, advised = os.open(path, os.O_WRONLY | os.O_TRUNC | flags, 0o666), 0, 0
    try:
        with open(descriptor, "wb", 1 << 16, closefd=False) as file:
            for chunk in _chunks(part, image):
                if (done := done + file.write(chunk)) >= advised + _CHUNK:
                    # This starts the write-back, so that the disk works while we copy. It also
                    # frees what has been written since, whose pages then serve for the next chunks.
                    os.posix_fadvise(descriptor, 0, done, os.POSIX_FADV_DONTNEED)
                    advised = done
        os.fsync(descriptor)
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, 0)  # a full disk gets its space back
        raise
    finally:
        os.close(descriptor)


def _chunks(part: Part, image: int) -> Iterator[bytes | memoryview]:
    try:
        # Unmapped when it is collected: closing it would fail while a traceback has a view.
        memory = memoryview(address_space.map_file(image, "its image"))
    except OutOfMemory as error:  # the trainer hears of a failure by its errno
        raise OSError(errno.ENOMEM, str(error)) from error
    done, reported = 0, -_CHUNK
    for piece in _pieces(part, memory):
        for start in range(0, len(piece), _CHUNK):
            if done >= reported + _CHUNK:
                os.lseek(1, 0, os.SEEK_SET)
                os.write(1, b"%20d%20d" % (reported := done, part.nbytes))
            yield (chunk := piece[start : start + _CHUNK])
            done += len(chunk)


def _pieces(part: Part, memory: memoryview) -> Iterator[bytes | memoryview]:
    """The file's bytes, with each storage's checksum filled in, and then the table of checksums."""
    gaps = sorted(row[1:] for row in part.table(memory))
    rows, done = bytearray(), 0
    with ThreadPoolExecutor(1) as thread:
        checksums = [thread.submit(zlib.crc32, memory[at : at + size]) for at, size, *_ in gaps]
        # Last first. In an image that 0.3.0 made, one of a gap's two places is before it.
        places = sorted([(at, n) for n, gap in enumerate(gaps) for at in gap[2:]], reverse=True)
        for number, (offset, length, *_) in enumerate([*gaps, (part.nbytes, 0)]):
            frame: list[bytes | memoryview] = []
            while places and places[-1][0] < offset:
                place, of = places.pop()
                frame += memory[done:place], checksums[of].result().to_bytes(4, "little")
                done = place + 4
            frame.append(memory[done:offset])
            yield from (*frame, memory[offset : (done := offset + length)])
            of_frame = 0
            for piece in frame:
                of_frame = zlib.crc32(piece, of_frame)
            rows += stamps.ROW.pack(offset, of_frame)
            if length:
                rows += stamps.ROW.pack(done, checksums[number].result())
    if part.run and part.file != disk.METADATA:
        yield stamps.table_of(bytes(rows), part.save)


if __name__ == "__main__":
    main()
