import re
import time
from pathlib import Path


def memory_of(pid="self"):
    """The fields of smaps_rollup, such as "Pss" and "Anonymous", in bytes."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    return {name[:-1]: int(size) << 10 for name, size, _ in map(str.split, lines)}


def with_peak(work):
    """The seconds that `work()` takes, and the most that resident memory rises meanwhile."""

    def peak():
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = peak(), time.perf_counter()
    work()
    return time.perf_counter() - began, peak() - before
