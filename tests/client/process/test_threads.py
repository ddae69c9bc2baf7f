import os
import signal
import sys
import threading
import time

import pytest

from shmd_client.process import threads


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_is_raised_only_once_every_thread_has_finished(monkeypatch, interrupt):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    main, both, finished = threading.main_thread(), threading.Barrier(2), []

    def work(job):
        both.wait(20)
        if threading.current_thread() is not main:
            # Until the caller has done its share, and waits for this thread.
            while any(frame.f_code is work.__code__ for frame in frames_of(main)):
                time.sleep(0.01)
            time.sleep(0.05)
            signal.pthread_kill(main.ident, signal.SIGUSR1)
            time.sleep(0.1)
            finished.append(job)

    def handler(*_):
        raise interrupt

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(interrupt):
            threads.for_each(work, range(2), worth=2)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(finished) == 1


def frames_of(thread):
    frame = sys._current_frames()[thread.ident]
    while frame:
        yield frame
        frame = frame.f_back
