"""`save(overlap=True)` must store the state as it was at the call, or nothing."""

import copy
import gc
import os
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import DTensor, Shard

import shmd
from shmd_client.checkpoints import background, image
from tests.harness import training
from tests.harness.gpu import fill_slowly
from tests.harness.group import World
from tests.harness.programs import run
from tests.harness.states import Holder, described
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore")
LARGE = 1 << 16


def hold_up_copies(set_attribute=setattr):
    """No copy begins before somebody waits for it, so each test is the worst case."""
    write = image.Image.write

    def late(self, mapping):
        if self.check and threading.current_thread() is not threading.main_thread():
            wait_for(lambda: background.waiting)
        write(self, mapping)

    set_attribute(image.Image, "write", late)


@pytest.fixture
def checkpoints(client, folder, monkeypatch):
    hold_up_copies(monkeypatch.setattr)
    return shmd.Checkpoints(folder, client=client)


def saved_by(checkpoints, step):
    live = {"state": Holder()}
    assert checkpoints.load(live) == step
    return described(live["state"].state)


@pytest.mark.parametrize(
    "way", ["plain", "foreach", "fused", "closure", "in backward", "scaler", "compiled"]
)
def test_an_optimizers_step_waits_for_the_copy(checkpoints, way):
    model, options = nn.Linear(256, 256), {way: True} if way in ("foreach", "fused") else {}
    optimizer = (torch.optim.LBFGS if way == "closure" else torch.optim.AdamW)(
        model.parameters(), **options
    )
    scaler = torch.amp.GradScaler("cpu", enabled=way == "scaler")
    if way == "in backward":
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})

    def closure():
        optimizer.zero_grad()
        scaler.scale(loss := model(torch.rand(256)).square().mean()).backward()
        return loss

    def step():
        scaler.step(optimizer)

    step = torch.compile(step, backend="aot_eager") if way == "compiled" else step
    for number in range(4):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        expected = described(state)
        if number > 1:  # by now it has been compiled
            checkpoints.save(number, {"state": Holder(state)}, persist=False, overlap=True)
        if way == "closure":
            optimizer.step(closure)
        else:
            closure()
            step() if way != "in backward" else None
            scaler.update()
        assert number < 2 or saved_by(checkpoints, number) == expected
        assert number or described(state) != expected


def test_a_save_from_an_optimizers_closure_is_complete_before_the_update(checkpoints):
    weight = nn.Parameter(torch.zeros(LARGE))
    weight.grad, state = torch.ones(LARGE), {"state": Holder([weight])}
    expected = described([weight])
    torch.optim.SGD([weight]).step(lambda: checkpoints.save(1, state, overlap=True))
    assert saved_by(checkpoints, 1) == expected != described([weight])


@pytest.mark.parametrize("as_tensors", [False, True])
def test_what_changes_unnoticed_is_saved_as_it_was(checkpoints, as_tensors):
    model = nn.Sequential(nn.Embedding(2, LARGE, max_norm=1), nn.BatchNorm1d(LARGE))
    with torch.inference_mode():
        inferred = torch.zeros(LARGE)
    array, small, rebound = np.zeros(LARGE), torch.zeros(3), nn.Parameter(torch.zeros(LARGE))
    others = [array, torch.from_numpy(wrapped := np.zeros(LARGE)), inferred, small, rebound]
    expected = described(copy.deepcopy([dict(model.state_dict()), others]))
    state = {"model": dict(model.state_dict()) if as_tensors else model, "others": others}
    checkpoints.save(1, state, persist=False, overlap=True)
    model(torch.arange(2))
    with torch.inference_mode():
        for value in (array, wrapped, inferred, small):
            value += 1
    rebound.data = torch.ones(LARGE)
    checkpoints.load(live := {"model": Holder(), "others": None})
    assert described([dict(live["model"].state), live["others"]]) == expected


def test_a_change_drops_the_step_and_the_next_call_raises(checkpoints, folder):
    state = {"x": (x := torch.zeros(2 * LARGE))[:LARGE], "y": torch.zeros(LARGE)}
    checkpoints.save(1, state, overlap=True)
    assert checkpoints.steps() == [1]
    for step in (2, 1):
        checkpoints.save(step, state, overlap=True)
        x.add_(1)
        torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
        with pytest.raises(shmd.CheckpointError, match='"x" changed'):
            checkpoints.wait()
        checkpoints.wait()
        assert checkpoints.steps() == checkpoints.steps(on_disk=True) == [1]
    assert checkpoints.load(state) == 1 and not state["x"].any()
    with pytest.raises(shmd.InvalidRequest, match="cannot be saved"):
        checkpoints.save(3, {"x": lambda: 0}, overlap=True)
    checkpoints.save(3, state, overlap=True)
    checkpoints.wait()
    dcp.load(live := {"y": torch.ones(LARGE)}, checkpoint_id=folder / "step-3")
    assert not live["y"].any()


