import numpy as np
import pytest

import shmd


def test_every_add_gets_a_value_of_its_own(client, peer):
    def count(me):
        counter = me.client.counter("n")
        me.client.barrier("go", 3).wait()
        return [counter.add() for _ in range(20_000)]

    ranks = [peer().start(count) for _ in range(3)]
    assert sorted(value for rank in ranks for value in rank.result()) == list(range(1, 60_001))


def test_it_is_signed_and_never_wraps(client):
    counter = client.counter("n")
    assert counter.add(np.int32(-3)) == -3
    assert counter.add(2**63 - 1) == 2**63 - 4
    for amount in (4, 2**64, 1.0, "1"):
        with pytest.raises(shmd.InvalidRequest):
            counter.add(amount)
    assert counter.value == 2**63 - 4
