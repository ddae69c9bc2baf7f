"""Keeps a name from meaning two segments after its daemon has been lost.

A lost daemon's holders keep their memory, and its successor has never heard of them. So each
mapping of a name bears a mark: a lock that lasts as long as the mapping does, in this process or a
forked child. It costs no descriptor, and others read it from the kernel, across namespaces and
while its holder is stopped. The lock's range says what is held:

    start    2**62 + the daemon's id (32 bits) and a hash of the name (29 bits)
    length   1 + the holder's pid (22 bits) and a signature of the name and the inode (38 bits)

Both hashes are keyed with the user's secret. Other users can see a mark, but learn no name from it,
and a copy on a file of their own has the wrong signature.
"""

import contextlib
import hashlib
import json
import mmap
import os
import sys
from collections import defaultdict
from collections.abc import Iterator

from shmd_client import native, process
from shmd_client.link import lock_table, survivors
from shmd_client.link.link import Link
from shmd_client.link.sockets import raise_if_out_of_descriptors
from shmd_client.process.interrupts import ignoring_os_errors
from shmd_protos import errors, locks
from shmd_protos.address import Address
from shmd_protos.system import memfd
from shmd_protos.v1 import shmd_pb2 as pb

_NAME_BITS, _SIGNATURE_BITS, _USER_BITS = 29, 38, 30

# The kinds that processes share in order to see each other's writes. Records, caches and the
# segments of checkpoints and process groups are simply made again.
_KINDS = frozenset({"tensor", "object", "barrier", "lock", "event", "counter", "queue", "channel"})
# Goes before the name in the mark of an object that is still as it was built. Another reader can
# build its own, so only a writer is refused, whose writes this holder would never see.
_AS_BUILT = "as built "

# A page for a mark counts against vm.max_map_count, so a process has only so many. Each refers to
# this object, whose references count them without a finalizer that could swallow a Ctrl-C.
_MAX_PAGES, _PAGE_COUNTER = 4096, object()

# A sandbox may have none.
_IF_THERE_ARE_LOCKS = ignoring_os_errors()


class _Daemon:
    """The marks that this process makes for one daemon, and those that it has found of others."""

    def __init__(self, link: Link) -> None:
        presence = link.presence
        self.id, self.address, self.device = presence.daemon_id, link.address, presence.device
        self._number = self.id % (1 << survivors.DAEMON_BITS)
        self._keyed = hashlib.blake2b(key=presence.secret or _identity(link.address), digest_size=8)
        self._user = int.from_bytes(self._keyed.digest(), "little") % (1 << _USER_BITS)
        self._sign: object = None
        # By the hash of the name. A lost daemon can gain no new marks, so this only ever shrinks.
        # It is None while there are survivors whose marks cannot be read.
        self.lost: dict[int, list[lock_table.Lock]] | None = {}
        # A sandbox that hides locks also has inode numbers of its own, and so other daemon ids.
        if presence.sees_locks:
            self.lost = self._look()

    def mark(self, name: str, file: int) -> object:
        """Returns the sign that sends others to look for marks, which the mapping must keep."""
        hashed, signature = self._hashes(name, os.fstat(file).st_ino)
        start = locks.END_OF_KEYS | self._number << _NAME_BITS | hashed
        locks.lock(file, start, 1 + (process.pid << _SIGNATURE_BITS | signature))
        if self._sign is None:
            # With no descriptor to spare it still gets its tensor, and tries again with the next.
            with ignoring_os_errors():
                self._sign = survivors.leave_sign(self.address, self._user, self._number)
        return self._sign

    def holders(self, name: str) -> set[lock_table.Lock] | None:
        """The marks on the name from an earlier daemon. None if they cannot be known."""
        if self._last_seen_with(name) != set():
            self.lost = self._look()
        return self._last_seen_with(name)

    def _last_seen_with(self, name: str) -> set[lock_table.Lock] | None:
        if (lost := self.lost) is None:
            return None
        return {
            mark
            for mark in lost.get(self._hashes(name, 0)[0], ())
            if (mark.length - 1) % (1 << _SIGNATURE_BITS) == self._hashes(name, mark.inode)[1]
        }

    def _hashes(self, name: str, inode: int) -> tuple[int, int]:
        """The hash of the name, and the signature of the name and the inode."""
        digest = self._keyed.copy()
        digest.update(name.encode())
        hashed = int.from_bytes(digest.digest(), "little") % (1 << _NAME_BITS)
        digest.update(b"\0%d" % inode)
        return hashed, int.from_bytes(digest.digest(), "little") % (1 << _SIGNATURE_BITS)

    def _look(self) -> dict[int, list[lock_table.Lock]] | None:
        certain = False
        with _unless_forbidden():
            if not (certain := survivors.exist(self.address, self._user, self._number)):
                return {}
        with _unless_forbidden():
            lost = defaultdict(list)
            for mark in lock_table.read(self.device, locks.END_OF_KEYS):
                if (mark.start - locks.END_OF_KEYS) >> _NAME_BITS != self._number:
                    lost[mark.start % (1 << _NAME_BITS)].append(mark)
            return lost
        return None if certain else {}


_daemons: dict[Link, _Daemon] = {}


