"""Ways out that both the daemon's and the client's errors give."""

import shlex

from shmd_protos.names import IMAGE_KIND, LABEL_KIND

# For a failure that a sandbox, a security policy or a setuid launcher may be behind.
SEE_DOCTOR = "Run `shmd doctor` in the same way as this program to find the cause."

# The kinds that a process holds until `close()`, even when it keeps no handle.
_CLOSED = ("barrier", "cache", "channel", "counter", "event", "lock", "queue")


def how_to_let_go(kind: str) -> str:
    """What a process that holds a segment of this kind must do."""
    if kind in _CLOSED:
        return f"call close() on each {kind} that is done with, in every process that opened it"
    if kind == "batch":
        return "keep no batches in a list, or lower the loader's num_workers or prefetch_factor"
    if kind in (IMAGE_KIND, LABEL_KIND):
        return (
            "lower history= for those checkpoints, or call their wait() and then drop the object "
            "that saves them"
        )
    if kind == "group":
        return "call destroy_process_group() on each group that is done with"
    drop = f"drop every reference to each {kind} that is done with, in every process that has it"
    if kind == "object":
        return f"{drop} (for one with no arrays, call client.remove() there)"
    return drop


def removal(name: str, version: str = "") -> str:
    """Both ways to remove a full name, or one version of it, fit to be pasted."""
    keyword, flag = (
        version and f", version={version!r}",
        version and f" --version={shlex.quote(version)}",
    )
    return f"client.remove({name!r}{keyword}) or `shmd rm {shlex.quote(name)}{flag}`"
