"""The shipped unit under a real systemd user manager."""

import os
import re
import signal
import sys

import pytest

from shmd_client.link import session
from tests.deploy.systemd import SHIPPED, run
from tests.harness.needs import need_program
from tests.harness.waiting import is_running, wait_for

pytestmark = pytest.mark.integration


class Job:
    """A holder, a kept tensor, and a call that waits throughout."""

    def __init__(self, unit, rank, patience=session.PATIENCE):
        unit.systemctl("start", "shmd")
        self.unit, self._rank = unit, rank
        self.holder = rank(unit).hold("held", 4, init=lambda tensor: tensor.fill_(7))
        self.holder.run(
            lambda me: me.client.acquire("kept", 4, init=lambda t: t.fill_(9), keep="forever").shape
        )
        self.waiter = rank(unit)
        self.waiter.run(lambda me: setattr(session, "PATIENCE", patience))
        self.waiter.start(lambda me: me.client.attach("late").tolist())

    def check(self):
        def look(me):
            me.client.attach("held", timeout=0).add_(1)
            return me.client.attach("kept", timeout=0).tolist()

        before = self.holder.run(lambda me: me.tensor[0].item())
        assert self._rank(self.unit).run(look) == [9] * 4
        assert self.holder.run(lambda me: me.tensor.tolist()) == [before + 1] * 4
        # Only the settings stay with systemd. Parked segments could never be freed.
        wait_for(lambda: self.unit.show("NFileDescriptorStore") == "1", "nothing is parked")

    def finish(self):
        self.check()
        self.holder.hold("late", 1)
        assert self.waiter.result() == [0]

    def capacity(self):
        return self.holder.run(lambda me: me.client.pools()[0].capacity)


@pytest.fixture
def job(unit, rank):
    return Job(unit, rank)


def before_import(unit, module, action):
    """Has the daemon's next processes run `action` where they would import `module`."""
    hook = f"lambda event, what: event == 'import' and what[0] == {module!r} and ({action})"
    (unit.patches / "sitecustomize.py").write_text(
        f"import os, sys, time\nsys.addaudithook({hook})\n"
    )


def mend(unit):
    (unit.patches / "sitecustomize.py").unlink()


def test_systemd_analyze_accepts_the_units(tmp_path):
    analyze = need_program("systemd-analyze")
    text = (SHIPPED / "shmd.service").read_text().replace("/opt/shmd/bin/python", sys.executable)
    verify = (analyze, "verify", "--recursive-errors=no", tmp_path / "shmd.service")
    verify[-1].write_text(text.replace("Restart=", "Restrat="))
    assert run(*verify, check=False).returncode
    verify[-1].write_text(text)
    assert run(*verify).stderr == ""
    text = (SHIPPED / "shmd-preload.service").read_text()
    preload = tmp_path / "shmd-preload.service"
    preload.write_text(text.replace("/opt/shmd/bin/python", sys.executable))
    assert run(*verify, preload).stderr == ""


def test_the_units_exposure_is_under_4():
    analyze = need_program("systemd-analyze")
    report = run(analyze, "security", "--offline=true", SHIPPED / "shmd.service").stdout
    assert float(re.search(r"exposure level for shmd.service: ([\d.]+)", report)[1]) < 4.0


def test_the_unit_follows_the_fabric_manager_without_needing_one(unit):
    assert "nvidia-fabricmanager.service" in unit.show("After").split()
    assert "fabricmanager" not in unit.show("Wants") + unit.show("Requires")


def test_no_single_kill_or_restart_loses_anything(unit, job):
    keeper = unit.show("MainPID")
    unit.replaced_by(unit.kill_server)
    assert unit.show("MainPID") == keeper
    job.check()
    unit.replaced_by(unit.kill_keeper)
    assert unit.show("NRestarts") == "1"
    job.check()
    unit.systemctl("daemon-reexec")
    unit.replaced_by(lambda: unit.systemctl("restart", "shmd"))
    job.finish()
    assert "Traceback" not in unit.log()


@pytest.mark.cuda
@pytest.mark.stand_in
def test_gpu_segments_survive_a_killed_keeper_and_a_restart(unit, gpus):
    env = {**gpus.env, "LD_LIBRARY_PATH": os.environ["LD_LIBRARY_PATH"]}
    unit.override(*(f"Environment={key}={value}" for key, value in env.items()), "UMask=0")
    unit.systemctl("start", "shmd")
    gpus.daemon = unit
    gpus.rank().hold("x", 2, device="cuda:1", init=lambda t: t.fill_(3), keep="forever").exit()
    unit.replaced_by(unit.kill_keeper)
    unit.replaced_by(lambda: unit.systemctl("restart", "shmd"))
    assert gpus.rank().run(lambda me: me.client.attach("x", timeout=0).tolist()) == [3, 3]


