"""The client's one clock, and deadlines on it. Tests replace `now` and `real` to drive time."""

import time
from collections.abc import Callable

now: Callable[[], float] = time.monotonic
# How long a call must block for so many seconds to pass on this clock.
real: Callable[[float], float] = float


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
        """The timeout for a call that is to block until then. Never below 0."""
        return real(max(self.seconds - self.spent, 0.0))

    @property
    def expired(self) -> bool:
        return self.spent >= self.seconds
