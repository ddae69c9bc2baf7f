"""The client's one clock, and deadlines on it. Tests replace `now` to drive time."""

import time
from collections.abc import Callable

now: Callable[[], float] = time.monotonic


class Deadline:
    """A moment `seconds` after it was made. With `math.inf` it never comes."""

    __slots__ = ("_began", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds, self._began = seconds, now()

    @property
    def spent(self) -> float:
        return now() - self._began

    @property
    def left(self) -> float:
        """Never below 0."""
        return max(self.seconds - self.spent, 0.0)

    @property
    def expired(self) -> bool:
        return self.spent >= self.seconds
