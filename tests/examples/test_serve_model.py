import contextlib
import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch

from tests.harness.memory import memory_of
from tests.harness.needs import need
from tests.harness.programs import EXAMPLES
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.integration

MODEL = "distilbert/distilgpt2"
WORKERS = 4
# The example as it would be without shmd: every worker builds a model of its own.
PLAIN = """
import shmd

class Plain:
    def load(self, name, build, device, **options):
        return build().to(device)

shmd.Client = Plain
from serve_model import app
"""

# By the pid of the worker that gave each.
Replies = dict[int, dict[str, Any]]


def download_and_measure() -> int:
    transformers = pytest.importorskip("transformers")

    transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    return sum(parameter.nbytes for parameter in model.parameters())


@contextlib.contextmanager
def serving(module: str, env: dict[str, str], folder: Path) -> Iterator[Replies]:
    """Runs gunicorn, and yields once every worker has answered."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    replies: Replies = {}
    log = folder / f"{module}.log"

    def ask(_: int) -> dict[str, Any]:
        url = f"http://127.0.0.1:{port}/?prompt=Shared+memory&logits=1"
        with opener.open(url, timeout=100) as reply:
            return json.load(reply)

    def all_have_started() -> bool:
        time.sleep(0.2)
        assert server.poll() is None, log.read_text()
        return len(list(folder.glob(f"started-{server.pid}-*"))) == WORKERS

    def all_have_answered() -> bool:
        with ThreadPoolExecutor(WORKERS) as pool:
            replies.update((reply["worker"], reply) for reply in pool.map(ask, range(WORKERS)))
        return len(replies) == WORKERS

    (settings := folder / "settings.py").write_text(
        "def post_worker_init(worker):\n"
        f"    open(f'{folder}/started-{{worker.ppid}}-{{worker.pid}}', 'w').close()\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as errors:
        port = listener.getsockname()[1]
        command = [sys.executable, "-m", "gunicorn", f"--workers={WORKERS}", "--timeout=300"]
        command += [f"--bind=fd://{listener.fileno()}", "--log-level=warning"]
        command += [f"--config={settings}", f"--pythonpath={folder}"]
        command += ["--no-control-socket", f"--chdir={EXAMPLES}", f"{module}:app"]
        env = {**env, "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        env["HF_HUB_OFFLINE"] = "1"  # it is in the cache by now, and a retry would be logged
        server = subprocess.Popen(command, env=env, pass_fds=[listener.fileno()], stderr=errors)
    try:
        # Requests would take the cores from the workers that are still starting.
        wait_for(all_have_started, timeout=200)
        wait_for(all_have_answered, timeout=100)
        yield replies
    finally:
        server.terminate()
        server.wait(60)
    # On a slow machine, workers say whom they are waiting for.
    assert re.sub(r".*: waited .* to fill it\n", "", log.read_text()) == ""


def host_memory(replies: Replies) -> int:
    """The workers' PSS, without files, whose share depends on what else is running."""
    sizes = [memory_of(worker) for worker in replies]
    return sum(size["Pss_Anon"] + size["Pss_Shmem"] for size in sizes)


@pytest.mark.timeout(900)  # the first run downloads the model
def test_four_workers_give_the_plain_codes_logits_from_one_copy_in_place_of_four(node, tmp_path):
    pytest.importorskip("gunicorn")
    try:
        size = download_and_measure()
    except OSError as error:
        need(False, f"{MODEL} from Hugging Face: {error}")
    on_cpu, client = node.env["CUDA_VISIBLE_DEVICES"] == "", node.daemon.client()
    (tmp_path / "plain.py").write_text(PLAIN)
    with serving("plain", node.env, tmp_path) as plain:
        plain_memory = host_memory(plain)
        assert node.daemon.used() == 0
    with serving("serve_model", node.env, tmp_path) as shared:
        saved = plain_memory - host_memory(shared)
        (copy,) = client.list()
        assert (copy.device == "cpu") == on_cpu
        assert copy.holders == sorted(shared)
        assert size < node.daemon.used() < size + (3 << 20)  # a GPU rounds up to 2 MiB

    for ours, theirs in zip(shared.values(), plain.values(), strict=True):
        assert ours["logits"] == theirs["logits"]
        assert ours["private_bytes"] == 0
        assert theirs["private_bytes"] >= size
    if on_cpu:
        # Three copies, less the freed heap that the worker which built the model keeps.
        assert saved > 2.5 * size

    # The copy waits for a restarted server.
    wait_for(lambda: not client.list()[0].holders)
    client.remove(copy.name)
    node.daemon.wait_until_empty()
    node.check_contexts(*[[0]] * 2 * WORKERS)
