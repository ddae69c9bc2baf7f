"""The commands that users are given, read from where they are published."""

import re

import yaml

from tests.harness.programs import ROOT


def shell_recipe(containing):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/containers.md").read_text(), re.DOTALL)
    (block,) = [block for block in blocks if containing in block]
    return block


def sidecar_pod():
    return yaml.safe_load((ROOT / "deploy/kubernetes/sidecar.yaml").read_text())
