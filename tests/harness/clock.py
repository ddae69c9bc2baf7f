"""Drives the client's clock, so that a test need not wait out a real timer.

    with driven(rank) as clock:  # in that Rank; `driven()` is for the test's own process
        rank.start(wait_for_something)
        clock.speed_up(20)  # `Deadline.left` shrinks too, so blocking calls end sooner
        clock.jump(60)  # a call that is already blocked notices when it next looks

The daemon and the native waits keep real time, except for timeouts that come from `Deadline.left`.
A wait for the daemon's answer takes a jump for a time in which its process was stopped, and starts
again, so use `speed_up` for those. That also cuts the patience with a live daemon, from 8 s.
"""

import contextlib
import mmap
import struct
import tempfile
import time

from shmd_client.process import clock

# A real time, what the clock read then, and its speed since.
_SETTING = struct.Struct("ddd")
# The file's first byte says which setting holds, so that a reader never sees half of a new one.
_SETTINGS = 256


class Clock:
    """All processes that open the same file see the same time."""

    def __init__(self, path):
        with open(path, "r+b") as file:
            self._shared = mmap.mmap(file.fileno(), 0)

    def now(self):
        since, reading, speed = self._setting()
        return reading + (time.monotonic() - since) * speed

    def real(self, seconds):
        return seconds / self._setting()[2]

    def jump(self, seconds):
        self._set(self.now() + seconds, self._setting()[2])

    def speed_up(self, times):
        """Run so many times as fast as real time. 1 goes back to its pace."""
        self._set(self.now(), times)

    def _setting(self):
        return _SETTING.unpack_from(self._shared, 1 + self._shared[0] * _SETTING.size)

    def _set(self, reading, speed):
        index = (self._shared[0] + 1) % _SETTINGS
        setting = time.monotonic(), reading, speed
        _SETTING.pack_into(self._shared, 1 + index * _SETTING.size, *setting)
        self._shared[0] = index


@contextlib.contextmanager
def driven(*ranks, speed=1):
    """Yields the clock of these idle Ranks, or with none that of this process.

    It also serves inside a function that a Rank runs. Ranks keep the clock after the block, at the
    real pace.
    """
    before = clock.now, clock.real
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(1 + _SETTINGS * _SETTING.size)
        driver = Clock(file.name)
        driver._set(clock.now(), speed)
        for rank in ranks:
            rank.run(_follow, file.name)
        try:
            if not ranks:
                _follow(None, file.name)
            yield driver
        finally:
            driver.speed_up(1)
            clock.now, clock.real = before


def _follow(me, path):
    follower = Clock(path)
    clock.now, clock.real = follower.now, follower.real
