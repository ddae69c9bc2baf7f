"""systemd's notification socket and descriptor store (sd_notify, sd_listen_fds).

The store holds the entries and descriptors while no server runs, so there are always two copies,
or systemd's: a server that is told to stop saves before it exits, the keeper saves for one that
died, and the next server releases the copy once it has its own.

Storing descriptors one by one takes systemd quadratic time, so it gets a single socket. Queued in
that are a memfd with the entries, then further sockets whose queues hold the descriptors: one queue
is too small for a full daemon under the default net.core.wmem_max.
"""

import contextlib
import logging
import os
import select
import socket
from collections.abc import Iterable, Iterator, Sequence

from google.protobuf.message import DecodeError

from shmd.daemon.errors import CannotStart
from shmd.daemon.persistence import handover
from shmd_protos.framing import MAX_DESCRIPTORS, receive_packet, send_packet
from shmd_protos.system import memfd
from shmd_protos.v1 import records_pb2 as saved

log = logging.getLogger(__name__)

_FIRST_PASSED = 3
_PATIENCE_SECONDS = 5.0
# systemd drops a whole message that is longer than 4 KiB.
_MAX_ASSIGNMENT = 500
# The numbers are the layouts' versions.
_ENTRIES, _SETTINGS = "shmd-parked-1", "shmd-settings-1"
_PER_QUEUE = 64 * MAX_DESCRIPTORS
_SO_PEEK_OFF = 42
_NOT_DISCARDED = "Nothing is discarded until `systemctl stop shmd`."


def watchdog_seconds() -> float | None:
    """How long systemd lets the keeper be silent. The keeper allows its server as long."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID") in (None, str(os.getpid()), str(os.getppid()))
    return int(microseconds) / 1e6 if ours and microseconds.isdecimal() else None


@contextlib.contextmanager
def _if_reachable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning("cannot reach systemd: %s", error)


def notify(*assignments: str) -> None:
    with _if_reachable():
        _send(assignments)


def save_entries(changes: Iterable[handover.Change]) -> bool:
    """Returns False if systemd supervises us and has not got the copy."""
    if not _supervising():
        return True
    batch = saved.Batch()
    descriptors: list[int] = []
    for key, entry, attached in changes:
        batch.changes.add(key=key, record=entry, descriptors=len(attached))
        descriptors += attached
    try:
        # First, since queued descriptors count against our limit and two copies may not fit.
        _forget(_ENTRIES)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(_file(batch.SerializeToString()))
            queues = [stack.enter_context(_queue(part)) for part in _parts(descriptors, _PER_QUEUE)]
            _store(_ENTRIES, stack.enter_context(_queue([file, *queues], keep_open=True)))
    except OSError as error:
        log.error("cannot leave %d entries with systemd: %s", len(batch.changes), error)
        return False
    log.info("left %d entries with systemd", len(batch.changes))
    return True


def load_entries() -> handover.Holdings:
    """Read what was saved and leave it there, so that a failed start loses nothing."""
    holdings, stored = handover.Holdings(), _stored()
    for name in stored:
        if name.startswith("shmd-parked-") and name != _ENTRIES:
            raise CannotStart(
                f"systemd holds entries as {name}, and this release reads {_ENTRIES}: install the "
                f"release that left them. {_NOT_DISCARDED}"
            )
    if _ENTRIES not in stored:
        return holdings
    try:
        file, *queues = _peek_all(stored[_ENTRIES])
        batch = saved.Batch.FromString(_read(file))
        descriptors = iter([descriptor for queue in queues for descriptor in _peek_all(queue)])
        for change in batch.changes:
            attached = [next(descriptors) for _ in range(change.descriptors)]
            holdings.entries[change.key] = change.record, attached
    except OSError as error:
        raise CannotStart(
            f"cannot take the entries back from systemd: {error.strerror}. If LimitNOFILE was "
            f"lowered, raise it again. {_NOT_DISCARDED}"
        ) from error
    except (DecodeError, StopIteration, ValueError) as error:
        raise CannotStart(
            f"the entries that systemd holds are damaged. {_NOT_DISCARDED}"
        ) from error
    log.info("took %d entries back from systemd", len(batch.changes))
    return holdings


def release_entries() -> None:
    """Drop systemd's copy. It pins every segment in it, and is about to go out of date."""
    with _if_reachable():
        _forget(_ENTRIES)


