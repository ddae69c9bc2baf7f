import time
from pathlib import Path


def wait_for(condition, what="", timeout=20.0):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still not true after {timeout} s: {what or condition}")
        time.sleep(0.005)
    return value


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until_asleep(rank):
    """Until its main thread is in a futex wait. An idle rank waits on its pipe instead."""
    wait_for(lambda: "futex" in Path(f"/proc/{rank.pid}/wchan").read_text(), "a futex wait")
