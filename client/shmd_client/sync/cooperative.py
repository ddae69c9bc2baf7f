"""The native module's waits, for a thread that has greenlets. Each takes the same arguments.

A native wait would stop the whole thread. These wait in `greenlets.wait_until`, which changes
nothing in shared memory, and then act in a native call that need not wait. So a Timeout or a kill
during the wait takes no lock and no item with it.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NoReturn

from shmd_client import native
from shmd_client.process import greenlets
from shmd_protos import locks

Check = Callable[[], object]

# As in queue.c: the offsets of the keys of those whose turn it is, how long even a call that must
# not block waits for its turn, and the result of a call whose time ran out.
_PUTTER, _GETTER = 0, 256
_TURN_SECONDS = 1.0
_TIMED_OUT = 1, 0, 0

# queue.c lists each thread's gets in progress, and that list's entries are on the C stack.
# Greenlets take turns on one stack, so only one of them at a time may be inside `queue_get`.
_thread = greenlets.original("_thread", "_local")()


class _GiveUp(Exception):
    """Ends a native wait at its next check."""


def wait_while(address: int, value: int, wakeup: int, seconds: float, check: Check) -> bool:
    """For any thread, with greenlets or without."""
    if not greenlets.present():
        return native.core.wait_while(address, value, wakeup, seconds, check)
    return greenlets.wait_until(lambda: native.core.load(address) != value, seconds, check)


def barrier_wait(
    address: int,
    parties: int,
    slots: int,
    probe: int,
    seconds: float,
    inspect: Callable[[int], object],
    check: Check,
) -> int:
    """An arrival lasts only as long as the native call, so that runs on a thread of its own."""
    outcome: list[int | BaseException] = []
    given_up: list[bool] = []

    def check_in_thread() -> None:
        if given_up:
            raise _GiveUp
        check()

    def arrive(kept_mapped: object) -> None:
        try:
            arguments = address, parties, slots, probe, seconds, inspect, check_in_thread
            outcome.append(native.core.barrier_wait(*arguments))
        except BaseException as error:
            outcome.append(error)

    greenlets.start_thread(arrive, (check(),))
    try:
        greenlets.wait_until(lambda: outcome)
    except BaseException:
        # The caller may wait again at once, and must not then count as two parties.
        given_up.append(True)
        greenlets.wait_until(lambda: outcome)
        outcome.clear()  # a traceback there would keep the mapping in a cycle
        raise
    if isinstance(outcome[0], int):
        return outcome[0]
    raise outcome.pop()  # type: ignore[misc]


def queue_put(*call: Any) -> Any:
    address, maxsize = call[:2]

    def has_room() -> bool:
        return not maxsize or native.core.queue_length(address) < maxsize

    return _in_turn(native.core.queue_put, call, _PUTTER, has_room)


def queue_extend(*call: Any) -> bool:
    return _in_turn(native.core.queue_extend, call, _PUTTER, lambda: True) is True


def queue_get(*call: Any) -> Any:
    me = greenlets.current()

    def inside() -> int:
        return getattr(_thread, "getter", 0)

    def get(*arguments: Any) -> Any:
        try:
            _thread.getter = me
            return native.core.queue_get(*arguments)
        finally:
            _thread.getter = 0

    if inside() == me:  # a signal handler or a finalizer, which the native call knows how to treat
        return native.core.queue_get(*call)
    return _in_turn(get, call, _GETTER, lambda: native.core.queue_length(call[0]), inside)


def _in_turn(
    act: Callable[..., Any],
    call: tuple[Any, ...],
    side: int,
    is_possible: Check,
    is_blocked: Check = bool,
) -> Any:
    """Calls `act` once the queue allows it and nobody else is at that end."""
    address, _, _, probe, _, _, _, seconds, check = call[:9]

    def is_free() -> bool:
        owner = native.core.load(address + side)
        return not is_blocked() and not (owner and _is_alive(probe, owner))

    deadline = time.monotonic() + seconds
    while greenlets.wait_until(is_possible, deadline - time.monotonic(), check):
        if not greenlets.wait_until(
            is_free, max(deadline - time.monotonic(), _TURN_SECONDS), check
        ):
            break
        # Another process may have been quicker.
        with contextlib.suppress(_GiveUp):
            return act(*call[:7], 0.0, _give_up, *call[9:])
    return _TIMED_OUT


def _is_alive(probe: int, key: int) -> bool:
    try:
        return locks.is_locked(probe, key)
    except TimeoutError:
        raise  # from the caller's alarm
    except OSError:
        return True  # as in wait.c: if the kernel will not say, nobody is declared dead


def _give_up() -> NoReturn:
    raise _GiveUp
