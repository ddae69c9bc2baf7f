"""Sees the files that are read where the code's paths lead, by any library or child process.

safetensors, Arrow, OpenCV and the like open files without Python's knowledge. The path must come
from somewhere, though, so its folder is usually among the code's values. inotify then tells which
files were read there. That matters, as the same folder may hold logs that change all the time.
"""

import collections
import contextlib
import os
import re
import struct
from collections.abc import Iterable, Iterator

from shmd_client.inputs import files
from shmd_client.process import libc
from shmd_client.process.interrupts import ignoring_os_errors

# A path among the values may be a home or a whole dataset, so only the nearest part is watched.
MAX_FILES, _MAX_FOLDERS = 50_000, 2_000
_MAX_PATH = 4096

_READ = 0x01 | 0x10  # IN_ACCESS, IN_CLOSE_NOWRITE
_CHANGED = 0x02 | 0x80  # IN_MODIFY, IN_MOVED_TO
_OVERFLOW, _IS_FOLDER = 0x4000, 0x40000000
_EVENT = struct.Struct("iIII")
_PATTERN = re.compile(r"[*?\[{%]")


def as_path(text: str) -> str:
    """The text as a reader would take it, or "" if it cannot be a path."""
    if len(text) > _MAX_PATH or "\n" in text or "\0" in text or not text.strip("/"):
        return ""
    return os.path.expanduser(text.removeprefix("file://"))


class Watch:
    """Watches, within a `with` block, the folders that the texts name or lead into."""

    def __init__(self, texts: Iterable[str]) -> None:
        # All the files there. After the block: those that were read, those that changed, and the
        # folders that were listed. Other processes' doings are among them.
        self.files: list[str] = []
        self.read: files.Stamps = {}
        self.changed: set[str] = set()
        self.listed: set[str] = set()
        self._texts, self._inotify = texts, -1
        # For each watch, the paths that led to its file, and that file's inode.
        self._watched: dict[int, dict[str, int]] = collections.defaultdict(dict)
        self._missed_some = False

    def __enter__(self) -> "Watch":
        self._inotify = libc.inotify_init(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            for path in self._walk():
                with ignoring_os_errors():
                    inode = os.stat(path).st_ino
                    watch = libc.inotify_watch(self._inotify, os.fsencode(path), _READ | _CHANGED)
                    self._watched[watch][path] = inode
                    self._missed_some |= watch < 0
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            torn: dict[str, bool] = {}
            for path, mask, replaced in self._events():
                if mask & _IS_FOLDER:
                    self.listed.add(path)
                elif mask & _READ:
                    torn.setdefault(path, replaced)
                elif mask & _CHANGED:
                    self.changed.add(path)
                    if path in torn:
                        torn[path] = True
        finally:
            self._close()
        if self._missed_some:
            torn = {path: False for path in self.files if path not in self.changed} | torn
        self.read = {
            path: files.TORN if is_torn else files.stamp(path)
            for path, is_torn in torn.items()
            if not path.endswith((".py", ".pyc", ".so"))
        }

    def _close(self) -> None:
        if self._inotify >= 0:
            os.close(self._inotify)

    def _walk(self) -> list[str]:
        """The folders, nearest first, and the links, whose files are in other folders."""
        pending: dict[str, bool] = {}
        paths = dict.fromkeys(filter(None, map(as_path, self._texts)))
        # As in Path(__file__).parent / "weights" / name.
        joined = {path.strip("/").partition("/")[0] for path in paths}
        for path in paths:
            # A file, a pattern, or the start of a name that the code completes.
            start, *wild = _PATTERN.split(path, 1)
            if os.path.isdir(path):
                pending[os.path.normpath(path)] = True
            elif os.path.isdir(parent := os.path.dirname(start) or "."):
                pending[parent] = pending.get(parent, False) or bool(wild and parent != ".")
        queue = collections.deque(({".": False} | pending).items())
        seen: dict[str, None] = {}
        links = []
        while queue and len(seen) < _MAX_FOLDERS:
            folder, deep = queue.popleft()
            if folder in seen or folder == "/" or folder.startswith(("/proc", "/sys")):
                continue
            seen[folder] = None
            with ignoring_os_errors(), os.scandir(folder) as entries:
                for entry in entries:
                    if len(self.files) >= MAX_FILES:
                        break
                    if entry.is_file():
                        self.files.append(entry.path.removeprefix("./"))
                        links += self.files[-1:] if entry.is_symlink() else []
                    elif entry.name in joined or (deep and not entry.name.startswith((".", "__"))):
                        queue.append((entry.path.removeprefix("./"), True))
        return [*seen, *links]

    def _events(self) -> Iterator[tuple[str, int, bool]]:
        """Each path, what happened to it, and whether its folder or link now leads elsewhere."""
        replaced = set()
        for paths in self._watched.values():
            for path, inode in paths.items():
                with ignoring_os_errors():
                    replaced |= {path} if os.stat(path).st_ino != inode else set()
        data = bytearray()
        with contextlib.suppress(BlockingIOError):
            while self._inotify >= 0 and len(data) < 64 << 20:
                data += os.read(self._inotify, 1 << 20)
        at = 0
        while at < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            name = os.fsdecode(bytes(data[at - length : at]).rstrip(b"\0"))
            self._missed_some |= bool(mask & _OVERFLOW)
            # A folder's own watch reports its listing, and its parent's would only repeat that.
            for path in () if name and mask & _IS_FOLDER else self._watched.get(watch, ()):
                whole = os.path.join(path, name).removeprefix("./") if name else path
                yield whole, mask, path in replaced
