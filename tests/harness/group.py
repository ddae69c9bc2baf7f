import datetime
import os
import tempfile

import torch
import torch.distributed as dist

from tests.harness.rank import Rank


class World:
    """A process group with one rank for each of `daemons`, which may repeat."""

    def __init__(self, daemons, backend="shmd", timeout=30):
        self._folder = tempfile.TemporaryDirectory(prefix="shmd-")
        self.store = os.path.join(self._folder.name, "store")
        self.ranks = []
        try:
            for daemon in daemons:
                self.ranks.append(Rank(daemon.address, env={"GLOO_SOCKET_IFNAME": "lo"}))
            for index, rank in enumerate(self.ranks):
                rank.start(_join, backend, self.store, index, len(daemons), timeout)
            self.results()
        except BaseException:
            self.close()
            raise

    def __getitem__(self, index):
        return self.ranks[index]

    def start(self, function, *args):
        for rank in self.ranks:
            rank.start(function, *args)
        return self

    def results(self):
        return [rank.result() for rank in self.ranks]

    def run(self, function, *args):
        """Each rank runs `function(me, *args)`, where `me` also has `rank` and `size`."""
        return self.start(function, *args).results()

    def close(self):
        for rank in self.ranks:
            rank.close()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def _join(me, backend, store, index, size, timeout):
    torch.set_num_threads(1)
    me.rank, me.size = index, size
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, f"file://{store}", limit, size, index)
