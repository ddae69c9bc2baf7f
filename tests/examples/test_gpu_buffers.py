import re
import sys

import pytest

from tests.harness.programs import EXAMPLES, run

pytestmark = pytest.mark.integration

COMMAND = [sys.executable, EXAMPLES / "gpu_buffers.py"]


def filled(devices):
    blocks = [[rank + 1.0] for rank in range(len(devices))]
    return [f"buffer/{index} on {device}: {blocks}" for index, device in enumerate(devices)]


@pytest.mark.cuda
@pytest.mark.whole_gpu
def test_every_worker_fills_every_buffer_and_no_process_has_two_contexts(gpus):
    devices = [pool.device for pool in gpus.pools()]
    gpus.need_peers(len(devices))
    output = run(COMMAND, gpus.program_env)
    assert output.splitlines()[: len(devices)] == filled(devices)
    contexts = re.findall(r"(cuda:\d+): pid \d+", output)
    assert sorted(contexts) == sorted(["cuda:0", *devices])  # the parent's, and each worker's
    gpus.daemon.wait_until_empty()


def test_with_no_gpu_it_uses_the_cpu(daemon):
    output = run(COMMAND, {**daemon.env, "CUDA_VISIBLE_DEVICES": ""})
    assert output.splitlines() == filled(["cpu", "cpu"])
    daemon.wait_until_empty()
