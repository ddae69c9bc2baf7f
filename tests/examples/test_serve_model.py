import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.harness.needs import need
from tests.harness.programs import EXAMPLES
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.integration

MODEL = "distilbert/distilgpt2"


def private_logits():
    transformers = pytest.importorskip("transformers")

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)("Shared memory", return_tensors="pt")
    with torch.inference_mode():
        return model(**tokens).logits[0, -1], sum(p.nbytes for p in model.parameters())


@pytest.mark.timeout(600)  # the first run downloads the model
def test_four_workers_serve_one_copy_with_a_private_models_logits(node, tmp_path):
    pytest.importorskip("gunicorn")
    try:
        expected, size = private_logits()
    except OSError as error:
        need(False, f"{MODEL} from Hugging Face: {error}")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    replies = {}

    def ask(_):
        url = f"http://127.0.0.1:{port}/?prompt=Shared+memory&logits=1"
        with opener.open(url, timeout=100) as reply:
            return json.load(reply)

    def all_have_answered():
        with ThreadPoolExecutor(4) as pool:
            replies.update((reply["worker"], reply) for reply in pool.map(ask, range(4)))
        return len(replies) == 4

    with socket.create_server(("127.0.0.1", 0)) as listener, open(tmp_path / "log", "w") as log:
        port = listener.getsockname()[1]
        command = [sys.executable, "-m", "gunicorn", "--workers=4", "--timeout=300"]
        command += [f"--bind=fd://{listener.fileno()}", "--log-level=warning"]
        command += ["--no-control-socket", f"--chdir={EXAMPLES}", "serve_model:app"]
        env = {**node.env, "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        env["HF_HUB_OFFLINE"] = "1"  # it is in the cache by now, and a retry would be logged
        server = subprocess.Popen(command, env=env, pass_fds=[listener.fileno()], stderr=log)
    try:
        # Requests would take the cores from the workers that are still starting.
        wait_for(lambda: node.daemon.metric("shmd_clients") == 4 or time.sleep(0.2), timeout=200)
        wait_for(all_have_answered, timeout=100)
        (copy,) = node.daemon.client().list()
        assert (copy.device == "cpu") == (node.env["CUDA_VISIBLE_DEVICES"] == "")
        assert copy.holders == sorted(replies)
        assert size < node.daemon.used() < 1.01 * size
    finally:
        server.terminate()
        server.wait(60)
    for reply in replies.values():
        # Not bit for bit: this process may sum with more threads.
        torch.testing.assert_close(torch.tensor(reply["logits"]), expected, rtol=1e-5, atol=1e-4)
        assert reply["private_bytes"] == 0
    # On a slow machine, workers say whom they are waiting for.
    assert re.sub(r".*: waited .* to fill it\n", "", (tmp_path / "log").read_text()) == ""
    node.daemon.wait_until_empty()
    node.check_contexts([0], [0], [0], [0])
