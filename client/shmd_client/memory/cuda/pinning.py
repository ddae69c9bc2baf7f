"""Page-locks a CPU segment's mapping, so that a GPU can copy to and from it by itself."""

import contextlib
import functools
import mmap
import os
import weakref

from shmd_client.memory.cpu import PIECE, CpuMapping
from shmd_client.memory.cuda import devices, pending
from shmd_client.memory.mapping import SegmentMapping, register
from shmd_client.process import libc
from shmd_protos.errors import InvalidRequest, OutOfMemory
from shmd_protos.units import format_size

_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE: pinned for every context, not only the current one
_READ_ONLY = 8  # CU_MEMHOSTREGISTER_READ_ONLY: no GPU may write to it

_protected: "weakref.WeakValueDictionary[int, CpuMapping]" = weakref.WeakValueDictionary()


def check(readonly: bool, pool: str) -> None:
    """Raises if a mapping like this could not be pinned."""
    if readonly:
        raise InvalidRequest("pin=True cannot go with readonly=True: pinning would copy every page")
    if pool != "cpu":
        raise InvalidRequest("pin=True is for a tensor on the CPU, and this one is on a GPU")
    devices.driver()


def pin(mapping: SegmentMapping) -> None:
    """Lasts as long as the mapping. Creates a context if this process has none."""
    check(mapping.readonly, mapping.segment.spec.pool)
    assert isinstance(mapping, CpuMapping)
    if not mapping.pinned:
        if not mapping.forgotten:
            # The daemon must not reuse these pages: a GPU may hold them after the lease has ended.
            mapping.link.redeem_mapped(mapping.segment.id, pin=True)
        _lock_pages(mapping)


def protected_view(of: SegmentMapping) -> SegmentMapping:
    """Another mapping of the same pages, pinned, in which a write faults.

    An ordinary read-only mapping is copy-on-write, and Linux copies all of that to pin it. A public
    copy is never writable, so it needs `can_be_read_only`.
    """
    if mapping := _protected.get(of.segment.id):
        return mapping
    link, segment, sealed = of.link, of.segment, bool(of.segment.spec.public)

    def map_shared(_: object, files: list[int]) -> CpuMapping:
        new = CpuMapping(link, segment, sealed, files[-1])
        if sealed:
            libc.share_read_only(new.address, segment.size, files[-1])
        return new

    mapping = link.redeem(segment.id, map_shared, readonly=sealed, pin=True)
    mapping.readonly = mapping.protected = True
    mapping.reusable = False
    mapping.mark = of  # not its mark: a builder pins before it has a name, and so before it has one
    _lock_pages(mapping)
    libc.mprotect(mapping.address, mapping.segment.size, mmap.PROT_READ)
    register(mapping)
    _protected[of.segment.id] = mapping
    return mapping


def can_be_read_only() -> bool:
    """Whether the driver can pin pages without the right to write to them."""
    gpus = devices.driver().gpus
    return all(devices.has_feature(gpu, "READ_ONLY_HOST_REGISTER_SUPPORTED") for gpu in gpus)


def _lock_pages(mapping: CpuMapping) -> None:
    pending.watch()
    try:
        pending.between_captures(functools.partial(_register_once, mapping))
    finally:
        # The driver may keep pinned ranges out of forked children, which should hold what we hold.
        libc.madvise(mapping.address, mapping.segment.size, mmap.MADV_DOFORK)


def _register_once(mapping: CpuMapping) -> None:
    if mapping.pinned:
        return  # by another thread: only one at a time gets here
    gpus, size = [devices.by_ordinal(None), *devices.driver().gpus], mapping.segment.size
    flags = _PORTABLE | (_READ_ONLY if mapping.protected and can_be_read_only() else 0)
    with devices.context_on_one_of(gpus):
        try:
            starts = register_range(mapping.address, size, flags)
        except OutOfMemory as error:
            raise OutOfMemory(f"cannot page-lock {format_size(size)}: {error}") from None
        mapping.unmap_with(functools.partial(_release, os.getpid(), starts))


def register_range(address: int, size: int, flags: int = _PORTABLE) -> range:
    """All of it or none. Returns where each piece starts."""
    call, starts = devices.driver().call, range(address, address + size, PIECE)
    with contextlib.ExitStack() as undo:
        for start in starts:
            call("cuMemHostRegister", start, min(PIECE, address + size - start), flags)
            undo.callback(call, "cuMemHostUnregister", start)
        undo.pop_all()
    return starts


def _release(pinned_by: int, starts: range, address: int, length: int) -> None:
    if os.getpid() == pinned_by:
        unpin = functools.partial(_unpin, starts, address, length)
        pending.release(unpin, needs_idle_gpus=True)
    else:
        libc.munmap(address, length)


def _unpin(starts: range, address: int, length: int) -> None:
    driver = devices.driver()
    # If this fails the range stays mapped: the driver would take its next user for pinned.
    with devices.context_on_one_of(driver.gpus):
        for start in starts:
            driver.call("cuMemHostUnregister", start)
    libc.munmap(address, length)
