"""Trying a lock in a way that Ctrl-C cannot leave it held."""

import threading
from collections.abc import Callable


def if_free(
    lock: "threading.Lock | threading.RLock", action: Callable[[], object], within: float = 0
) -> bool:
    """Runs `action` under the lock, or returns False if another thread has it for that long."""
    taken: list[bool] = []
    try:
        # Ctrl-C can come between a call and the use of its result, but not inside `extend`.
        taken.extend(map(lock.acquire, [True], [within]))
        if taken[0]:
            action()
    finally:
        if taken == [True]:
            lock.release()
    return taken[0]
