"""Other systems, set up as their users would."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.harness.waiting import wait_for


def mpirun(ranks: int) -> list[str]:
    """Open MPI over shared memory, with any number of ranks."""
    command = [str(Path(sys.executable).with_name("mpirun")), "-n", str(ranks), "--oversubscribe"]
    return [*command, "--allow-run-as-root", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]


@contextlib.contextmanager
def vineyard_client() -> Iterator[object]:
    import vineyard
    from vineyard.deploy.utils import find_vineyardd_path

    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "vineyard.sock")
        flags = [f"--socket={socket}", "--meta=local", "--rpc=false", "--size=4Gi"]
        with subprocess.Popen([find_vineyardd_path(), *flags], stderr=subprocess.DEVNULL) as server:
            try:
                wait_for(socket.exists)
                yield vineyard.connect(str(socket))
            finally:
                server.kill()
