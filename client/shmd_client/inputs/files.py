"""The files that code opens, and whether they have changed since.

A *stamp* stands for a file's state without reading it, and "" for a file that is not there. A key
is a path. Or it is a folder and some endings, each after a NUL, for its listing of such names.
"""

import contextlib
import os
import stat
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import xxhash

from shmd_client.inputs.code import is_installed, is_ours

Stamps = dict[str, str]

# Of a file that changed while it was being read. No later stamp equals it.
TORN = "torn"
# Stands among a listing's endings for the folders in it, and for every name.
_FOLDERS, _ALL = "/", "*"
_NOT_DATA = ("/proc/", "/sys/", "/etc/ssl/", "/etc/pki/", "/usr/lib/", "/memfd:", "/SYSV")
_TRANSPORTS = ("/dev/shm/nccl", "/dev/shm/torch_", "/dev/shm/sem.")
# Their readers change these, and a notebook changes its history with each cell.
_LOCKS = (".lock", "lock.mdb", "-shm", "/history.sqlite")

_recorders: list["Recorder"] = []
_hooked = False


def stamp(key: str) -> str:
    path, is_listing, endings = key.partition("\0")
    try:
        return _listing(path, endings.split("\0")) if is_listing else stamp_of(os.stat(path))
    except (OSError, ValueError):
        return ""


def stamp_of(found: os.stat_result) -> str:
    """The size and the time of modification come first, for `may_differ`."""
    if not stat.S_ISREG(found.st_mode):
        return "other"
    # rsync and tar give a new file its source's time of modification, but cannot set these two.
    return f"{found.st_size:x}.{found.st_mtime_ns:x}/{found.st_ctime_ns:x}.{found.st_ino:x}"


def may_differ(one: str, other: str) -> bool:
    """For one path's stamps on two nodes, which would number the same file differently."""
    return "/" in one and "/" in other and one.partition("/")[0] != other.partition("/")[0]


def digest(path: str) -> str:
    """Of the contents, or "" if it has gone."""
    found = xxhash.xxh3_128()
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        while piece := file.read(1 << 20):
            found.update(piece)
        return found.hexdigest()
    return ""


def changed(stamps: Stamps) -> str | None:
    """The key of one that has changed. A file that has gone is no change."""
    return next((key for key, old in stamps.items() if stamp(key) not in (old, "")), None)


def describe(key: str) -> str:
    path, is_listing, _ = key.partition("\0")
    return f"the list of files in {path!r}" if is_listing else f"the file {path!r}"


def is_data(path: str) -> bool:
    """Not the machine's state, and not code, which counts in other ways."""
    if path.startswith("/dev/"):
        return path.startswith("/dev/shm/") and not path.startswith(_TRANSPORTS)
    code = path.endswith((".pyc", ".so", *_LOCKS)) or ".so." in path or "/__pycache__/" in path
    return not (code or path.startswith(_NOT_DATA) or is_installed(path))


def mappings() -> Iterator[tuple[range, bool, int, str]]:
    """This process's mapped files: the addresses, whether it is shared, the offset, the path."""
    with open("/proc/self/maps", "rb") as table:
        lines = table.readlines()
    for line in lines:
        # Most lines are of libraries, or of no file.
        if b" /" in line and b".so" not in line[-16:] and not line.endswith(b" (deleted)\n"):
            span, access, offset, _, _, path = os.fsdecode(line[:-1]).split(None, 5)
            start, stop = (int(address, 16) for address in span.split("-"))
            if is_data(path):
                yield range(start, stop), access.endswith("s"), int(offset, 16), path


