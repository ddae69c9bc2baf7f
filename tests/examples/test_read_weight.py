import subprocess

import pytest
import torch
from safetensors.torch import save

from tests.harness.needs import need_program
from tests.harness.programs import EXAMPLES, run
from tests.harness.weights import snapshot

pytestmark = pytest.mark.integration


def test_c_prints_a_named_weight(daemon, tmp_path):
    program, strict = tmp_path / "read_weight", ("-Wall", "-Wextra", "-Werror")
    run([need_program("cc"), *strict, "-o", program, EXAMPLES / "read_weight.c"], daemon.env)
    first = {"a.w": torch.arange(12.0).view(3, 4) / 2, "steps": torch.tensor(258)}
    folder, (_, last) = snapshot(tmp_path, first, {"w": torch.zeros(1)})
    client = daemon.client()
    for dtype, code in ((None, "F32"), ("bfloat16", "BF16")):
        last.write_bytes(save({"w": torch.zeros(1)}))
        older = client.weights(folder, dtype=dtype)
        last.write_bytes(save({"w": torch.tensor([-1.5])}))
        client.weights(folder, dtype=dtype, keep=60)
        info, _ = client.list()

        def read(tensor, info=info):
            command = [program, daemon.address, info.name, tensor, info.version]
            done = subprocess.run(command, capture_output=True, text=True, timeout=30)
            return done.stdout + done.stderr

        assert read("a.w") == f"a.w {code} [3,4]: 0 0.5 1 1.5 2 2.5 3 3.5\n"
        assert read("w") == f"w {code} [1]: -1.5\n"
        assert read("steps") == "steps I64 []: 02 01 00 00 00 00 00 00\n"
        assert "no tensor absent" in read("absent")
        client.remove(info.name)
        assert "is not loaded" in read("w")
        del older
        daemon.wait_until_empty()
    assert "crashed" not in daemon.log()
