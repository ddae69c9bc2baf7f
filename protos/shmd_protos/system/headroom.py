"""How much memory the machine and this process's cgroups allow."""

import contextlib
import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

_UNLIMITED = 1 << 60


@dataclass(frozen=True)
class Headroom:
    where: str
    limit: int
    free: int
    # The same wherever the cgroup is mounted, and in every namespace. 0 for the machine.
    id: int = field(default=0, compare=False)


@dataclass(frozen=True)
class _Files:
    """What a cgroup version calls the limit, the usage, and the page cache it can reclaim."""

    limit: str
    usage: str
    reclaimable: tuple[str, ...]


_V1 = _Files(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_V2 = _Files("memory.max", "memory.current", ("inactive_file", "active_file", "slab_reclaimable"))


def measure(proc: str = "/proc") -> list[Headroom]:
    """The machine, and each cgroup at or above this process that has a limit."""
    machine = _figures(f"{proc}/meminfo")
    found = [Headroom("the machine", machine["MemTotal:"] << 10, machine["MemAvailable:"] << 10)]
    for folder, files, cgroup_id in _own_cgroups(proc):
        try:
            limit = _read(f"{folder}/{files.limit}").strip()
            if limit == "max" or int(limit) >= _UNLIMITED:
                continue
            stat = _figures(f"{folder}/memory.stat")
            used = int(_read(f"{folder}/{files.usage}"))
        except (FileNotFoundError, PermissionError):
            continue
        used -= sum(stat.get(name, 0) for name in files.reclaimable)
        found.append(Headroom(f"cgroup {folder}", int(limit), max(int(limit) - used, 0), cgroup_id))
    return found


def cgroup_ids(proc: str = "/proc") -> list[int]:
    """Of each cgroup at or above this process, whether or not it has a limit."""
    return [cgroup_id for *_, cgroup_id in _own_cgroups(proc)]


def _own_cgroups(proc: str) -> list[tuple[str, _Files, int]]:
    try:
        return _cgroups(proc, _read(f"{proc}/self/cgroup"))
    except FileNotFoundError:
        return []


@functools.lru_cache(maxsize=4)
def _cgroups(proc: str, membership: str) -> list[tuple[str, _Files, int]]:
    paths = {}
    for line in _lines(membership):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    found = []
    for line in _lines(_read(f"{proc}/self/mountinfo")):
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        if kind not in paths or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        root, mounted_at = map(_unescaped, mount.split(" ")[3:5])
        if paths[kind].is_relative_to(root):
            inside = paths[kind].relative_to(root)
            # A process outside its cgroup namespace's root is under none of the limits in view.
            if ".." not in inside.parts:
                files = _V1 if kind == "cgroup" else _V2
                for folder in (mounted_at / level for level in (inside, *inside.parents)):
                    with contextlib.suppress(FileNotFoundError, PermissionError):
                        found.append((str(folder), files, (folder / files.limit).stat().st_ino))
    return found


def _lines(text: str) -> list[str]:
    """Not splitlines, which also breaks at characters that the kernel leaves in a path."""
    return text.split("\n")[:-1]


def _unescaped(path: str) -> str:
    """mountinfo has spaces and backslashes in octal, and systemd puts backslashes in names."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())


def _figures(path: str) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}