def test_what_frees_memory_or_gets_around_the_counter_waits_for_the_copy(checkpoints):
    for free in (
        lambda x: x.data[77].zero_(),
        lambda x: x.detach().numpy()[77:78].fill(0),
        lambda x: np.asarray(x)[77:78].fill(0),
        lambda x: torch.from_dlpack(x)[77].zero_(),
        lambda x: ForkingPickler.loads(ForkingPickler.dumps(x)).zero_(),
        lambda x: x.resize_as_(torch.empty(64 * LARGE)),
        lambda x: x.resize_(64 * LARGE),
        lambda x: x.untyped_storage().resize_(0),
        torch.Tensor.share_memory_,
    ):
        checkpoints.save(1, {"state": Holder(x := torch.ones(LARGE))}, persist=False, overlap=True)
        free(x)
        assert saved_by(checkpoints, 1) == described(torch.ones(LARGE))


def test_the_data_of_other_tensors_does_not_wait_and_compiles(checkpoints):
    checkpoints.save(1, {"x": (x := torch.ones(LARGE))}, persist=False, overlap=True)
    other = nn.Parameter(torch.ones(LARGE))
    other.data = other.data + other.detach().numpy().sum() / LARGE
    compiled = torch.compile(lambda t: t.data.numpy() + 1, backend="eager", fullgraph=True)
    assert compiled(other)[0] == 3
    x.zero_()  # the copy has not begun
    with pytest.raises(shmd.CheckpointError, match="changed"):
        checkpoints.wait()
    assert "data" not in vars(torch.Tensor) and compiled(x)[0] == 1


def test_aliases_from_before_the_save_tear_no_step(checkpoints, monkeypatch):
    model, searches, get_objects = nn.Linear(256, 256), [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: searches.append(1) or get_objects())
    model(torch.ones(256)).sum().backward()
    (optimizer := torch.optim.Adam(model.parameters())).step()

    def save():
        checkpoints.save(1, {"state": model, "optimizer": optimizer}, persist=False, overlap=True)

    save()
    assert checkpoints.steps() == [1] and not searches
    alias = model.weight.data
    for _ in range(2):
        save()
        alias[0, 77] += 1
        with pytest.raises(shmd.CheckpointError, match=r'"state\.weight" changed'):
            checkpoints.wait()
    assert len(searches) == 1
    view, expected = model.weight.detach().numpy(), described(model.state_dict())
    save()
    view[0, 77] += 1
    assert saved_by(checkpoints, 1) == expected


def test_a_change_that_outlasts_the_copy_is_seen(client, folder):
    checkpoints, x = shmd.Checkpoints(folder, client=client), torch.full((1 << 20,), 0.5)
    for step in range(3):
        before = x.clone()
        checkpoints.save(step, {"x": x}, persist=False, overlap=True)
        x.polygamma_(2).clamp_(0.1, 0.9)  # far slower than a copy, and counted only at its end
        with pytest.raises(shmd.CheckpointError, match="changed"):
            checkpoints.load(live := {"x": None})
            assert live["x"].equal(before)  # the copy won the race
            raise shmd.CheckpointError("changed")


def test_a_kill_shows_no_torn_step_and_a_save_needs_no_further_call(daemon, rank, client, folder):
    def begin(me, step, held_up):
        if held_up:
            hold_up_copies()
        me.checkpoints = getattr(me, "checkpoints", None) or shmd.Checkpoints(folder)
        me.checkpoints.save(step, {"x": torch.full((LARGE,), step)}, overlap=True)
        return os.getpid()

    job, checkpoints = rank(), shmd.Checkpoints(folder, client=client)
    job.run(begin, 1, False)
    wait_for(lambda: checkpoints.steps(on_disk=True) == [1])
    pid = job.run(begin, 2, True)
    wait_for(lambda: len(os.listdir(folder / "shmd-run")) > 1)
    training.kill(pid)
    assert checkpoints.load(live := {"x": None}) == 1 and live["x"].unique().tolist() == [1]


