"""Waits for another process to change shared memory, with greenlets or without.

A native wait sleeps on a futex, which would stop all of a thread's greenlets. So each takes a
`pause`, which it calls in place of that sleep. A gevent Timeout or a kill then raises from the
pause, and ends the wait as Ctrl-C would.
"""

import math
import sys
from collections.abc import Callable

from shmd_client import native
from shmd_client.process import greenlets
from shmd_client.process.clock import Deadline

# A greenlet looks again after a tenth of the time that it has waited, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02


def pause() -> Callable[[float], None] | None:
    """For one native wait, which calls it with the seconds left. None if there are no greenlets."""
    # The first test spares most processes a call, which is a tenth of a barrier's time.
    return _growing_pause() if "gevent" in sys.modules and greenlets.present() else None


def wait_while(
    address: int, value: int, wakeup: int, seconds: float, check: Callable[[], object] = bool
) -> bool:
    """Whether the word changed in time. `check` runs now and then, and ends the wait by raising."""
    return native.core.wait_while(address, value, wakeup, seconds, check, pause())


def _growing_pause() -> Callable[[float], None]:
    wait = Deadline(math.inf)
    return lambda left: greenlets.sleep(
        min(max(wait.spent / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE, left)
    )
