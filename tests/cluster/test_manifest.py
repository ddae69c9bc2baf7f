"""What a cluster makes of the sidecar's manifest. test_runc.py runs its containers."""

import contextlib

import numpy as np
import pytest

from shmd.daemon.config import parse_size
from tests.cluster.recipes import sidecar_pod
from tests.harness.cgroup import enter, memory_cgroup, oom_kills

MIB = 1 << 20
# The volumes that the `restricted` Pod Security level allows.
ALLOWED_VOLUMES = {
    *("configMap", "csi", "downwardAPI", "emptyDir"),
    *("ephemeral", "persistentVolumeClaim", "projected", "secret"),
}


@pytest.fixture
def pod():
    return sidecar_pod()["spec"]


def test_it_meets_the_restricted_pod_security_level_with_one_uid(pod):
    assert not {"hostNetwork", "hostPID", "hostIPC"} & pod.keys()
    assert all(volume.keys() - {"name"} <= ALLOWED_VOLUMES for volume in pod["volumes"])
    uids = set()
    for container in (*pod["initContainers"], *pod["containers"]):
        own = container.get("securityContext", {})
        # These two cannot be given for the pod as a whole.
        assert own.get("allowPrivilegeEscalation") is False
        assert own.get("capabilities") == {"drop": ["ALL"]}
        context = pod["securityContext"] | own
        assert not {"privileged", "procMount", "seLinuxOptions", "sysctls"} & context.keys()
        assert context.get("seccompProfile") == {"type": "RuntimeDefault"}
        assert context["runAsNonRoot"]
        assert not any("hostPort" in port for port in container.get("ports", ()))
        uids.add(context["runAsUser"])
    assert len(uids) == 1 and 0 not in uids


def test_a_restarted_trainer_has_its_whole_limit_beside_a_pool_of_kept_pages(
    pod, start_daemon, rank
):
    def scaled(size):
        return parse_size(size).of(0) // 256

    def limit_of(container):
        return scaled(container["resources"]["limits"]["memory"] + "B")

    @contextlib.contextmanager
    def run_trainer():
        with (
            memory_cgroup(limit_of(trainer), parent=whole_pod) as cgroup,
            contextlib.closing(rank(daemon)) as process,
        ):
            enter(cgroup, process.pid)
            yield process
            assert oom_kills(cgroup) == 0

    def keep_a_full_pool(me):
        me.client.acquire_array("kept", capacity, "uint8", keep=600).fill(1)

    def use_own_limit(me, nbytes):
        return np.ones(nbytes, np.uint8).all() and me.client.attach_array("kept").all()

    (sidecar,), (trainer,) = pod["initContainers"], pod["containers"]
    capacity = scaled(sidecar["command"][sidecar["command"].index("--capacity") + 1])
    daemon = start_daemon("--capacity", str(capacity))
    # The kubelet gives a pod the sum of its containers' limits.
    with memory_cgroup(limit_of(sidecar) + limit_of(trainer)) as whole_pod:
        with run_trainer() as first:
            first.run(keep_a_full_pool)
        with run_trainer() as second:
            assert second.run(use_own_limit, limit_of(trainer) - 32 * MIB)