def take(link: Link, name: str, spec: pb.Spec, readonly: bool, lease: int | None = None) -> object:
    """Mark the name as held. A new mapping keeps the result.

    A tensor's mark is on its `lease`, which is quickest. Any other is on a page of its own, and
    ends when the result is dropped, so a handle that is of no more use can give up its name.
    """
    if (kind := spec.kind) not in _KINDS:
        return None
    if kind == "object":
        # A process that is sent an object learns how it was loaded only from its note.
        note = json.loads(spec.note or "{}")
        if "version" in note:
            name = f"{note['version']} {name}"
        if readonly and not note.get("writable"):
            name = _AS_BUILT + name
    daemon = _daemon_of(link)
    if lease is None or (kind != "tensor" and sys.getrefcount(_PAGE_COUNTER) < _MAX_PAGES):
        pages: list[int] = []
        with ignoring_os_errors(), process.no_fork:
            try:
                page = memfd.create_in(pages, "mark")
                region = native.core.Region(page, 1, mmap.MAP_PRIVATE)
                return daemon.mark(name, page), region, _PAGE_COUNTER
            finally:
                native.core.close_all(pages)
    if lease is not None:
        with _IF_THERE_ARE_LOCKS:
            return daemon.mark(name, lease)
    return None


def check(link: Link, request: pb.AcquireRequest, readonly: bool) -> None:
    """Raises while processes hold the request's name from an earlier daemon at this address."""
    if link.daemon_id is None or (daemon := _daemon_of(link)).lost == {}:
        return
    if request.spec.kind not in _KINDS:
        return
    reader = request.spec.kind == "object" and readonly
    # An object that an earlier release built has no version in its note, and so may be any.
    names = [request.name]
    if request.spec.kind == "object":
        names.append(f"{version_of(request)} {request.name}")
    if not reader:
        names += [_AS_BUILT + name for name in names]
    for name in names:
        if (held := daemon.holders(name)) or (held is None and not reader):
            problem = _problem(daemon, request.name, held)
            error = errors.with_remedy(errors.DaemonUnavailable, problem, _remedy(link, request))
            raise errors.with_fields(error, _still_held=True)


def version_of(request: pb.AcquireRequest) -> str:
    """A short form of an object's version, for its note. It is the same on every device."""
    version = request.variant.removesuffix(f"@{request.spec.pool}")
    return hashlib.blake2b(version.encode(), digest_size=8).hexdigest()


def is_refusal(error: BaseException) -> bool:
    """Whether it came from `check`. Any other DaemonUnavailable means that no daemon answers."""
    return hasattr(error, "_still_held")


def _daemon_of(link: Link) -> _Daemon:
    daemon = _daemons.get(link)
    if daemon is None or daemon.id != link.daemon_id:
        daemon = _daemons[link] = _Daemon(link)
    return daemon


def _identity(address: Address) -> bytes:
    """In place of a secret: what sets this user and address apart from all others."""
    place = address.location if address.abstract else ""
    with _unless_forbidden():
        found = os.stat("/proc/self/ns/net" if address.abstract else address.location)
        place += f" {found.st_dev} {found.st_ino}"
    return hashlib.sha256(os.fsencode(f"{os.geteuid()} {place}")).digest()


@contextlib.contextmanager
def _unless_forbidden() -> Iterator[None]:
    """Skips a block that this kernel or sandbox does not allow. A passing shortage still raises."""
    try:
        yield
    except TimeoutError:
        raise  # from the caller's alarm
    except OSError as error:
        raise_if_out_of_descriptors(error)


def _problem(daemon: _Daemon, name: str, held: set[lock_table.Lock] | None) -> str:
    gone = f"an earlier daemon at {daemon.address} has gone"
    if held is None:
        return f'{gone}, and with no /proc/locks to read, its clients may still hold "{name}"'
    mappers, _ = lock_table.mappers(daemon.device, {mark.inode for mark in held})
    whom = []
    if seen := {pid for pids in mappers.values() for pid in pids}:
        whom.append(_listed(seen))
    if unseen := {(m.length - 1) >> _SIGNATURE_BITS for m in held if not mappers[m.inode]}:
        whom.append(
            f"{_listed(unseen)}, or by children forked from there, in another container or "
            "otherwise hidden from /proc"
        )
    return (
        f'{gone}, and "{name}" is still held by {", and by ".join(whom)} (this process is pid '
        f"{process.pid}). The same name would now be other memory"
    )


def _listed(pids: set[int]) -> str:
    more = f" and {len(pids) - 10} more" if len(pids) > 10 else ""
    return f"pid {', '.join(map(str, sorted(pids)[:10]))}{more}"


def _remedy(link: Link, request: pb.AcquireRequest) -> str:
    if request.spec.kind in ("tensor", "object"):
        remedy = "End the holders, or have them drop it."
    elif request.spec.kind == "lock":
        remedy = "End the holders, or have them release it and close their handles."
    else:
        remedy = (
            "End the holders, or have them close their handles. One that kept no handle lets go "
            f'with client.remove("{request.name}", missing_ok=True).'
        )
    if link.address.abstract and "SLURM_JOB_ID" in os.environ:
        remedy += (
            " Slurm kills a daemon with the step that started it. To share between steps, run "
            "`shmd serve --socket-dir DIR --metrics off &` in the batch script and export "
            "SHMD_ADDRESS=DIR."
        )
    return remedy
