"""The commands that users are given, read from where they are published."""

import re

import yaml

from tests.harness.programs import ROOT

MANIFESTS = ROOT / "deploy/kubernetes"


def shell_recipe(containing):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/containers.md").read_text(), re.DOTALL)
    (block,) = [block for block in blocks if containing in block]
    return block


def manifest(name):
    """Its objects, by kind."""
    things = yaml.safe_load_all((MANIFESTS / f"{name}.yaml").read_text())
    return {thing["kind"]: thing for thing in things}


def sidecar_pod():
    return manifest("sidecar")["Pod"]
