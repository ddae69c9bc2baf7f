import argparse
import subprocess

import kubernetes_validate
import pytest

from shmd.daemon.config import parse_size
from tests.cluster.recipes import shell_recipe, sidecar_pod
from tests.cluster.runc import containers, python
from tests.harness.waiting import wait_for

USER = 54321


@pytest.fixture
def start(tmp_path):
    with containers(tmp_path) as starter:
        yield starter


def docker_options(node_folder):
    """What the recipe asks of Docker when USER types it, with the daemon in `node_folder`."""
    stubs = f'docker() {{ printf "%s\\n" "$@"; }}; id() {{ echo {USER}; }}\n'
    typed = subprocess.check_output(["bash", "-c", stubs + shell_recipe("docker run")], text=True)
    parser = argparse.ArgumentParser()
    for argument in ("--user", "-v", "verb", "image"):
        parser.add_argument(argument)
    given = parser.parse_args(typed.splitlines())
    source, destination, mode = given.v.split(":")
    mount = {"/run/shmd": node_folder}[source], destination, mode == "ro"
    return {"user": list(map(int, given.user.split(":"))), "mounts": [mount]}


@pytest.mark.integration
def test_the_docker_recipe_shares_with_its_user_and_a_kill_leaves_nothing(daemon, rank, start):
    outside = rank(uid=USER)
    outside.run(lambda me: me.client.acquire_array("/outside", 1, keep=600).fill(2))
    daemon.client().acquire_array("/roots", 1, keep=600)
    program = """
mine = client.acquire_array("/inside", 16 << 20, "uint8", init=lambda a: a.fill(1))
print(os.getpid(), client.attach_array("/outside")[0], *(s.name for s in client.list()))
print("writable", os.access("/run/shmd", os.W_OK))
print("later", client.attach_array("/later")[0])
try:
    client.acquire_array("/too much", 1 << 30, "uint8")
except shmd.OutOfMemory as error:
    print(error)
sys.stdin.read()
"""
    container = start(python(program), memory=512 << 20, **docker_options(daemon.address))
    container.wait_for("1 2.0 /inside /outside\nwritable False\n")
    assert outside.run(lambda me: me.client.attach_array("/inside").all())
    daemon.replace_server()
    outside.run(lambda me: me.client.acquire_array("/later", 1, init=lambda a: a.fill(3), keep=600))
    container.wait_for("later 3.0\n")
    container.wait_for("of 512.0 MiB free")
    container.kill()
    wait_for(lambda: daemon.status().segments == 3, "only what is kept remains")


@pytest.mark.integration
def test_with_nothing_mounted_a_container_starts_a_daemon_of_its_own(start):
    program = "x = client.acquire_array('x', 1); x += 1; print(client.address, x); sys.stdin.read()"
    one = start(python(program), user=(USER, USER))
    one.wait_for(f"@shmd-{USER} [1.]")
    assert start(python(program), user=(USER, USER)).finish() == f"@shmd-{USER} [1.]\n"
    assert one.execute(*python(program)).stdout == f"@shmd-{USER} [2.]\n"


@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_the_manifest_fits_the_kubernetes_schema(version):
    pod = sidecar_pod()
    assert kubernetes_validate.validate(pod, version, strict=True) == version
    pod["spec"]["initContainers"][0]["restartPolicies"] = "Always"
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pod, version, strict=True)


TRAINER = """
import numpy as np
channel = client.channel("weights", keep=600)
# A restarted trainer repeats its last step.
channel.publish({"w": np.full(4, int(sys.argv[1]))}, version=10)
state = client.acquire_array("state", 1, keep=600)
state += 1
print("state", state[0])
sys.stdin.read()
"""


@pytest.mark.integration
def test_the_sidecar_serves_a_restarted_trainer_and_its_own_restart_is_told(start, tmp_path):
    spec = sidecar_pod()["spec"]
    (sidecar,), (trainer,) = spec["initContainers"], spec["containers"]
    user = [spec["securityContext"][key] for key in ("runAsUser", "runAsGroup")]
    for volume in spec["volumes"]:
        assert volume["emptyDir"] == {}
        (tmp_path / volume["name"]).mkdir()
        (tmp_path / volume["name"]).chmod(0o777)
    pod = start(["sleep", "600"], user=user)

    def run(container, command):
        mounts = [
            (tmp_path / mount["name"], mount["mountPath"], mount.get("readOnly"))
            for mount in container["volumeMounts"]
        ]
        memory = parse_size(container["resources"]["limits"]["memory"] + "B").of(0)
        return start(command, user=user, mounts=mounts, memory=memory, pod=pod)

    def run_sidecar():
        daemon = run(sidecar, sidecar["command"])
        probe = sidecar["startupProbe"]["exec"]["command"]
        wait_for(lambda: not daemon.execute(*probe).returncode, "the probe passes", 60)
        return daemon

    daemon = run_sidecar()
    first = run(trainer, [*python(TRAINER), "1"])
    first.wait_for("state 1.0")
    first.kill()
    second = run(trainer, [*python(TRAINER), "2"])
    second.wait_for("state 2.0")
    reader = f"""
import http.client
print(client.pools()[0].capacity >> 30, client.channel("weights").latest()[1]["w"])
metrics = http.client.HTTPConnection("127.0.0.1", {sidecar["ports"][0]["containerPort"]})
metrics.request("GET", "/metrics")
print(b"shmd_" in metrics.getresponse().read())
"""
    read = second.execute(*python(reader))
    assert (read.stdout, read.stderr) == ("32 [2 2 2 2]\nTrue\n", "")

    daemon.kill()
    run_sidecar()
    late = second.execute(*python("print(client.acquire_array('state', 1))"))
    assert (late.returncode, late.stdout) == (1, "")
    assert 'has gone, and "/default/state" is still held by pid 1 (' in late.stderr
    second.kill()
    run(trainer, [*python(TRAINER), "3"]).wait_for("state 1.0")