def test_reload_applies_a_good_file_and_refuses_a_bad_one(unit, job):
    good = unit.config.read_text().replace('capacity = "50%"', 'capacity = "1GiB"')
    unit.config.write_text(good)
    unit.replaced_by(lambda: unit.systemctl("reload", "shmd"))
    assert job.capacity() == 1 << 30

    servers = unit.servers()
    unit.config.write_text(good.replace('"1GiB"', '"2 gigs"'))
    assert unit.systemctl("reload", "shmd", check=False).returncode
    assert "pools.cpu.capacity: '2 gigs'" in unit.log()
    unit.kill_keeper(signal.SIGHUP)
    wait_for(lambda: "reload refused" in unit.show("StatusText") and "gigs" in unit.log())
    assert (unit.servers(), unit.show("SubState")) == (servers, "running")

    unit.replaced_by(lambda: unit.systemctl("restart", "shmd"))
    assert re.search("earlier settings.*'2 gigs'", unit.show("StatusText"))
    assert job.capacity() == 1 << 30
    job.finish()


def test_stop_forgets_names_and_leaves_holders_their_memory(unit, job, rank):
    server, folder = unit.servers()[-1], os.stat(unit.address).st_ino
    job.waiter.kill()
    unit.systemctl("stop", "shmd")
    assert (unit.show("Result"), is_running(server)) == ("success", False)
    wait_for(lambda: unit.show("NFileDescriptorStore") == "0")
    assert job.holder.run(lambda me: me.tensor.add_(1).tolist()) == [8] * 4
    unit.systemctl("start", "shmd")
    assert rank(unit).run(lambda me: me.client.list()) == []
    assert os.stat(unit.address).st_ino == folder  # containers have it mounted


def test_the_watchdog_replaces_a_hung_server_and_a_hung_keeper(unit, rank):
    unit.override("WatchdogSec=5", "LimitCORE=0")
    job = Job(unit, rank, patience=30)  # it must outlast the watchdog and two starts
    unit.replaced_by(lambda: unit.kill_server(signal.SIGSTOP))
    assert "does not respond" in unit.log()
    assert unit.show("NRestarts") == "0"
    job.check()
    unit.replaced_by(lambda: unit.kill_keeper(signal.SIGSTOP))
    assert unit.show("NRestarts") == "1"
    job.finish()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["reload", "crash"])
def test_a_keeper_killed_between_two_servers_loses_nothing(unit, job, ending):
    # SIGTERM is how a reload ends the old server. The new one never gets as far as the journal.
    before_import(unit, "shmd.daemon.server.startup", "os.write(2, b'stuck'), time.sleep(60)")
    unit.kill_server(ending)
    wait_for(lambda: "stuck" in unit.log())
    mend(unit)
    unit.replaced_by(unit.kill_keeper)
    job.finish()


def test_a_server_killed_during_a_restart_loses_nothing(unit, job):
    def restart():
        unit.kill_keeper(signal.SIGSTOP)
        unit.kill_server()
        unit.systemctl("restart", "shmd")  # the keeper wakes to both events at once

    unit.replaced_by(restart)
    job.finish()


def test_an_upgrade_that_cannot_start_discards_nothing(unit, job):
    job.waiter.kill()
    before_import(unit, "shmd.daemon.keeper", "os._exit(3)")
    assert unit.systemctl("restart", "shmd", check=False).returncode
    # More than systemd's default start limit allows.
    wait_for(lambda: int(unit.show("NRestarts")) > 5, timeout=60)
    before_import(unit, "shmd.daemon.server.startup", "os._exit(3)")
    wait_for(lambda: "keeps failing" in unit.show("StatusText"), timeout=60)
    unit.replaced_by(lambda: (mend(unit), unit.systemctl("restart", "shmd")))
    job.check()


def test_thousands_of_segments_survive_near_the_descriptor_limit(unit, rank):
    unit.override("LimitNOFILE=4096")
    unit.config.write_text(unit.config.read_text() + "segments = 3000\n")
    unit.systemctl("start", "shmd")
    holder = rank(unit)

    def create(me):
        me.all = [me.client.acquire(f"t{i}", 1).fill_(i) for i in range(3000)]

    def shared(me):
        for i in range(3000):
            me.client.attach(f"t{i}", timeout=0).add_(1)

    holder.run(create)
    unit.replaced_by(unit.kill_keeper)
    unit.replaced_by(unit.kill_server)

    unit.override("LimitNOFILE=1024")
    assert unit.systemctl("restart", "shmd", check=False).returncode
    assert "If LimitNOFILE was lowered" in unit.log()
    unit.replaced_by(lambda: unit.override("LimitNOFILE=4096"))

    rank(unit).run(shared)
    assert holder.run(lambda me: [t.item() for t in me.all]) == list(range(1, 3001))
    assert "keeps failing" not in unit.log()
