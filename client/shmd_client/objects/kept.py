"""What `Channel.current` returned last, for as long as that is the newest version.

A reader may make no further call for hours, and would hold an old version's memory meanwhile. So
while anything is kept, one thread of the process looks for news and lets go of what is outdated.
"""

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

from shmd_client import process
from shmd_client.process import greenlets

_LOOK_SECONDS = 0.1

# A version's id and number. After a rollback, the number alone may stand for other weights.
Identity = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Version:
    identity: Identity
    # Its number and its object.
    result: tuple[int, Any]
    # Its channel's words, of which the first is the newest version's id. They keep that mapped.
    news: memoryview


class Kept:
    """One handle's."""

    version: Version | None = None

    def offer(self, version: Version) -> Version:
        """Returns what is kept now, which is another thread's if that is the newest."""
        global _watching
        with process.no_fork:
            self.drop_if_outdated()
            self.version = kept = self.version or version
            _all.add(self)
            if not _watching:
                with contextlib.suppress(RuntimeError):  # at exit, or at the limit on threads
                    _watching = bool(greenlets.start_thread(_watch, ()))
        return kept

    def drop_if_outdated(self) -> None:
        with process.no_fork:
            if (version := self.version) and version.news[0] != version.identity[0]:
                self.drop()
            del version  # so that it is freed before a fork or an exit can go on

    def drop(self) -> None:
        with process.no_fork:
            self.version = None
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
