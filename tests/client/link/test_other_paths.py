"""References between processes that reach one daemon by different paths, as containers do."""

import pickle
import types
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import shmd
from tests.harness.mappings import mapping_of


@pytest.fixture
def mount(daemon, tmp_path):
    """The sender's path to the daemon. A test changes it before the receiver looks."""
    (tmp_path / "mount").symlink_to(daemon.address)
    return tmp_path / "mount"


def send(me):
    client = me.client
    me.tensor, me.channel, me.lock = client.acquire("t", 1), client.channel("c"), client.lock("l")
    me.channel.publish(np.full(1, 4))
    me.things = things = (me.tensor, me.channel, me.lock, client.records("r", lambda: [5]), client)
    for item in (things, torch.ones(2 << 20)):
        client.queue("q").put(item)
    return bytes(ForkingPickler.dumps(things))


def use(things, address):
    tensor, channel, lock, records, client = things
    tensor += 1
    assert (channel.latest()[1].item(), records[0], client.address) == (4, 5, address)
    lock.acquire()
    shmd.Client(address).lock("l").release()  # as one client, not two


@pytest.mark.parametrize("there", ["nothing", "another daemon"])
def test_references_arrive_by_the_receivers_own_path(daemon, start_daemon, rank, mount, there):
    sender = rank(types.SimpleNamespace(address=str(mount)))
    sent = sender.run(send)
    mount.unlink()
    if there == "another daemon":
        mount.symlink_to(start_daemon().address)

    def get(me):
        use(me.client.queue("q").get(), me.client.address)
        return me.client.queue("q").get().sum().item()

    assert rank().run(get) == 2 << 20
    # These have made no call yet. The second has the daemon only as a Client's address.
    rank().run(lambda me: use(pickle.loads(sent), me.client.address))

    def load_beside_a_client(me, address):
        shmd.Client(address)
        use(pickle.loads(sent), address)

    rank(types.SimpleNamespace(address=str(mount))).run(load_beside_a_client, daemon.address)
    assert sender.run(lambda me: me.tensor.item()) == 3


def test_a_daemon_that_is_out_of_reach_is_not_taken_for_another(start_daemon, rank, mount):
    sent = rank(types.SimpleNamespace(address=str(mount))).run(send)
    mount.unlink()
    mount.symlink_to((other := start_daemon()).address)
    stranger = rank(other).hold("t", 1)
    with pytest.raises(shmd.NotFound):
        stranger.run(lambda me: pickle.loads(sent))


def test_batches_and_results_from_another_path_arrive_by_the_receivers_own(daemon, rank, mount):
    def make(*_):
        """In a worker or a rank, which has the daemon at the other path."""
        return shmd.Client(mount).share(torch.ones(1))

    def links_of(*tensors):
        return {mapping_of(tensor).link.address.location for tensor in tensors}

    def receive(me):
        mine = me.client.share(torch.zeros(1))
        (batch,) = shmd.DataLoader([0], num_workers=1, collate_fn=make)
        ((made, back),) = shmd.spawn(lambda _, t: (make(), t.add_(1)), [mine], backend=None)
        assert (batch.item(), made.item(), mine.item()) == (1, 1, 1)
        return links_of(batch, made, back)

    receiver = rank(env={"SHMD_ADDRESS": daemon.address})
    assert receiver.run(receive) == {daemon.address}
    receiver.exit()
    daemon.wait_until_empty()
