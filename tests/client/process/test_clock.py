import math
import time

from shmd_client.process.clock import Deadline
from tests.harness.clock import driven


def test_a_deadline_follows_a_clock_that_jumps_or_runs_faster():
    with driven() as clock:
        hour, never = Deadline(3600), Deadline(math.inf)
        clock.jump(1800)
        assert 1700 < hour.left <= 1800 <= hour.spent
        assert not hour.expired
        clock.speed_up(100_000)
        time.sleep(hour.left + 0.001)
        assert (hour.expired, hour.left) == (True, 0)
        assert (never.expired, never.left) == (False, math.inf)
    assert Deadline(3600).left > 3500


def test_a_jump_reaches_a_rank_that_is_waiting(rank):
    def wait(me):
        while not me.hour.expired:
            time.sleep(0.001)

    waiter = rank()
    with driven(waiter) as clock:
        waiter.run(lambda me: setattr(me, "hour", Deadline(3600)))
        waiter.start(wait)
        clock.jump(3600)
        waiter.result()
