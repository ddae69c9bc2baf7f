import signal

from tests.harness.waiting import wait_until_asleep


def test_it_follows_threading(client):
    event = client.event("e")
    assert (event.is_set(), event.wait(0), event.wait(0.01)) == (False, False, False)
    for _ in range(2):
        event.set()
        assert (event.is_set(), event.wait(0), event.wait()) == (True, True, True)
    for _ in range(2):
        event.clear()
        assert not event.is_set()


def test_a_set_reaches_every_waiter_even_if_cleared_before_they_run(client, peer):
    event = client.event("e")
    ranks = [peer().start(lambda me: me.client.event("e").wait(30)) for _ in range(3)]
    for rank in ranks:
        wait_until_asleep(rank)
        rank.signal(signal.SIGSTOP)
    ranks.pop().kill()
    event.set()
    event.clear()
    for rank in ranks:
        rank.signal(signal.SIGCONT)
        assert rank.result() is True
