import pytest
import torch
import torch.distributed.checkpoint as dcp

import shmd
from tests.harness.gpu import fill_slowly

pytestmark = [pytest.mark.cuda, pytest.mark.stand_in]

LENGTH = 4 << 20


@pytest.mark.parametrize("cause", ["ROCm", "the driver refuses"])
def test_a_gpus_tensors_are_saved_where_shmd_cannot_pin(gpus, tmp_path, cause):
    def job(me):
        state = {"x": torch.empty(LENGTH, dtype=torch.uint8, device="cuda")}
        if cause == "ROCm":
            torch.version.cuda = None
        checkpoints = shmd.Checkpoints(tmp_path)
        fill_slowly(state["x"], 3)
        checkpoints.save(1, state)
        checkpoints.wait()
        state["x"].zero_()
        return checkpoints.load(state), state["x"].cpu().unique().tolist()

    assert gpus.rank(STAND_IN_PINNABLE_MIB="2").run(job) == (1, [3])
    state = {"x": torch.zeros(LENGTH, dtype=torch.uint8)}
    dcp.load(state, checkpoint_id=tmp_path / "step-1")
    assert state["x"].unique().tolist() == [3]
