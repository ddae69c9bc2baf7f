"""Which message goes to which receive, and what it costs when many are waiting."""

import ctypes
import itertools
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shmd_client.distributed.p2p.matching import Matching, Offer
from shmd_client.distributed.p2p.message import Message
from shmd_client.distributed.p2p.queues import Queues
from tests.harness.steps import lines_run

ACTIONS = ["offer"] * 3 + ["receive", "receive any"] * 2 + ["take"] * 2 + ["withdraw", "forget"]
STEPS = st.tuples(st.sampled_from(ACTIONS), st.integers(0, 2), st.integers(0, 1))


@given(st.lists(STEPS, min_size=40, max_size=120))
def test_it_pairs_as_a_search_of_all_pairs_would(steps):
    matching, offers, receives = Matching(), [], []
    for serial, (action, sender, tag) in enumerate(steps + [("take", 0, 0)] * len(steps)):
        if action == "offer":
            offers.append(Offer(sender, serial, tag, 0, 0))
            matching.add_offer(offers[-1])
        elif action.startswith("receive"):
            receives.append((serial, tag, sender if action == "receive" else None))
            matching.add_receive(receives[-1], *receives[-1][1:])
        elif action == "withdraw" and receives:
            receive = receives.pop(serial % len(receives))
            assert [matching.withdraw(receive, *receive[1:]) for _ in "12"] == [True, False]
        elif action == "forget":
            offers = [offer for offer in offers if offer.sender != sender]
            matching.forget({sender})
        elif action == "take":
            pairs = itertools.product(offers, receives)
            pair = next(
                ((r, o) for o, r in pairs if r[1] == o.tag and r[2] in (o.sender, None)), None
            )
            assert matching.take() == pair
            if pair:
                receives.remove(pair[0])
                offers.remove(pair[1])
        assert matching.wanted == bool(receives)
        assert matching.senders() == {offer.sender for offer in offers}


@pytest.mark.parametrize("order", [iter, reversed])
def test_ten_times_the_pending_messages_take_ten_times_the_steps(order):
    def cost(count):
        memory = ctypes.create_string_buffer(Queues.footprint(2))
        liveness = types.SimpleNamespace(members=[types.SimpleNamespace(rank=r) for r in (0, 1)])
        boxes = [Queues(liveness, rank, ctypes.addressof(memory), memory) for rank in (0, 1)]
        sent, got = torch.arange(count), torch.full([count], -1)
        for out, back in zip(range(count), order(range(count)), strict=True):
            boxes[0].add(Message("send", sent[out], 1, out, liveness.members, 0, 30))
            boxes[1].add(Message("recv", got[back], 0, back, liveness.members, 1, 30))

        def deliver():
            for box in boxes * 4 * count:
                box.step()

        lines = lines_run(deliver)
        assert torch.equal(sent, got) and not any(box.is_busy() for box in boxes)
        return lines

    assert cost(200) < 11 * cost(20)
