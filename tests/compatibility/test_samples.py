"""A daemon of this release takes over what one of each earlier release parked."""

import json
import math
import sys

import numpy as np
import pytest

from shmd.daemon import config
from shmd.daemon.config import Size
from shmd.daemon.persistence.launch import Launch
from shmd_client.link import link
from shmd_protos.address import Address
from shmd_protos.v1 import records_pb2 as records
from tests.compatibility import RELEASES, samples, store
from tests.harness.daemon import Daemon

STORED = {
    path.parent.name: json.loads(path.read_text()) for path in RELEASES.glob("*/samples.json")
}
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
each_release = pytest.mark.parametrize("release", sorted(STORED))


@pytest.fixture(scope="module")
def upgraded():
    daemons = {}

    def client_of(release):
        if release not in daemons:
            prefix = [sys.executable, store.__file__, str(RELEASES / release / "samples.json")]
            # A bad file, so that the daemon needs the parked settings too.
            daemons[release] = Daemon(config="not toml", prefix=prefix)
        return daemons[release].client(timeout=10)

    yield client_of
    for daemon in daemons.values():
        daemon.__exit__()


@pytest.fixture
def numpy_2_names(monkeypatch):
    """The samples were pickled by NumPy 2, which moved some modules. No upgrade goes back to 1."""
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        monkeypatch.setitem(sys.modules, "numpy.rec", np.rec)
        monkeypatch.setitem(sys.modules, "numpy._core", np.core)
        monkeypatch.setitem(sys.modules, "numpy._core.multiarray", np.core.multiarray)
        monkeypatch.setitem(sys.modules, "numpy._core.numeric", np.core.numeric)


@pytest.mark.usefixtures("numpy_2_names")
@pytest.mark.parametrize(
    ("release", "name"), [(r, name) for r in sorted(STORED) for name in STORED[r]["names"]]
)
def test_what_was_kept_opens_whole(upgraded, monkeypatch, release, name):
    client = upgraded(release)
    # A reference in a queue carries its daemon's address, which a real upgrade does not change.
    monkeypatch.setitem(link._links, Address(STORED[release]["address"]), client._link)
    samples.SAMPLES[name].check(client, f"/{name}")


@each_release
def test_the_parked_settings_apply_and_a_dead_creators_claim_is_dropped(upgraded, release):
    client = upgraded(release)
    assert client.pools()[0].capacity == 64 << 20
    assert client.list("/unfinished") == []


@each_release
def test_the_config_file_means_what_it_did(release):
    settings = config.resolve(config.Source("shmd.toml", STORED[release]["config"]))
    assert (str(settings.address), settings.metrics) == ("/srv/shmd", ("127.0.0.1", 9900))
    assert settings.log_level == "debug"
    assert settings.pool("cpu") == config.PoolSettings(Size(64 << 20), Size(share=1), math.inf)
    assert settings.pool("GPU-other") == config.PoolSettings(Size(share=0.9), Size(8 * 10**9), 5400)
    if "[users." in STORED[release]["config"]:
        assert settings.users == {"54321": {"quota": Size(1 << 20), "gpu_quota": Size(share=0.1)}}
        assert list(settings.publishers) == ["54321"]
    assert settings.pool(samples.GPU).capacity == Size(16 << 30)
    limits = ("segments", "clients", "connections", "waiters", "tickets")
    assert [settings.limits[key] for key in limits] == [1001, 1002, 1003, 1004, 1005]


@each_release
def test_a_server_understands_an_older_keeper(release, monkeypatch):
    monkeypatch.setenv("SHMD_LAUNCH", json.dumps(STORED[release]["launch"]))
    launch = Launch.inherited()
    assert (launch.address, launch.listener, launch.channel) == ("/srv/shmd", 3, 4)
    assert (launch.source.text, launch.source.capacity) == (STORED[release]["config"], "1g")


def test_the_samples_have_every_kind_of_record_segment_and_setting():
    kinds = set()
    for sample in STORED.values():
        store.edit_records(sample["store"], lambda record: kinds.add(record.WhichOneof("body")))
    assert kinds == {field.name for field in records.Record.DESCRIPTOR.oneofs[0].fields}
    assert {name for sample in STORED.values() for name in sample["names"]} == set(samples.SAMPLES)
    texts = "".join(sample["config"] for sample in STORED.values())
    for key in (*config._TOP_KEYS, *config._POOL_KEYS, *config._LIMIT_KEYS, *config._USER_KEYS):
        assert f"{key} =" in texts or f"[{key}" in texts
