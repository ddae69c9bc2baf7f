"""Sees the files that are read where the code's paths lead, by any library or child process.

safetensors, Arrow, OpenCV and the like open files without Python's knowledge. The path must come
from somewhere, though, so its folder is usually among the code's values. inotify then tells which
files were read there. That matters, as the same folder may hold logs that change all the time.

More is watched as the code runs: each file that it asks about, as libraries do before they hand a
path to C, and the paths in the configuration files that it reads.
"""

import collections
import contextlib
import functools
import os
import posix
import re
import stat
import struct
from collections.abc import Iterable, Iterator

from shmd_client.inputs import files
from shmd_client.process import greenlets, libc
from shmd_client.process.interrupts import ignoring_os_errors
from shmd_client.torch_glue import patches

# A path among the values may be a home or a whole dataset, so only the nearest part is watched.
MAX_FILES, _MAX_FOLDERS = 50_000, 2_000
_MAX_PATH = 4096
_MAX_ASKED, _MAX_CONFIGS, _MAX_CONFIG_BYTES = 5_000, 16, 1 << 16

_READ = 0x01 | 0x10  # IN_ACCESS, IN_CLOSE_NOWRITE
_CHANGED = 0x02 | 0x80  # IN_MODIFY, IN_MOVED_TO
_OVERFLOW, _IS_FOLDER = 0x4000, 0x40000000
_EVENT = struct.Struct("iIII")
_PATTERN = re.compile(r"[*?\[{%]")
_CONFIGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".env", ".txt")
_PATH_IN_CONFIG = re.compile(r"""(?<=["'])[^"'\n]+(?=["'])|[^\s"'=:,\[\]{}]+""")
# Someone may be following a log, and inotify does not say who read. LevelDB's 000003.log is data.
_NOT_READ_UNSEEN = re.compile(r"(\.py|(?<!\b0\d{5})\.log|\.out|\.err|\.tfevents\.[^/]*)$")

_watches: list["Watch"] = []


def as_path(text: str) -> str:
    """The text as a reader would take it, or "" if it cannot be a path."""
    if len(text) > _MAX_PATH or "\n" in text or "\0" in text or not text.strip("/"):
        return ""
    return os.path.expanduser(text.removeprefix("file://"))


def may_be_read_unseen(path: str) -> bool:
    return files.is_data(path) and not _NOT_READ_UNSEEN.search(path)


class Watch:
    """Watches, within a `with` block, the folders that the texts name or lead into."""

    def __init__(self, texts: Iterable[str]) -> None:
        # All the files there. After the block: those that were read, those that changed, and the
        # folders that were listed. Other processes' doings are among them.
        self.files: list[str] = []
        self.read: files.Stamps = {}
        self.changed: set[str] = set()
        self.listed: set[str] = set()
        # What the code asked about and did not find.
        self.missing: set[str] = set()
        self._texts, self._inotify = texts, -1
        self._folders: set[str] = set()
        self._asked: set[str] = set()
        self._configs = 0
        # For each watch, the paths that led to its file, and that file's inode.
        self._watched: dict[int, dict[str, int]] = collections.defaultdict(dict)
        self._missed_some = False

    def __enter__(self) -> "Watch":
        self._inotify = libc.inotify_init(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            _patch_stat()
            self._watch(self._walk(self._texts))
            _watches.append(self)
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            _watches.remove(self)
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
            if may_be_read_unseen(path)
        }

    def follow(self, path: str) -> None:
        """The code is about to read this file. If it is a configuration, watch what it names."""
        if path.endswith(_CONFIGS) and self._configs < _MAX_CONFIGS and os.path.isfile(path):
            self._configs += 1
            with ignoring_os_errors(), open(path, "rb") as file:
                words = _PATH_IN_CONFIG.findall(os.fsdecode(file.read(_MAX_CONFIG_BYTES)))
                paths = {as_path(w) for w in words if w.strip("./~") and ("/" in w or "." in w)}
                self._watch(self._walk([path for path in paths if os.access(path, os.F_OK)]))

    def _asks_about(self, path: str) -> None:
        if len(self._asked) < _MAX_ASKED and path not in self._asked and files.is_data(path):
            self._asked.add(path)
            try:
                is_file = stat.S_ISREG(posix.stat(path).st_mode)
            except FileNotFoundError:
                self.missing.add(path)
            else:
                self.files += [path] * is_file
                self._watch([path] * is_file)

    def _watch(self, paths: Iterable[str]) -> None:
        for path in paths:
            with ignoring_os_errors():
                inode = posix.stat(path).st_ino
                watch = libc.inotify_watch(self._inotify, os.fsencode(path), _READ | _CHANGED)
                self._watched[watch][path] = inode
                self._missed_some |= watch < 0

    def _close(self) -> None:
        """In a thread, since the kernel then waits 10 ms or more for its readers of the watches."""
        if self._inotify >= 0:
            try:
                greenlets.start_thread(os.close, (self._inotify,))
            except RuntimeError:  # no thread can be had
                os.close(self._inotify)

    def _walk(self, texts: Iterable[str]) -> list[str]:
        """The folders, nearest first, and the links, whose files are in other folders."""
        pending: dict[str, bool] = {}
        paths = dict.fromkeys(filter(None, map(as_path, texts)))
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
        seen, found = self._folders, []
        while queue and len(seen) < _MAX_FOLDERS:
            folder, deep = queue.popleft()
            if folder in seen or folder == "/" or folder.startswith(("/proc", "/sys")):
                continue
            seen.add(folder)
            found.append(folder)
            with ignoring_os_errors(), os.scandir(folder) as entries:
                for entry in entries:
                    if len(self.files) >= MAX_FILES:
                        break
                    if entry.is_file():
                        self.files.append(entry.path.removeprefix("./"))
                        found += self.files[-1:] if entry.is_symlink() else []
                    elif entry.name in joined or (deep and not entry.name.startswith((".", "__"))):
                        queue.append((entry.path.removeprefix("./"), True))
        return found

    def _events(self) -> Iterator[tuple[str, int, bool]]:
        """Each path, what happened to it, and whether its folder or link now leads elsewhere."""
        replaced = set()
        for paths in list(self._watched.values()):
            for path, inode in list(paths.items()):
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


@functools.cache
def _patch_stat() -> None:
    patches.before_stat(_before_stat)


def _before_stat(path: str) -> None:
    for watch in _watches.copy():
        # The call itself will raise these, or takes a descriptor.
        with contextlib.suppress(TypeError, ValueError, OSError):
            watch._asks_about(os.fsdecode(path))
