"""`shmd install` from the wheel alone, on a throwaway node whose init is a real systemd."""

import json
import os
import re
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.deploy.systemd import REPOSITORY, SHIPPED, booted, run, scratch_folder
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.integration

NAMESPACES = ("--pid", "--fork", "--net", "--ipc", "--uts")
SHMD = "/opt/shmd/bin/shmd"
FILES = "/etc/systemd/system/shmd*.service /etc/sysusers.d/shmd.conf /usr/local/bin/shmd /run/shmd"


@pytest.fixture(scope="module")
def node():
    """Runs shell commands there. The wheel is installed in /opt/shmd, and the checkout absent."""
    with scratch_folder() as scratch:
        arguments = (sys.base_prefix, sysconfig.get_path("purelib"))
        with booted("system-systemd.sh", NAMESPACES, scratch, *arguments) as unshare:
            wait_for((scratch / "run/systemd/private").exists, "systemd listens")
            init = Path(f"/proc/{unshare.pid}/task/{unshare.pid}/children").read_text().strip()

            def shell(script, check=True):
                environment = ("env", "-i", "PATH=/usr/local/bin:/usr/bin:/usr/sbin:/bin")
                enter = ("nsenter", f"--target={init}", "--all", *environment)
                return run(*enter, "sh", "-ec", script, check=check)

            build = ("-m", "build", "--wheel", "--no-isolation", "--outdir", scratch / "run")
            run(sys.executable, *build, REPOSITORY)
            shell(
                "mkdir -m 700 /closed\n"
                f"{sys.base_prefix}/bin/python3 -m venv --without-pip /opt/shmd\n"
                "cd /opt/shmd/lib/*/site-packages; echo /opt/packages > dependencies.pth\n"
                "/opt/shmd/bin/python -m pip install --no-deps --no-index -I /run/*.whl"
            )
            shell.address = str(scratch / "run/shmd")
            yield shell


def present(node, paths):
    return node(f"ls -d {paths}", check=False).stdout.split()


@pytest.mark.parametrize(
    ("folder", "problem"), [("/closed", "Permission denied"), ("/tmp", "cannot see /tmp/env")]
)
def test_a_python_that_the_service_cannot_run_is_refused(node, folder, problem):
    done = node(f"cp -a /opt/shmd {folder}/env; {folder}/env/bin/python -m shmd install", False)
    assert done.returncode == 1
    assert problem in done.stderr
    assert "-m venv /opt/shmd" in done.stderr
    assert present(node, f"{FILES} /etc/shmd") == []


def test_only_root_may_install(node):
    done = node(f"setpriv --reuid=1234 {SHMD} install", check=False)
    assert (done.returncode, "only root" in done.stderr) == (1, True)


def test_install_upgrade_and_uninstall(node, rank):
    assert "shmd is running" in node(f"umask 077; {SHMD} install").stdout
    assert node("systemctl is-enabled shmd").stdout == "enabled\n"
    status = node(f"cat /proc/{json.loads(node('shmd status --json').stdout)['pid']}/status").stdout
    assert f"Uid:\t{node('id -u shmd').stdout.strip()}\t" in status
    for sign_of_the_sandbox in ("CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"):
        assert sign_of_the_sandbox in status

    def create(me):
        me.tensor = me.client.acquire("x", 2, init=lambda t: t.fill_(5), keep="forever")

    rank(node).run(create)
    scrape = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:9847').read())"
    assert 'user="root"} 4096' in node(f'/opt/shmd/bin/python -c "{scrape}"').stdout
    assert "/etc/shmd/shmd.toml is valid" in node("shmd doctor").stdout

    node("echo 'colour = 1' >> /etc/shmd/shmd.toml")
    assert "unknown key 'limits.colour'" in node("shmd install", check=False).stderr
    assert "fail  settings" in node("shmd doctor", check=False).stdout
    node('sed -i \'s/colour/waiters/; s/^capacity = "50%"/capacity = "1g"/\' /etc/shmd/shmd.toml')
    node("shmd install && systemctl reload shmd")
    assert json.loads(node("shmd status --json").stdout)["pools"][0]["capacity"] == 1 << 30
    assert rank(node).run(lambda me: me.client.attach("x", timeout=0).tolist()) == [5, 5]

    assert "--force" in node("shmd uninstall", check=False).stderr
    node("systemctl kill --signal=STOP shmd")
    assert "does not answer, and may" in node("shmd uninstall", check=False).stderr
    node("systemctl kill --signal=CONT shmd")
    assert "/x" in node("shmd ls").stdout
    assert "was edited, so it stays" in node("shmd uninstall --force").stdout
    assert present(node, f"{FILES} /etc/systemd/system/*/shmd* /etc/shmd/*") == [
        "/etc/shmd/shmd.toml"
    ]
    assert node("systemctl is-active shmd", check=False).stdout == "inactive\n"

    node(f"rm -r /etc/shmd; {SHMD} install; shmd uninstall")
    assert present(node, f"{FILES} /etc/shmd") == []
    node(f"{SHMD} install; systemctl stop shmd; shmd uninstall")
    assert present(node, f"{FILES} /etc/shmd") == []
    assert "not installed" in node(f"{SHMD} uninstall", check=False).stderr


