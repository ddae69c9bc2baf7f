"""Leaves the records and descriptors with systemd while no process of the daemon runs.

Storing descriptors one by one takes the manager quadratic time, so it gets a single socket. Queued
in that are a memfd with the records, then further sockets whose queues hold the descriptors: one
queue is too small for a full daemon under the default net.core.wmem_max.
"""

import contextlib
import logging
import os
import socket
from collections.abc import Iterable, Iterator, Sequence

from shmd.daemon import handover, systemd
from shmd_protos.framing import MAX_DESCRIPTORS, close_all, receive_packet, send_packet
from shmd_protos.v1 import records_pb2 as records

log = logging.getLogger(__name__)

_NAME = "shmd-parked-1"  # the number is this layout's version
_PER_QUEUE = 64 * MAX_DESCRIPTORS
_SO_PEEK_OFF = 42


def park(changes: Iterable[handover.Change]) -> None:
    batch = records.Batch()
    descriptors: list[int] = []
    for key, record, attached in changes:
        batch.changes.add(key=key, record=record, descriptors=len(attached))
        descriptors += attached
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(os.memfd_create("shmd-records"), "wb"))
        file.write(batch.SerializeToString())
        file.flush()
        queues = [stack.enter_context(_queue(part)) for part in _parts(descriptors, _PER_QUEUE)]
        with _queue([file.fileno(), *(queue.fileno() for queue in queues)]) as root:
            systemd.store(_NAME, root.fileno())
    log.info("left %d records with systemd, for a restart", len(batch.changes))


def unpark() -> handover.Holdings:
    """Read what was parked and leave it there, so that a crash now loses nothing."""
    holdings = handover.Holdings()
    root = systemd.stored(_NAME)
    if root is None:
        return holdings
    file, *queues = _peek_all(root)
    # Not read(): the offset is shared with every earlier attempt.
    batch = records.Batch.FromString(os.pread(file, os.fstat(file).st_size, 0))
    close_all([file])
    descriptors = (descriptor for queue in queues for descriptor in _peek_all(queue))
    for change in batch.changes:
        attached = [next(descriptors) for _ in range(change.descriptors)]
        holdings.entries[change.key] = change.record, attached
    log.info("took %d records back from systemd", len(batch.changes))
    return holdings


def release() -> None:
    """Drop the parked copy. It pins every segment in it, and is about to go out of date."""
    systemd.forget(_NAME)


def _parts(items: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _queue(descriptors: Sequence[int]) -> socket.socket:
    reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with writer:
        writer.setblocking(False)
        for part in _parts(descriptors, MAX_DESCRIPTORS):
            send_packet(writer, b".", part)
    return reader


def _peek_all(descriptor: int) -> list[int]:
    found: list[int] = []
    with socket.socket(fileno=descriptor) as queue:
        queue.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, 0)
        while part := receive_packet(queue, 1, socket.MSG_PEEK)[1]:
            found += part
    return found
