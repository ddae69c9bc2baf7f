"""Every shipped manifest, as a real kube-apiserver judges it."""

import pytest

from tests.cluster.kubernetes import api_server
from tests.cluster.recipes import MANIFESTS, manifest
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.integration

TEXT = {"type": "string"}


def record(**fields):
    return {"type": "object", "properties": fields}


def array(items):
    return {"type": "array", "items": items}


def pod_monitors():
    """Not the Prometheus Operator's definition, but a small one with the fields that we use."""
    relabeling = record(targetLabel=TEXT, replacement=TEXT, sourceLabels=array(TEXT))
    spec = record(
        selector=record(matchLabels={"type": "object", "additionalProperties": TEXT}),
        podMetricsEndpoints=array(record(port=TEXT, relabelings=array(relabeling))),
    )
    schema = {"openAPIV3Schema": record(spec=spec | {"required": ["selector"]})}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "podmonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": "PodMonitor", "plural": "podmonitors"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """Its namespace `default` is at the `restricted` Pod Security level."""
    with api_server(tmp_path_factory.mktemp("kubernetes")) as api:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        default = {"name": "default", "labels": labels}
        assert api.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": default}) == ""
        assert api.apply(manifest("daemonset")["Namespace"]) == ""
        assert api.apply(pod_monitors()) == ""
        wait_for(lambda: api.call("GET", "/apis/monitoring.coreos.com/v1/podmonitors")[0] == 200)
        yield api


def daemon_pod(namespace):
    """What the DaemonSet's controller would create. Pod Security is enforced only on pods."""
    template = manifest("daemonset")["DaemonSet"]["spec"]["template"]
    metadata = template["metadata"] | {"name": "shmd-node", "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.mark.parametrize("name", sorted(path.stem for path in MANIFESTS.iterdir()))
def test_each_manifest_is_accepted_with_no_warning(api, name):
    things = manifest(name)
    assert {kind: api.apply(thing) for kind, thing in things.items()} == dict.fromkeys(things, "")


def test_the_daemons_pod_is_admitted_in_its_own_namespace_and_not_in_a_restricted_one(api):
    assert api.apply(daemon_pod("shmd")) == ""
    assert "violates PodSecurity" in api.apply(daemon_pod("default"))


def test_a_broken_manifest_is_refused(api):
    def broken(name, kind):
        thing = manifest(name)[kind]
        thing["metadata"]["name"] = "broken"
        return thing, thing["spec"]

    thing, spec = broken("daemonset", "DaemonSet")
    spec["updateStrategies"] = spec.pop("updateStrategy")
    assert "updateStrategies: field not declared" in api.apply(thing)
    thing, spec = broken("daemonset", "DaemonSet")
    del spec["template"]["spec"]["volumes"][0]
    assert "volumeMounts[0].name: Not found" in api.apply(thing)
    thing, spec = broken("podmonitor", "PodMonitor")
    spec["endpoints"] = spec.pop("podMetricsEndpoints")
    assert "endpoints: field not declared" in api.apply(thing)
    for name in ("sidecar", "workload"):
        thing, spec = broken(name, "Pod")
        del spec["securityContext"]["seccompProfile"]
        assert "violates PodSecurity" in api.apply(thing)
