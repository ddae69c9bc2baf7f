import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shmd_client.process.collector import without_collection


def settings():
    return gc.isenabled(), gc.get_threshold()


def collections_during(work):
    before = sum(generation["collections"] for generation in gc.get_stats())
    work()
    return sum(generation["collections"] for generation in gc.get_stats()) - before


def make_many():
    return [[] for _ in range(50_000)]


@pytest.fixture
def usual():
    before = settings()
    yield before
    gc.enable()
    gc.set_threshold(*before[1])


def test_it_pauses_until_the_outermost_call_returns_or_raises(usual):
    def work():
        without_collection(int)
        assert not collections_during(make_many)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        without_collection(work)
    assert settings() == usual
    assert collections_during(make_many)


def test_what_the_program_chooses_before_or_during_a_pause_stays(usual):
    without_collection(gc.disable)
    without_collection(int)
    assert settings() == (False, usual[1])
    without_collection(gc.enable)
    without_collection(lambda: gc.set_threshold(1234))
    assert settings() == (True, (1234, *usual[1][1:]))
    gc.set_threshold(0)
    assert without_collection(gc.get_threshold)[0] == gc.get_threshold()[0] == 0


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_pauses_that_overlap_end(usual, first_to_end):
    def pause(began, end):
        without_collection(lambda: (began.set(), end.wait(20)))

    with ThreadPoolExecutor(2) as pool:
        pauses = []
        for _ in range(2):
            began, end = threading.Event(), threading.Event()
            pauses.append((end, pool.submit(pause, began, end)))
            assert began.wait(20)
        for end, future in (pauses[first_to_end], pauses[not first_to_end]):
            end.set()
            future.result()
    assert settings() == usual


def test_a_child_that_is_forked_during_a_pause_collects(rank):
    def check(me):
        def fork():
            if not (child := os.fork()):
                os._exit(settings() != usual)
            return os.waitpid(child, 0)[1]

        usual = settings()
        return without_collection(fork)

    assert rank().run(check) == 0
