"""The Containerfile's commands, and the DaemonSet's and a workload's containers under runc."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from shmd.daemon.config import parse_size
from tests.cluster.recipes import manifest
from tests.cluster.runc import containers, python
from tests.harness.needs import need_program, need_root
from tests.harness.programs import ROOT
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.integration

WORKER = """
state = client.acquire_array("state", 1, keep=600)
state += 1
print("state", state[0])
sys.stdin.read()
"""
SCRAPE = """
import http.client
metrics = http.client.HTTPConnection("127.0.0.2", int(sys.argv[1]))
metrics.request("GET", "/metrics")
print(metrics.getresponse().read().decode())
"""


@pytest.fixture
def start(tmp_path):
    with containers(tmp_path) as starter:
        yield starter


def test_the_daemonset_serves_pods_reloads_its_config_map_and_is_scraped(start, tmp_path):
    node, workload = manifest("daemonset"), manifest("workload")
    template, config_map = node["DaemonSet"]["spec"]["template"], node["ConfigMap"]
    settings = tmp_path / "settings"
    settings.mkdir()
    (settings / "shmd.toml").write_text(text := config_map["data"]["shmd.toml"])

    def source_of(volume):
        """As a kubelet would find it."""
        if "configMap" in volume:
            assert volume["configMap"]["name"] == config_map["metadata"]["name"]
            return settings
        if claim := volume.get("persistentVolumeClaim"):
            assert claim["claimName"] == workload["PersistentVolumeClaim"]["metadata"]["name"]
            volume = workload["PersistentVolume"]["spec"]
        folder = tmp_path / volume["hostPath"]["path"].lstrip("/")
        if volume["hostPath"]["type"] == "DirectoryOrCreate":
            folder.mkdir(0o755, parents=True, exist_ok=True)
        return folder

    def run(pod, command=None):
        (container,) = pod["containers"]
        sources = {volume["name"]: source_of(volume) for volume in pod["volumes"]}
        mounts = [
            (sources[mount["name"]], mount["mountPath"], mount.get("readOnly"))
            for mount in container["volumeMounts"]
        ]
        user = [pod["securityContext"][key] for key in ("runAsUser", "runAsGroup")]
        return start(command or container["command"], user=user, mounts=mounts)

    (container,) = template["spec"]["containers"]
    daemon = run(template["spec"])
    probe = container["readinessProbe"]["exec"]["command"]
    wait_for(lambda: not daemon.execute(*probe).returncode, "the probe passes", 60)
    capacity = json.loads(daemon.execute(*probe, "--json").stdout)["pools"][0]["capacity"]
    assert parse_size(container["resources"]["requests"]["memory"]).nbytes == capacity + (1 << 30)
    run(workload["Pod"]["spec"], python(WORKER)).wait_for("state 1.0")

    (settings / "shmd.toml").write_text(re.sub(r"(?m)^# (\[|quota)", r"\1", text))
    assert daemon.execute("sh", "-c", "kill -HUP 1").returncode == 0
    wait_for(lambda: daemon.output().count(" serving ") == 2, "it reloads", 60)
    run(workload["Pod"]["spec"], python(WORKER)).wait_for("state 2.0")
    top = daemon.execute("shmd", "top").stdout
    assert re.search(r"4\.0 KiB +4\.0 GiB", top) and "(python, pid 1 on " in top

    monitor = manifest("podmonitor")["PodMonitor"]
    assert monitor["metadata"]["namespace"] == node["DaemonSet"]["metadata"]["namespace"]
    assert monitor["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    port = ports[monitor["spec"]["podMetricsEndpoints"][0]["port"]]
    # In the pod's own network, and not at 127.0.0.1, where the daemon listens by default.
    assert "shmd_user_quota_bytes{" in daemon.execute(*python(SCRAPE), str(port)).stdout


@pytest.mark.timeout(600)
def test_the_containerfile_builds_what_serves_with_nothing_of_the_checkout(start, tmp_path):
    """This machine's Python stands for the base images. It downloads, so it runs only in CI."""
    if not os.environ.get("CI"):
        pytest.skip("downloads packages")
    need_root()
    source, opt, sockets = (tmp_path / name for name in ("src", "opt", "sockets"))
    for folder in (source, opt, sockets):
        folder.mkdir()
    steps = re.findall(r"(?m)^([A-Z]+) (.*)", (ROOT / "deploy/Containerfile").read_text())
    mounts = [(sockets, "/run/shmd", False)]
    for verb, text in steps:
        *origins, target = text.split()
        if verb == "COPY" and origins[0] == "--from=build":
            mounts.append((tmp_path / origins[1].lstrip("/"), target, True))
        elif verb == "COPY":
            for origin in origins:
                copy = shutil.copytree if (ROOT / origin).is_dir() else shutil.copy
                copy(ROOT / origin, source / target)
        elif verb == "RUN":
            script = f'python() {{ {sys._base_executable} "$@"; }}; mount --bind {opt} /opt; {text}'
            command = [need_program("unshare"), "--mount", "sh", "-ec", script]
            subprocess.run(command, cwd=source, check=True, timeout=500)
    last = dict(steps)
    path = last["ENV"].removeprefix("PATH=").replace("$PATH", "/usr/bin:/bin")
    daemon = start(json.loads(last["CMD"]), user=(0, 0), mounts=mounts, path=path)
    daemon.wait_for(f"metrics on 0.0.0.0:{last['EXPOSE']}")
    assert not list(opt.glob("shmd/lib/*/site-packages/torch*"))
    assert (
        start(python(WORKER), user=(1000, 1000), mounts=mounts, path=path).finish() == "state 1.0\n"
    )
    assert "/default/state" in daemon.execute("shmd", "ls").stdout
