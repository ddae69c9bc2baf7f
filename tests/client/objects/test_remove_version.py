import pytest
import torch

import shmd
from tests.harness.waiting import wait_for


def live(client):
    return sorted(info.version for info in client.list("m") if not info.removed)


@pytest.mark.parametrize("way", ["load", "records", "cache"])
def test_one_version_goes_and_the_others_stay(daemon, way):
    client = daemon.client()
    for version in ("", 1, 10, "1@home"):
        what = "1MiB" if way == "cache" else lambda: [1]
        getattr(client, way)("m", what, version=version, keep="forever")
    client.remove("m", version="1")
    assert live(client) == ["", "10", "1@home"]
    # This process has let go of that version alone.
    wait_for(lambda: len(client.list()) == 3)
    with pytest.raises(shmd.NotFound, match="no version '1'; it has '10', '1@home'"):
        client.remove("m", version=1)
    client.remove("m", version=1, missing_ok=True)
    for bad in (True, 1.5, b"1", "\n"):
        with pytest.raises(shmd.InvalidRequest, match="a version"):
            client.remove("m", version=bad)
    client.remove("m", version="")
    daemon.replace_server()
    assert live(client) == ["10", "1@home"]
    client.remove("m")
    with pytest.raises(shmd.NotFound, match="does not exist"):
        client.remove("m", version=10)
    daemon.wait_until_empty()


@pytest.mark.filterwarnings("ignore::shmd.StaleWarning")
def test_every_copy_of_the_version_goes(client):
    def load(version, size):
        return client.load("m", lambda: torch.ones(size), version=version)

    held = [load(1, 1), load(1, 2), load(2, 3)]
    assert live(client) == ["1", "1", "2"]
    client.remove("m", version=1)
    assert (live(client), [tensor.sum() for tensor in held]) == (["2"], [1, 2, 3])


def test_a_version_that_is_being_built_is_not_published(client):
    with pytest.raises(shmd.NotFound, match="removed"):
        client.load("m", lambda: client.remove("m", version=1), version=1, keep="forever")
    assert live(client) == []


def test_removing_a_channels_newest_version_is_a_rollback(client):
    with client.channel("m", history=3) as channel:
        for value in "abc":
            channel.publish(value)
        assert channel.current() == (3, "c")
        client.remove("m", version=2)
        assert (channel.versions(), channel.current()) == ([1, 3], (3, "c"))
        client.remove("m", version=3)
        assert channel.latest(after=3, timeout=0) == channel.current() == (1, "a")
        for absent in (2, ""):
            with pytest.raises(shmd.NotFound, match="it has '1'"):
                client.remove("m", version=absent)


@pytest.mark.cuda
def test_a_version_goes_from_every_device(gpus):
    def check(me):
        for version in (1, 2):
            for device in ("cpu", "cuda:0", "cuda:1"):
                options = {"version": version, "device": device, "keep": "forever"}
                me.client.load("m", lambda: torch.ones(2), **options)
        me.client.remove("m", version=1)
        return [version.partition("@")[0] for version in live(me.client)]

    gpus.need(2)
    assert gpus.rank().run(check) == ["2"] * 3
