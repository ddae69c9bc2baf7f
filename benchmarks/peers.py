"""Other systems, set up as their users would."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.harness.waiting import wait_for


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
