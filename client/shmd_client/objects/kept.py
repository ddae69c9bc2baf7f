"""What `Channel.current` returned last, for as long as that is the newest version.

A reader may make no further call for hours, and would hold an old version's memory meanwhile. So
while anything is kept, one thread of the process looks for news and lets go of what is outdated.
"""

import contextlib
import weakref
from typing import Any, NamedTuple

from shmd_client import native, process
from shmd_client.memory.mapping import SegmentMapping
from shmd_client.process import greenlets

_LOOK_SECONDS = 0.1


class Version(NamedTuple):
    segment_id: int
    # Its number and its object.
    result: tuple[int, Any]


class Kept:
    """One handle's. `channel` is the mapping in which the daemon writes the newest version's id."""

    def __init__(self) -> None:
        self.version: Version | None = None
        self._channel: SegmentMapping | None = None

    def offer(self, channel: SegmentMapping, version: Version) -> Version:
        """Returns what is kept now, which is another thread's if that is the newest."""
        global _watching
        with process.no_fork:
            self.drop_if_outdated()
            self._channel, self.version = channel, (kept := self.version or version)
            _all.add(self)
            if not _watching:
                with contextlib.suppress(RuntimeError):  # at exit, or at the limit on threads
                    _watching = bool(greenlets.start_thread(_watch, ()))
        return kept

    def drop_if_outdated(self) -> None:
        with process.no_fork:
            channel, version = self._channel, self.version
            if channel and version and native.core.load(channel.address) != version.segment_id:
                self.drop()

    def drop(self) -> None:
        with process.no_fork:
            self._channel = self.version = None
            _all.discard(self)


_all: "weakref.WeakSet[Kept]" = weakref.WeakSet()
_watching = False


def _watch() -> None:
    while _look():
        greenlets.sleep(_LOOK_SECONDS)


def _look() -> bool:
    global _watching
    with process.no_fork:
        for kept in list(_all):
            kept.drop_if_outdated()
        _watching = bool(_all)
        return _watching


def _drop_all() -> None:
    global _watching
    with process.no_fork:
        for kept in list(_all):
            kept.drop()
        _watching = False


process.register(process.AfterFork.DROP_KEPT_VERSIONS, _drop_all)
process.register(process.AtExit.DROP_KEPT_VERSIONS, _drop_all)
