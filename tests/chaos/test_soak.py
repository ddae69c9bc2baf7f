import pytest

from tests.chaos.soak import soak
from tests.harness.waiting import wait_for


@pytest.mark.integration
def test_a_short_soak(daemon):
    soak(daemon, calls=20_000, clients=2)


def test_256_clients_at_once(daemon, rank):
    def work(me, number):
        me.table = me.client.attach("table", timeout=280)
        me.own = me.client.acquire(f"own{number}", 1)
        me.table[number] = 1

    ranks = [rank().start(work, number) for number in range(256)]
    # On a busy machine, so many processes take long to start.
    wait_for(lambda: daemon.status().waiters == 256, "all wait", timeout=200)
    table = daemon.client().acquire("table", 256)
    for each in ranks:
        each.result()
    assert table.eq(1).all()
    assert daemon.status().segments == 257