def test_the_list_is_preloaded_whenever_the_daemon_starts(node, rank):
    def finished(state):
        show = "systemctl show --value --property=ActiveState,Job shmd-preload"
        wait_for(lambda: node(show).stdout.split() == [state], timeout=120)
        return [info["kind"] for info in json.loads(node("shmd ls --json").stdout)]

    def hold(me):
        me.weights = me.client.weights(path, dtype="bfloat16")
        return me.weights["w"].tolist(), me.client.list()

    save_file({"w": torch.ones(2)}, path := Path(node.address).parent / "my model.safetensors")
    os.chown(path, 1234, 1234)
    path.chmod(0o600)
    node(
        "cd /etc/systemd/system; mkdir -p service.d\n"
        "printf '[Service]\\nStandardOutput=append:/run/log\\n' > service.d/log.conf\n"
        f"{SHMD} install"
    )
    assert finished("inactive") == []
    line = f"/absent\n'/run/{path.name}' --dtype bfloat16 --public"
    node(f'echo "{line}" > /etc/shmd/preload.list; systemctl stop shmd')
    node("systemctl start multi-user.target")
    assert finished("failed") == ["weights"], node("cat /run/log").stdout
    assert "line 1: cannot read /absent" in node("cat /run/log").stdout
    assert rank(node, uid=1234).run(hold) == ([1, 1], [])
    node("shmd uninstall --force")
    assert present(node, f"{FILES} /etc/systemd/system/*/shmd*") == []
    node("rm -r /etc/shmd/preload.list /etc/systemd/system/service.d")


def test_the_units_privileged_step_may_make_the_drivers_device_nodes(node):
    """The class `misc`, whose major number is 10, takes the place of NVIDIA's."""
    policy = "".join(re.findall(r"(?m)^Device.*\n", (SHIPPED / "shmd.service").read_text()))
    node(
        "cat > /etc/systemd/system/mknod@.service <<'END'\n[Service]\nType=oneshot\n"
        f"{policy.replace('nvidia', 'misc')}ExecStart=+mknod /tmp/node-%i c %i 99\nEND"
    )
    assert node("systemctl start mknod@4", check=False).returncode
    node("systemctl start mknod@10")


@pytest.fixture
def gpu_node(node):
    """NVIDIA's driver seems loaded. The test fails if systemd has reloaded its units."""
    bystander = "/etc/systemd/system/bystander.service"
    node(
        "mount -t tmpfs driver /proc/driver; mkdir /proc/driver/nvidia\n"
        f"printf '[Service]\\nExecStart=sleep infinity\\n' > {bystander}\n"
        f"systemctl start bystander; echo Nice=1 >> {bystander}"
    )
    yield node
    nice = node("systemctl show --value --property=Nice bystander").stdout
    node(f"umount /proc/driver; systemctl stop bystander; rm {bystander}")
    assert nice == "0\n"


def test_on_a_node_with_gpus_systemd_is_never_reloaded(gpu_node):
    node, main_pid = gpu_node, "systemctl show --value --property=MainPID shmd"
    for _ in range(2):
        assert "daemon-reload" not in node(f"{SHMD} install").stdout
    assert node("systemctl is-enabled shmd; systemctl is-active shmd").stdout == "enabled\nactive\n"

    before = node(main_pid).stdout
    node("echo '# An earlier release.' >> /etc/systemd/system/shmd.service")
    for _ in range(2):
        assert "run `systemctl daemon-reload" in node("shmd install").stdout
    assert node(main_pid).stdout not in (before, "0\n")

    before = node(main_pid).stdout
    moved = node("cp -a /opt/shmd /opt/moved; /opt/moved/bin/python -m shmd install", check=False)
    assert (moved.returncode, "another Python" in moved.stderr) == (1, True)
    assert node(main_pid).stdout == before

    node("shmd uninstall")
    assert present(node, f"{FILES} /etc/systemd/system/*/shmd*") == []
    assert node("systemctl is-active shmd", check=False).stdout == "inactive\n"
