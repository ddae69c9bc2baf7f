"""Tells, cheaply, whether any process of this user has outlived an earlier daemon at an address.

A process that takes names from a daemon keeps one descriptor open as a sign of that, and its forked
children inherit it. In a folder the sign is a lock on the folder, which every container that mounts
it can see. At an abstract address it is an abstract socket, which reaches as far as the address.
"""

# gevent replaces the classes in `socket` with ones that may switch greenlets.
import _socket
import contextlib
import os
import socket
import struct
from collections.abc import Iterator

from shmd_client import native
from shmd_client.process.interrupts import ignoring_os_errors
from shmd_protos import locks
from shmd_protos.address import Address

DAEMON_BITS = 32

# From linux/netlink.h, linux/sock_diag.h and linux/unix_diag.h.
_MESSAGE, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("HH")
_REQUEST, _ANSWER_BYTES = struct.Struct("BBxxIII8x"), 16
_SOCK_DIAG, _BY_FAMILY, _DUMP, _DONE = 4, 20, 0x301, 3
_UNCONNECTED, _SHOW_NAME_AND_UID, _NAME, _UID = 1 << 7, 0x41, 0, 7


def leave_sign(address: Address, user: int, daemon: int) -> object:
    """The sign lasts as long as the result. `user` is a number that stands for the user there."""
    if address.abstract:
        with contextlib.closing(_socket.socket(socket.AF_UNIX)) as bound:
            bound.bind(b"%s%d/%s" % (_prefix(user), daemon, os.urandom(8).hex().encode()))
            return native.Descriptor(bound.fileno())
    with _opened(address) as folder:
        locks.lock(folder, user << DAEMON_BITS | daemon)
        return native.Descriptor(folder)


def exist(address: Address, user: int, daemon: int) -> bool:
    """Whether there is a sign of another daemon than this one. Raises OSError if it cannot tell."""
    if address.abstract:
        current = b"%s%d/" % (_prefix(user), daemon)
        names = _names_of_own_sockets()
        return any(
            name.startswith(_prefix(user)) and not name.startswith(current) for name in names
        )
    first, end = user << DAEMON_BITS, (user + 1) << DAEMON_BITS
    # On both sides of this daemon's byte, so that no wider lock can hide a sign.
    sides = (first, first + daemon), (first + daemon + 1, end)
    with _opened(address) as folder:
        return any(next(locks.locked_spans(folder, *side), None) for side in sides)


def _prefix(user: int) -> bytes:
    return b"\0shmd-client/%x/" % user


@contextlib.contextmanager
def _opened(address: Address) -> Iterator[int]:
    folder = os.open(address.location, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield folder
    finally:
        os.close(folder)


def _names_of_own_sockets() -> list[bytes]:
    """Any user can bind any abstract name, and /proc/net/unix does not say who did."""
    me = struct.pack("I", os.geteuid())
    with ignoring_os_errors():
        # Linux before 5.3 gives no uid.
        return [each.get(_NAME, b"") for each in _unconnected_sockets() if each.get(_UID, me) == me]
    # A sandbox may not answer such questions. Missing a holder would be worse than a false alarm.
    with open("/proc/net/unix", "rb") as listed:
        return [b"\0" + line.partition(b" @")[2] for line in listed]


def _unconnected_sockets() -> Iterator[dict[int, bytes]]:
    """The attributes of each such Unix socket in this network namespace."""
    request = _REQUEST.pack(socket.AF_UNIX, 0, _UNCONNECTED, 0, _SHOW_NAME_AND_UID)
    header = _MESSAGE.pack(_MESSAGE.size + len(request), _BY_FAMILY, _DUMP, 0, 0)
    kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
    with contextlib.closing(_socket.socket(socket.AF_NETLINK, kind, _SOCK_DIAG)) as kernel:
        kernel.send(header + request)
        while True:
            # The kernel prepares each packet during the call before, so this never has to wait.
            for message, body in _parts(kernel.recv(1 << 16), _MESSAGE):
                if message == _BY_FAMILY:
                    yield dict(_parts(body[_ANSWER_BYTES:], _ATTRIBUTE))
                elif code := -struct.unpack_from("i", body)[0]:
                    raise OSError(code, os.strerror(code))
                elif message == _DONE:
                    return


def _parts(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """The type and body of each netlink message or attribute in `data`."""
    offset = 0
    while offset < len(data):
        length, kind = header.unpack_from(data, offset)[:2]
        yield kind, data[offset + header.size : offset + length]
        offset += length + -length % 4
