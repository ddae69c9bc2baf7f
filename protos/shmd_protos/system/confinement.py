"""What a sandbox, a security policy or a launcher keeps from this process, in words for its user.

Each of these looks like another fault from the system call that meets it.
"""

import ctypes
import errno
import os
from typing import BinaryIO

from shmd_protos.errors import PermissionDenied, ShmdError, with_remedy

_PR_GET_DUMPABLE = 3
# gVisor's kernel gives this as its version. It only words messages: what works is found by trying.
_GVISOR_VERSION = "#1 SMP Sun Jan 10 15:06:54 PST 2016"
# More than one, since other threads may have closed a few since the kernel found no room.
_SPARE_DESCRIPTORS = 16

OTHER_RUNTIME = "Use a runtime that gives processes a Linux kernel, such as runc or Kata."
_POLICY_REMEDY = (
    "Under SELinux, `ausearch -m avc -ts recent` shows the denial, and audit2allow makes a rule of "
    "it. A container may instead run with `--security-opt label=disable`."
)


def is_gvisor() -> bool:
    return os.uname().version == _GVISOR_VERSION


def naming_sandbox(problem: str) -> str:
    """For something that the kernel was found to lack."""
    return f"{problem} (this process runs under gVisor)" if is_gvisor() else problem


def unseen_locks() -> str:
    """For a client that cannot find even its own lease."""
    return naming_sandbox(
        "this process cannot see the daemon's file locks, so it cannot tell that another has died"
    )


def setuid_problem() -> str:
    """Empty unless the real and effective uid differ."""
    real, effective = os.getuid(), os.geteuid()
    if real == effective:
        return ""
    return (
        f"this process has real uid {real} and effective uid {effective}, as under a setuid "
        f"launcher, so it has the names and access of uid {effective} and not those of uid {real}"
    )


def mention_setuid(error: ShmdError) -> None:
    """For an error about a name that is absent, and may be the real user's."""
    if (problem := setuid_problem()) and problem not in str(error):
        error.args = (f"{str(error).rstrip('.')}. Note that {problem}.",)


def has_spare_descriptors(any_open: int) -> bool:
    """The kernel drops a passed descriptor alike at the limit and when a policy forbids it."""
    copies: list[int] = []
    try:
        while len(copies) < _SPARE_DESCRIPTORS:
            copies.append(os.dup(any_open))
    except OSError:
        return False
    finally:
        for copy in copies:
            os.close(copy)
    return True


def denied(what: str) -> PermissionDenied:
    return with_remedy(
        PermissionDenied, f"{what}: a security policy such as SELinux forbids it", _POLICY_REMEDY
    )


def no_access(folder: str) -> PermissionDenied:
    """For EACCES on the way to a daemon."""
    problem = ": ".join(
        filter(None, [f"this user may not open the sockets in {folder}", setuid_problem()])
    )
    remedy = (
        "Ask the node's operator for access to that folder. If its permissions allow it already, "
        f"a security policy forbids it. {_POLICY_REMEDY}"
    )
    return with_remedy(PermissionDenied, problem, remedy)


def no_locks(error: OSError) -> ShmdError:
    """For a failure to ask the kernel about a lock."""
    if isinstance(error, PermissionError):
        return denied("this process may not ask about the locks that show who is alive")
    if error.errno in (errno.EINVAL, errno.EBADF):
        return with_remedy(ShmdError, unseen_locks(), OTHER_RUNTIME)
    return ShmdError(f"the kernel does not say whether a process is alive: {error.strerror}")


def no_pagemap(error: OSError) -> ShmdError:
    """For a failure to open /proc/self/pagemap."""
    loss = "so shmd cannot tell which pages of a read-only tensor it has written to"
    if is_gvisor():
        problem = f"this process runs under gVisor, which has no /proc/self/pagemap, {loss}"
        return with_remedy(ShmdError, problem, OTHER_RUNTIME)
    if not ctypes.CDLL(None).prctl(_PR_GET_DUMPABLE):
        return with_remedy(
            PermissionDenied,
            "this process is not dumpable, as after a setuid launcher or a change of uid. It may "
            f"not read its own /proc/self/pagemap, {loss}",
            "Start it with equal real and effective ids, or call prctl(PR_SET_DUMPABLE, 1) in it.",
        )
    problem = f"this process cannot read /proc/self/pagemap ({error.strerror}), {loss}"
    return with_remedy(ShmdError, problem, "Mount /proc, on a kernel with PROC_PAGE_MONITOR.")


def open_pagemap() -> BinaryIO:
    try:
        return open("/proc/self/pagemap", "rb", buffering=0)
    except (PermissionError, FileNotFoundError) as error:
        raise no_pagemap(error) from error