EXITING = """
import os, sys, torch, shmd
from shmd_client.checkpoints import background, image
from tests.harness.waiting import wait_for
write = image.Image.write
image.Image.write = lambda *arguments: (wait_for(lambda: background.waiting), write(*arguments))
checkpoints, weight = shmd.Checkpoints(sys.argv[1]), torch.nn.Parameter(torch.ones(1 << 16))
optimizer = torch.optim.SGD([weight])
checkpoints.save(1, {"weight": weight}, overlap=True)
if not os.fork():
    optimizer.step()
    sys.exit(len(checkpoints.steps()))
assert os.wait()[1] == 0
"""


def test_a_fork_leaves_the_save_to_its_parent_whose_exit_keeps_the_step(daemon, folder):
    run([sys.executable, "-W", "ignore", "-c", EXITING, folder], daemon.env)
    dcp.load(live := {"weight": torch.zeros(LARGE)}, checkpoint_id=folder / "step-1")
    assert live["weight"].all()


@pytest.mark.parametrize("backend", ["gloo", "shmd"])
def test_ranks_go_on_using_their_group_and_drop_a_step_together(daemon, client, folder, backend):
    def job(me):
        hold_up_copies()
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256))
        optimizer, checkpoints = torch.optim.Adam(model.parameters()), shmd.Checkpoints(folder)
        mesh = init_device_mesh("cpu", (me.size,))
        sharded = DTensor.from_local(torch.full((LARGE,), me.rank), mesh, [Shard(0)])
        state = {"model": model, "optimizer": optimizer, "sharded": sharded}
        for step in range(3):
            expected = described(model.state_dict())
            checkpoints.save(step, state, overlap=True)
            model(torch.rand(256)).sum().backward()
            optimizer.step()
        for change in (
            lambda: sharded.add_(1) if me.rank else None,
            lambda: sharded.to_local().add_(1) if me.rank else None,
            lambda: model.module.weight.detach().add_(1) if me.rank else None,
            # These raise no version counter.
            lambda: torch._foreach_add_([sharded], 1),
            lambda: dist.all_reduce(model.module.weight.detach()),
        ):
            checkpoints.save(3, state, overlap=True)
            change()
            with pytest.raises(shmd.CheckpointError, match="changed"):
                checkpoints.steps()
        with pytest.raises(shmd.InvalidRequest, match="rank 1 has overlap=True"):
            checkpoints.save(3, state, overlap=bool(me.rank))
        assert checkpoints.load(state) == 2 and described(model.state_dict()) == expected
        assert sharded.to_local().unique().tolist() == [me.rank]
        checkpoints.save(4, state, overlap=True)
        dist.destroy_process_group()
        background.waiting.add(0)  # which lets the copy begin

    with World([daemon] * 2, backend) as world:
        world.run(job)
        for rank in world.ranks:
            rank.exit()
    assert shmd.Checkpoints(folder, client=client).steps(on_disk=True) == [0, 1, 2, 4]


def test_the_next_saves_pages_are_made_ahead(start_daemon, folder):
    client = start_daemon().client()
    checkpoints, state = shmd.Checkpoints(folder, client=client), {"x": torch.ones(4 << 20)}
    for step, copies in enumerate([2, 3, 3, 3]):
        checkpoints.save(step, state, persist=False)
        checkpoints.steps()
        assert client.pools()[0].used // state["x"].nbytes == copies


@pytest.mark.cuda
def test_a_gpus_tensors_are_copied_on_a_stream_of_their_own(gpus, tmp_path):
    def job(me):
        streams, write = [], image.Image.write
        image.Image.write = lambda *a: (streams.append(torch.cuda.current_stream()), write(*a))
        hold_up_copies()
        state = {n: torch.empty(n, dtype=torch.uint8, device="cuda") for n in (8, 4 << 20)}
        checkpoints = shmd.Checkpoints(tmp_path)
        for tensor in state.values():
            fill_slowly(tensor, 3)
        checkpoints.save(1, state, overlap=True)
        state[8].zero_()
        torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
        state[4 << 20].zero_()
        checkpoints.save(2, state, overlap=True)
        state[4 << 20].zero_()
        with pytest.raises(shmd.CheckpointError, match="changed"):
            checkpoints.wait()
        assert checkpoints.load(state) == 1 and torch.cuda.current_stream() not in streams
        return [tensor.cpu().unique().tolist() for tensor in state.values()]

    assert gpus.rank().run(job) == [[3], [3]]
