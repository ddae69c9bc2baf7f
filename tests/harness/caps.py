import contextlib
import mmap
import resource
import time
from pathlib import Path


@contextlib.contextmanager
def capped(mebibytes=256, seconds=2.0):
    """Past that much new memory the block gets MemoryError; past that much CPU time it fails."""
    limits, began = resource.getrlimit(resource.RLIMIT_AS), time.thread_time()
    size = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (size + (mebibytes << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert time.thread_time() - began < seconds