def save_settings(text: str) -> None:
    """Leave the text of the configuration in use, for a next keeper that finds the file bad."""
    with _if_reachable(), _file(text.encode()) as file:
        _store(_SETTINGS, file)


def load_settings() -> str | None:
    file = _stored().get(_SETTINGS)
    return None if file is None else _read(file).decode()


def _supervising() -> bool:
    return bool(os.environ.get("NOTIFY_SOCKET"))


def _store(name: str, descriptor: int) -> None:
    """Replace what the store has under `name`. Returns once systemd has it, or raises OSError."""
    _send(["FDSTOREREMOVE=1", f"FDNAME={name}"])
    _send(["FDSTORE=1", f"FDNAME={name}"], [descriptor])
    _barrier()


def _forget(name: str) -> None:
    """Returns once systemd has closed what it had under `name`, or raises OSError."""
    _send(["FDSTOREREMOVE=1", f"FDNAME={name}"])
    _barrier()


def _stored() -> dict[str, int]:
    """What this process was started with, by name."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return {}
    names = os.environ.get("LISTEN_FDNAMES", "").split(":")
    return {name: number for number, name in enumerate(names, _FIRST_PASSED) if name}


def _barrier() -> None:
    """systemd ignores a message whose sender has exited, as it cannot tell the unit."""
    if not _supervising():
        return
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader:
        with open(write_end, "wb"):
            _send(["BARRIER=1"], [write_end])
        closed = select.poll()
        closed.register(reader)
        if not closed.poll(_PATIENCE_SECONDS * 1000):
            raise TimeoutError(f"systemd did not answer in {_PATIENCE_SECONDS:.0f} s")


def _send(assignments: Sequence[str], descriptors: Sequence[int] = ()) -> None:
    if not _supervising():
        return
    path = os.environ["NOTIFY_SOCKET"]
    lines = (line.replace("\n", " ")[:_MAX_ASSIGNMENT] for line in assignments)
    message = "\n".join(lines).encode(errors="replace")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.settimeout(_PATIENCE_SECONDS)
        manager.connect("\0" + path[1:] if path.startswith("@") else path)
        send_packet(manager, message, descriptors)


def _parts(items: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (items[start : start + size] for start in range(0, len(items), size))


@contextlib.contextmanager
def _file(data: bytes) -> Iterator[int]:
    with open(memfd.create("shmd-entries"), "wb") as file:
        file.write(data)
        file.flush()
        yield file.fileno()


def _read(descriptor: int) -> bytes:
    with open(descriptor, "rb") as file:
        file.seek(0)  # the offset is shared with the writer and with every earlier attempt
        return file.read()


@contextlib.contextmanager
def _queue(descriptors: Sequence[int], keep_open: bool = False) -> Iterator[int]:
    reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with reader:
        with writer:
            writer.setblocking(False)
            # systemd drops a socket whose other end closes, and FDPOLL=0 needs version 246. So
            # that end goes into the queue too, where it reads back as one more, empty queue.
            if keep_open:
                descriptors = [*descriptors, writer.fileno()]
            for part in _parts(descriptors, MAX_DESCRIPTORS):
                send_packet(writer, b".", part)
        yield reader.fileno()


def _peek_all(descriptor: int) -> list[int]:
    found: list[int] = []
    with socket.socket(fileno=descriptor) as queue, contextlib.suppress(BlockingIOError):
        queue.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, 0)
        while part := receive_packet(queue, 1, socket.MSG_PEEK | socket.MSG_DONTWAIT)[1]:
            found += part
    return found
