import collections
import os
from pathlib import Path

import pytest


class Node:
    """An example uses GPUs if it finds any. It finds two with `gpus`, and none without."""

    def __init__(self, start_daemon, gpus=None):
        self._gpus = gpus
        self.start_daemon = gpus.start_daemon if gpus else start_daemon
        self.daemon = self.start_daemon()
        self.env = {**self.daemon.env, **(gpus.env if gpus else {"CUDA_VISIBLE_DEVICES": ""})}

    def check_contexts(self, *expected):
        """For each process that ever had a context, its GPUs. Only the stand-in keeps a log."""
        if self._gpus and not self._gpus.is_real:
            log = Path(self._gpus.env["STAND_IN_FOLDER"], "contexts.log").read_text()
            made = collections.defaultdict(list)
            for pid, gpu in map(str.split, log.splitlines()):
                made[pid].append(int(gpu))
            assert sorted(made.values()) == list(expected)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def node(request, start_daemon):
    if request.param == "cpu":
        return Node(start_daemon)
    gpus = request.getfixturevalue("gpus")
    first_two = ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2])
    gpus.env |= {"STAND_IN_MIB": "1024", "CUDA_VISIBLE_DEVICES": first_two}
    return Node(start_daemon, gpus)