def held_open() -> list[str]:
    """The files that this process has open for reading, or has mapped."""
    paths = {path for *_, path in mappings()} - {os.readlink("/proc/self/exe")}
    for entry in list(os.scandir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.lstat(entry).st_mode & stat.S_IRUSR:
                paths.add(os.readlink(entry))
    return sorted(path for path in paths if is_data(path) and os.path.isfile(path))


def pass_on(stamps: Stamps) -> None:
    """A build that takes another copy depends on that copy's files."""
    for recorder in _recorders.copy():
        recorder.read.update(stamps)


class Recorder:
    """Notes what any thread of this process opens through Python, within a `with` block.

    It uses an audit hook, which cannot be removed, and so is added only when it is first needed.
    """

    def __init__(self, on_read: Callable[[str], None] | None = None) -> None:
        self._on_read = on_read
        # Each as it was when it was first opened.
        self.read: Stamps = {}
        self.written: set[str] = set()
        self.listed: set[str] = set()
        self._appended: set[str] = set()

    def __enter__(self) -> "Recorder":
        global _hooked
        if not _hooked:
            _hooked = True
            sys.addaudithook(_audit)
        _recorders.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _recorders.remove(self)

    def add(self, paths: Iterable[str]) -> None:
        """Files that were read in some other way."""
        for path in paths:
            if path not in self.read:
                self.read[path] = stamp(path)

    def wrote(self, path: str) -> bool:
        return bool(self.written) and os.path.realpath(path) in self.written

    def stamps(self) -> Stamps:
        """Without the code's own output: what it appended to, or changed after reading it."""
        found = {
            path: old
            for path, old in self.read.items()
            if old != "other" and not (self.wrote(path) and self._is_output(path, old))
        }
        for folder, endings in _endings_under(self.listed, found).items():
            key = "\0".join([folder, *sorted(endings or [_ALL])])
            found[key] = stamp(key)
        return found

    def _is_output(self, path: str, old: str) -> bool:
        return stamp(path) != old or os.path.realpath(path) in self._appended

    def _opens(self, path: str, flags: int) -> None:
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self.written.add(real := os.path.realpath(path))
            if flags & os.O_APPEND:
                self._appended.add(real)
        if not flags & (os.O_WRONLY | os.O_TRUNC) and is_data(path) and path not in self.read:
            self.read[path] = stamp(path)
            if self._on_read:
                self._on_read(path)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recorders or event not in ("open", "os.rename", "os.listdir", "os.scandir"):
        return
    given = arguments[event == "os.rename"]
    # What is raised here would be raised by the call itself.
    with contextlib.suppress(TypeError, ValueError, FileNotFoundError):
        path = os.fsdecode("." if given is None else given)
        for recorder in _recorders.copy():
            if event == "open":
                recorder._opens(path, arguments[2])
            elif event == "os.rename":
                recorder._opens(path, os.O_WRONLY)
            elif is_data(os.path.abspath(path) + "/") and not _is_plumbing(sys._getframe(1)):
                recorder.listed.add(path)


def _is_plumbing(caller: types.FrameType) -> bool:
    """The import system lists folders whatever the code does, and so does shmd."""
    module = str(caller.f_globals.get("__name__"))
    return "importlib" in module or is_ours(module)


def ending_of(name: str) -> str:
    return os.path.splitext(name)[1]


def _endings_under(folders: Iterable[str], read: Iterable[str]) -> dict[str, set[str]]:
    """For each folder, the kinds of name that were read in it. A new log there changes nothing."""
    found: dict[str, set[str]] = {folder: set() for folder in folders}
    if places := {os.path.abspath(folder): found[folder] for folder in found}:
        for parent, ending in {(os.path.dirname(path), ending_of(path)) for path in read}:
            parent = os.path.abspath(parent)
            while parent != "/" and ending != ".py":
                places.get(parent, set()).add(ending)
                parent, ending = os.path.dirname(parent), _FOLDERS
    return {folder: places[os.path.abspath(folder)] for folder in found}


def _listing(folder: str, endings: list[str]) -> str:
    with os.scandir(folder) as entries:
        names = sorted(
            entry.name
            for entry in entries
            if entry.name != "__pycache__"
            if _ALL in endings or (_FOLDERS if entry.is_dir() else ending_of(entry.name)) in endings
        )
    return xxhash.xxh3_64_hexdigest(os.fsencode("/".join(names))) if names else ""
