"""What the server's C libraries keep of clients that have gone."""

import ctypes
import signal

import pytest

from tests.harness.waiting import wait_for

# The resident size moves by whole pages and more, so it would take minutes to show this.
REPORT_ON_SIGUSR1 = """
import ctypes, gc, os, signal

class Figures(ctypes.Structure):
    _fields_ = [("all", ctypes.c_size_t * 10)]

def report(*_):
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Figures
    figures = mallinfo().all
    mapped, in_use = figures[4], figures[7]
    os.write(2, f"malloc has given out {mapped + in_use}\\n".encode())

signal.signal(signal.SIGUSR1, report)
"""
CONNECTIONS = 300


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_a_connection_that_ends_with_its_stream_open_leaves_nothing(start_daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REPORT_ON_SIGUSR1)
    # Freed blocks in a thread's cache would count as given out.
    tunables = "glibc.malloc.tcache_count=0"
    daemon = start_daemon(env={"PYTHONPATH": str(tmp_path), "GLIBC_TUNABLES": tunables})
    client = daemon.client()

    def reports():
        return [line for line in daemon.log().splitlines() if line.startswith("malloc has")]

    def heap_after(connections):
        for _ in range(connections):
            client.acquire_array("x", 1)
            client._link.close_idle()  # as a process's end does, however it comes
        daemon.wait_until_empty()
        earlier = len(reports())
        daemon.signal_server(signal.SIGUSR1)
        return int(wait_for(lambda: reports()[earlier:])[0].split()[-1])

    sizes = [heap_after(CONNECTIONS // 3), heap_after(CONNECTIONS), heap_after(CONNECTIONS)]
    # A leak shows in both rounds, and a table that has doubled in only one.
    assert min(sizes[1] - sizes[0], sizes[2] - sizes[1]) < 150 * CONNECTIONS, sizes
