"""Makes sure that only one daemon listens at an address."""

import contextlib
import errno
import fcntl
import logging
import os
import shlex
import socket
import time
from collections.abc import Iterator

from shmd.daemon.errors import CannotStart
from shmd_protos.address import DESCRIPTOR_SOCKET, GRPC_SOCKET, Address

log = logging.getLogger(__name__)

# A server outlives its killed keeper by a moment, and holds the lock until it has gone.
_LOCK_PATIENCE = 1.0
_SECRET_BYTES = 32


class AddressTaken(CannotStart):
    def __init__(self, address: Address) -> None:
        status = f"shmd status --address {shlex.quote(str(address))}"
        super().__init__(f"another daemon is serving {address}; see `{status}`")


@contextlib.contextmanager
def elected(address: Address) -> Iterator[list[int]]:
    """Yields the listening descriptor socket, then the folder's lock if there is a folder."""
    with contextlib.ExitStack() as stack:
        try:
            locks = [] if address.abstract else [_lock_folder(address, stack)]
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            with address.socket_path(DESCRIPTOR_SOCKET) as path, creating_with(0o666):
                listener.bind(path)
            listener.listen(socket.SOMAXCONN)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise AddressTaken(address) from None
            raise CannotStart(
                f"cannot listen in {address}: {error.strerror}. Choose a folder with --socket-dir."
            ) from error
        yield [listener.fileno(), *locks]


@contextlib.contextmanager
def creating_with(mode: int) -> Iterator[None]:
    """Not a chmod afterwards: a client that connected in between would be refused for good."""
    former = os.umask(0o777 & ~mode)
    try:
        yield
    finally:
        os.umask(former)


def secret_of(address: Address) -> bytes:
    """Random bytes that each daemon in a folder leaves to the next, in the file that it locks."""
    if address.abstract:
        return b""
    try:
        with open(os.open(f"{address}/daemon.lock", os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
            if not (secret := file.read(_SECRET_BYTES)):
                file.write(secret := os.urandom(_SECRET_BYTES))
    except OSError as error:
        # Running jobs matter more, and their marks work unsigned.
        log.warning("cannot keep a secret in %s/daemon.lock: %s", address, error.strerror)
        return b""
    return secret


def _lock_folder(address: Address, stack: contextlib.ExitStack) -> int:
    if not os.path.isdir(address.location):
        with creating_with(0o755):
            os.makedirs(address.location, exist_ok=True)
    # A file that only we can open, because any reader of the folder could lock the folder. It is
    # never unlinked: two daemons could then hold locks on two files of one name.
    lock = os.open(f"{address}/daemon.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    stack.callback(os.close, lock)
    deadline = time.monotonic() + _LOCK_PATIENCE
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise AddressTaken(address) from None
            time.sleep(0.02)
    _unlink_sockets(address)
    stack.callback(_unlink_sockets, address)
    return lock


def _unlink_sockets(address: Address) -> None:
    for leaf in (GRPC_SOCKET, DESCRIPTOR_SOCKET):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{address}/{leaf}")
