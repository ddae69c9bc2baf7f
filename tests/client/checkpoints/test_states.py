"""`load` must equal each rank's own `torch.save`, `torch.load` and `load_state_dict`."""

import collections
import contextlib
import copy
import gc
import pickle
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import shmd
from tests.harness import borrowers, states, training
from tests.harness.group import World
from tests.harness.states import Box, Holder, Maker, described

pytestmark = pytest.mark.filterwarnings("ignore")
MIB = 1 << 20


def forget(client):
    for segment in client.list("/shmd.checkpoints/"):
        client.remove(segment.name, missing_ok=True)


@pytest.fixture
def checkpoints(client, folder):
    return shmd.Checkpoints(folder, client=client)


@pytest.fixture
def through(checkpoints):
    """Saves one state to memory, and loads it into another."""

    def save_and_load(saved, live):
        checkpoints.save(1, saved, persist=False)
        checkpoints.load(live)
        return live

    return save_and_load


def test_a_masked_array_gets_its_mask_and_fill_value(through):
    saved = np.ma.array([1.0, 2], mask=[0, 1], hard_mask=True, fill_value=7)
    live = np.ma.array([0.0, 0], mask=[1, 0], hard_mask=True)
    assert through({"x": saved}, {"x": live})["x"] is live
    assert (live.tolist(), live.fill_value) == ([1, None], 7)


def begin(me, folder):
    warnings.simplefilter("ignore")
    me.checkpoints = shmd.Checkpoints(folder)


def save_generated(me, seed):
    saved, _ = Maker(seed, me.rank).states()
    me.checkpoints.save(seed, saved)
    me.checkpoints.wait()
    return states.plain_save(saved)


def load_generated(me, seed, plain):
    expected = states.plain_load(Maker(seed, me.rank).states()[1], plain[me.rank])
    _, live = (maker := Maker(seed, me.rank)).states()
    assert me.checkpoints.load(live) == seed
    for key in live:
        assert described(live[key]) == described(expected[key]), (seed, key)
    for own, saved in maker.kept:
        assert described(own) == described(saved), (seed, "not in place")


@pytest.mark.parametrize(
    ("ranks", "seeds"),
    [
        (1, range(30)),
        (2, range(100, 112)),
        (3, range(200, 206)),
        pytest.param(1, range(1000, 1120), marks=pytest.mark.integration),
        pytest.param(3, range(2000, 2030), marks=pytest.mark.integration),
    ],
)
def test_generated_states_equal_the_plain_code(daemon, client, folder, ranks, seeds):
    with World([daemon] * ranks, "gloo") as saving, World([daemon] * ranks, "gloo") as loading:
        for world in (saving, loading):
            world.run(begin, folder)
        for seed in seeds:
            plain = saving.run(save_generated, seed)
            for _ in ("memory", "disk"):
                loading.run(load_generated, seed, plain)
                forget(client)


def test_dcp_reads_the_usual_keys(checkpoints, folder, tmp_path):
    def state_of(seed):
        state = training.train(training.make(seed), 1 + seed)
        tied, shared = torch.full((2,), seed), {"n": seed}
        lists = {"list": [tied, {"k": seed}], "tuple": (seed, 1), "a": shared, "b": shared}
        return state | lists | {"tied": tied, "custom": collections.UserDict({3: tied + 1})}

    checkpoints.save(1, saved := state_of(0))
    checkpoints.wait()
    dcp.save(saved, checkpoint_id=tmp_path / "plain")
    ours, theirs = (
        dcp.FileSystemReader(p).read_metadata() for p in (folder / "step-1", tmp_path / "plain")
    )
    assert ours.planner_data == theirs.planner_data
    dcp.load(
        live := state_of(1) | {"custom": {3: torch.tensor([0, 0])}}, checkpoint_id=folder / "step-1"
    )
    assert live["custom"][3].tolist() == [1, 1]
    for key in ("model", "optimizer", "list", "tuple", "b", "tied"):
        assert described(live[key]) == described(saved[key])
    dcp_to_torch_save(folder / "step-1", tmp_path / "whole.pt")


def test_an_alias_of_the_model_stays_one_only_if_it_was_saved_as_one(through):
    class Average:
        def __init__(self):
            self.weight = torch.rand(2, 2)

        def state_dict(self):
            return {"weight": self.weight}

        def load_state_dict(self, state):
            self.weight.data.copy_(state["weight"])

    for make in (lambda: torch.nn.Linear(2, 2), lambda: torch.nn.BatchNorm1d(2), Average):
        for apart in (False, True):
            saved, live = ({"best": (one := make()).state_dict(), "model": one} for _ in "ab")
            saved["model"].weight.data.add_(1)
            saved["best"] = copy.deepcopy(saved["best"]) if apart else saved["best"]
            assert described(through(saved, live)) == described(saved)
            assert (live["best"]["weight"].data_ptr() != live["model"].weight.data_ptr()) == apart


def test_generators_over_one_bit_generator_that_were_saved_apart(through):
    saved, bits = {n: np.random.default_rng(n) for n in (1, 2)}, np.random.PCG64()
    live = through(saved, {n: np.random.Generator(bits) for n in (1, 2)})
    assert described(live) == described(saved)


class Sampler:
    def __init__(self, generator, draws_as_it_loads=False):
        self.generator, self.draws = generator, draws_as_it_loads

    def state_dict(self):
        return {"state": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["state"])
        torch.rand(int(self.draws), generator=self.generator)


def test_generators_that_only_the_new_job_shares_keep_both_states(through):
    def own(seed):
        numpys = np.random.RandomState(seed), np.random.Generator(np.random.MT19937(seed))
        return [torch.Generator().manual_seed(seed), random.Random(seed), *numpys]

    saved = {"bare": own(1), "g": own(2)[0], "sampler": Sampler(own(3)[0])}
    expected = described(saved["bare"]), described(shmd.RandomState().state_dict())
    bare = [torch.default_generator, random.random.__self__, np.random.random.__self__]
    bare.append(np.random.Generator(np.random.get_bit_generator()))
    live = {"bare": bare, "g": (g := torch.Generator()), "sampler": Sampler(g)}
    through(saved | {"random": shmd.RandomState()}, live := live | {"random": shmd.RandomState()})
    assert (described(live["bare"]), described(live["random"].state_dict())) == expected
    assert (live["g"].initial_seed(), g.initial_seed()) == (2, 3)

    # One that was shared when it was saved stays so, whatever the object does to it.
    saved, live = ({"g": (g := own(n)[0]), "sampler": Sampler(g, True)} for n in (4, 5))
    assert through(saved, live)["g"] is live["sampler"].generator


def test_a_bare_tensor_gets_its_saved_requires_grad(through):
    def make(wanted):
        state = {"tensor": torch.rand(2), "parameter": torch.nn.Parameter(torch.rand(2))}
        return {key: value.requires_grad_(wanted) for key, value in state.items()}

    for wanted in (False, True):
        saved, live = make(wanted), make(not wanted)
        for key, value in through(saved, dict(live)).items():
            assert value is live[key] and value.requires_grad == wanted
            assert value.equal(saved[key])
    weight = torch.nn.Parameter(torch.zeros(2))
    saved = {"weight": torch.ones(2), "loss": torch.tensor(1.0)}
    live = through(saved, {"weight": weight, "loss": weight.sum()})
    assert weight.all() and weight.requires_grad and not live["loss"].requires_grad


def test_a_dtensor_that_was_one_is_one_again(daemon, folder):
    def job(me):
        def sharded(value):
            return DTensor.from_local(torch.full((2,), value + me.rank), mesh, [Shard(0)])

        mesh, checkpoints = init_device_mesh("cpu", (me.size,)), shmd.Checkpoints(folder)
        one, trained = sharded(1.0), sharded(2.0).requires_grad_()
        checkpoints.save(1, {"holder": Holder([one, one]), "trained": trained}, persist=False)
        for before in (None, [sharded(0.0)] * 2, [sharded(0.0), sharded(0.0)]):
            checkpoints.load(live := {"holder": Holder(before), "trained": (own := sharded(0.0))})
            first, second = live["holder"].state
            assert first is second and first.to_local().equal(one.to_local())
            assert live["trained"] is own and own.requires_grad
            assert own.to_local().equal(trained.to_local())
        for placement in (Shard(0), Shard(1), Shard(1), Replicate()):
            saved = DTensor.from_local(torch.rand(2, 2), mesh, [placement])
            checkpoints.save(2, {"x": saved}, persist=False)
            checkpoints.load(live := {"x": None})
            assert live["x"].placements == (placement,)
            assert live["x"].to_local().equal(saved.to_local())

    with World([daemon] * 2, "gloo") as world:
        world.run(job)


def test_tied_weights_are_stored_once_and_small_tensors_take_little_room(checkpoints, folder):
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(50)))
    model[1].weight = model[0].weight
    checkpoints.save(1, {"model": model})
    dcp.save({"model": model}, storage_writer=checkpoints.writer(2))
    checkpoints.wait()
    for step in (folder / "step-1", folder / "step-2"):
        places = dcp.FileSystemReader(step).read_metadata().storage_data
        offsets = {index.fqn: place.offset for index, place in places.items()}
        assert offsets["model.0.weight"] == offsets["model.1.weight"] != offsets["model.2.weight"]
        values = sum(parameter.nbytes for parameter in model.parameters())
        assert sum(file.stat().st_size for file in step.iterdir()) < 1.5 * values
        dcp.load(
            {"model": (live := copy.deepcopy(model).requires_grad_(False))}, checkpoint_id=step
        )
        assert described(live.state_dict()) == described(model.state_dict())


def test_a_save_sees_each_change_of_shape_since_the_last(through):
    base = torch.arange(8.0)
    a, b = base[:4], base[4:]
    for saved in [
        {"a": a, "b": b},
        {"a": b, "b": a},
        {"a": a, "b": a},
        {"a": a, "b": base[:4]},
        {"a": a, "b": base[2:6]},
        {"a": a, "b": base[3:7]},
        {"a": a, "b": b.view(2, 2)},
        {"a": a, "b": b.view(2, 2).t()},
        {"a": a, "b": b.view(torch.int32)},
        {"a": a, "b": b.clone().requires_grad_()},
        {"a": a, "b": torch.nn.Parameter(b.clone())},
        {"b": a, "a": torch.nn.Parameter(b.clone())},
    ]:
        for _ in range(2):
            base += 1
            live = through({"x": Holder(saved)}, {"x": Holder()})["x"].state
            assert described(live) == described(saved)
            assert (live["a"] is live["b"]) == (saved["a"] is saved["b"])
            for state in (saved, live):
                state["a"].detach().add_(1)
            assert described(live) == described(saved), "they share other memory"


def test_a_bare_parameter_stays_the_optimizers(through):
    def make():
        weight = torch.nn.Parameter(torch.rand(2))
        return {"weight": weight, "optimizer": torch.optim.Adam([weight])}

    (saved := make())["weight"].sum().backward()
    saved["optimizer"].step()
    live = through(saved, make())
    assert live["optimizer"].param_groups[0]["params"][0] is live["weight"]
    assert described(live) == described(saved)


def test_what_refers_to_a_bare_value_gets_the_programs_own(through):
    losses, tensor = [1.0], torch.ones(2)
    saved = {"holder": Holder((losses, tensor)), "box": Box(losses), "losses": losses, "t": tensor}
    losses, tensor = [], torch.zeros(2)
    live = through(saved, {"holder": Holder(), "box": None, "losses": losses, "t": tensor})
    assert live["holder"].state[0] is live["box"].content is live["losses"] is losses == [1]
    assert live["holder"].state[1] is tensor and tensor.all()


def test_a_module_that_loads_in_its_own_way_decides_what_fits(through):
    class Blending(torch.nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            self.weight.data.add_(state[f"{prefix}weight"])

    saved = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(1, 1))
    live = torch.nn.Sequential(torch.nn.LazyLinear(3), Blending(1, 1, bias=False))
    expected = live[1].weight + saved[1].weight
    through({"model": saved}, {"model": live})
    assert live[0].weight.equal(saved[0].weight) and live[1].weight.equal(expected)


def test_quantised_modules(client, checkpoints):
    quantization = pytest.importorskip("torch.ao.quantization")

    def make():
        model = torch.nn.Sequential(torch.nn.Embedding(1000, 8), torch.nn.Linear(8, 2))
        configs = {
            torch.nn.Embedding: quantization.float_qparams_weight_only_qconfig,
            torch.nn.Linear: quantization.default_dynamic_qconfig,
        }
        return quantization.quantize_dynamic(model, configs)

    checkpoints.save(1, {"model": (saved := make())})
    checkpoints.wait()
    for _ in ("memory", "disk"):
        checkpoints.load({"model": (live := make())})
        assert live(torch.arange(1000)).equal(saved(torch.arange(1000)))
        forget(client)


class Reusing:
    buffer = torch.zeros(3)

    def __init__(self, value):
        self.value = torch.full((3,), value)

    def __getstate__(self):
        return {"value": self.buffer.copy_(self.value)}


def test_objects_that_pickle_through_one_buffer(through, monkeypatch):
    monkeypatch.setattr(borrowers.Growing, "buffer", torch.empty(0))
    for make in (Reusing, borrowers.Growing, lambda value: borrowers.Scratch(value, "tensor")):
        saved = {"list": [make(1), make(2)], "a": make(3), "b": make(4)}
        live = through(saved, dict.fromkeys(saved))
        parts = [getattr(one, "value", one) for one in (*live["list"], live["a"], live["b"])]
        assert borrowers.values_in(parts) == [[1], [2], [3], [4]]


class Unloadable(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def test_what_cannot_be_restored_is_refused_by_save(client, checkpoints):
    cyclic, wide, deep = {}, [torch.ones(1)], {}
    cyclic["self"] = [cyclic]
    for _ in range(40):
        wide = [wide, wide]
    for _ in range(2000):
        deep = {"k": deep}
    with contextlib.closing(client.counter("n")) as counter:
        for value, why in [
            (cyclic, "contains itself"),
            (wide, "repeat too often"),
            (deep, "nested too deeply"),
            (lambda: 0, "pickling"),
            (Unloadable(1, 2), "pickling"),
            (Box(counter), "counter .* lasts only"),
            ({counter: 1}, "counter .* lasts only"),
            (torch.empty(1, device="meta"), "no values"),
        ]:
            for entry in (value, Holder(value)):
                with pytest.raises(shmd.InvalidRequest, match=f'"x.*" cannot be saved: .*{why}'):
                    checkpoints.save(1, {"x": entry})
    assert checkpoints.steps() == []


def test_cycles_and_shared_sublists_with_no_tensor_are_saved(through):
    def make(value):
        cyclic, wide = [value], [value]
        cyclic.append(cyclic)
        for _ in range(40):
            wide = [wide, wide]
        return {"cyclic": cyclic, "wide": wide, "counts": collections.defaultdict(lambda: value)}

    for live in (make(0), dict.fromkeys(make(0))):
        wide = through(make(1), live)["wide"]
        for _ in range(40):
            assert wide[0] is wide[1]
            wide = wide[0]
        assert (wide, live["cyclic"][0], live["counts"]["new"]) == ([1], 1, 1)
        assert live["cyclic"][1] is live["cyclic"]


def test_an_entry_that_is_left_out_is_not_unpickled(checkpoints, monkeypatch):
    checkpoints.save(1, {"n": 1, "box": Box(1), "config": states.Config(a=1)}, persist=False)
    monkeypatch.delattr(states, "Box")
    monkeypatch.delattr(states, "Config")
    assert checkpoints.load({"n": 0}) == 1
    with pytest.raises(AttributeError, match="Box"):
        checkpoints.load(live := {"n": 0, "box": None})
    assert live["n"] == 0


def test_nothing_is_kept_until_a_collection(through, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    saved = {"holder": Holder([torch.ones(1), Box(torch.ones(1))])}
    live = through(saved, {"holder": Holder()})
    held = [one["holder"].state for one in (saved, live)]
    tensors = [weakref.ref(tensor) for first, box in held for tensor in (first, box.content)]
    del saved, live, held
    assert [tensor() for tensor in tensors] == [None] * 4


def test_a_later_format_of_the_state_is_refused(checkpoints, monkeypatch):
    from shmd_client.checkpoints import outline

    checkpoints.save(1, {"n": 1}, persist=False)
    monkeypatch.setattr(outline, "FORMAT", 1)
    with pytest.raises(shmd.CheckpointError, match="needs a later shmd"):
        checkpoints.load({"n": 0})


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_checksum_sees_the_slightest_change(as_on_a_gpu):
    from shmd_client.checkpoints import arrays

    def checksum(tensor):
        flat = tensor.reshape(-1).contiguous().view(torch.uint8)
        return arrays.checksum(arrays._folded(flat) if as_on_a_gpu else tensor)

    base = torch.rand(MIB + 3, dtype=torch.float64)
    variants = [base, -base, base.flip(0), base.roll(1019 * 1021), base[1:]]
    for places in ([0], [-1], [5, 5 + 1019], [7, 7 + 1019, 7 + 1021, 7 + 1019 + 1021]):
        variants.append(changed := base.clone())
        changed[places] *= -1
    variants += [torch.eye(1, MIB).roll(shift) for shift in (0, 2038, 2042, 2062)]
    assert len(set(map(checksum, variants))) == len(variants)
    assert checksum(base.repeat_interleave(2)[::2]) == checksum(base)


def test_ranks_keep_apart_what_differs_however_slightly(daemon, folder):
    def job(me):
        checkpoints = shmd.Checkpoints(folder)
        for step, differs in enumerate([False, True, True, False]):
            large = torch.zeros(2 * MIB)
            large[777_777] = 1e-45 * me.rank * differs
            mesh, own = (
                init_device_mesh("cpu", (me.size,)),
                torch.full((2,), float(me.rank * differs)),
            )
            sharded = [
                DTensor.from_local(own, mesh, [p]) for p in (Shard(0), Replicate(), Partial())
            ]
            checkpoints.save(
                step, {"large": large, "all": Holder(sharded), "d": sharded}, persist=False
            )
            checkpoints.load(live := {"large": torch.ones(2 * MIB), "d": None, "all": Holder()})
            assert live["large"].equal(large)
            for loaded, saved in zip(live["d"] + live["all"].state, sharded * 2, strict=True):
                assert loaded.placements == saved.placements and loaded.to_local().equal(own)

    with World([daemon] * 2, "gloo") as world:
        world.run(job)


def draws(state):
    own = state["own"].random(), torch.rand(1, generator=state["shared"]).item()
    return *own, random.random(), np.random.rand(), torch.rand(1).item()


def test_on_another_number_of_ranks(daemon, folder):
    def state_of(me, seed):
        random.seed(seed + me.rank)
        np.random.seed(seed + me.rank)
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
        model[1].running_mean.fill_(seed + me.rank)
        stage = torch.nn.ModuleDict(
            {str(n): torch.nn.BatchNorm1d(1) for n in range(6)[me.rank :: me.size]}
        )
        for name, layer in stage.items():
            layer.weight.data.fill_(seed + int(name))
        return {
            "model": model,
            "stage": stage,
            # Equal, with different pickles.
            "config": Box({0, 8} if me.rank else {8, 0}),
            "own": random.Random(seed + me.rank),
            "by rank": {me.rank: random.Random(seed + me.rank)},
            "shared": torch.Generator().manual_seed(seed),
            "random": shmd.RandomState(),
        }

    def differing(rank):
        weight = torch.nn.Linear(1, 1)
        torch.nn.init.constant_(weight.weight, rank)
        return {
            "n": rank,
            "t": torch.tensor(rank),
            "seen": {rank: 1} if rank >= 0 else {},
            "m": weight,
        }

    def save(me):
        state = state_of(me, 10)
        shmd.Checkpoints(folder).save(1, state | differing(me.rank), persist=False)
        return draws(state)

    def load(me):
        checkpoints, untouched = shmd.Checkpoints(folder), draws(state_of(me, 20))
        for key, value in differing(-1 if me.rank < 2 else 0).items():
            with pytest.raises(shmd.Mismatch, match=f'"{key}.*" differed between the 2 ranks'):
                checkpoints.load({key: value})
        checkpoints.load(state := state_of(me, 20))
        assert state["model"][1].running_mean.item() == 10
        assert described(state["by rank"]) == described({me.rank: state["own"]})
        assert all(layer.weight.item() == 10 + int(n) for n, layer in state["stage"].items())
        return draws(state), untouched

    with World([daemon] * 2, "gloo") as world:
        saved = world.run(save)
    with World([daemon] * 3, "gloo") as world:
        (first, _), (second, _), (new, own) = world.run(load)
    assert [first, second] == saved
    assert new == (own[0], first[1], own[2], own[3], first[4])


class AppState:
    """As dcp's tutorial has it."""

    def __init__(self, state):
        self.model, self.optimizer = state["model"], state["optimizer"]

    def state_dict(self):
        return dict(
            zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **parts)


def test_a_wrapper_is_resharded_from_and_to_whole_tensors(daemon, folder):
    def job(me, step):
        def shard(model):
            from torch.distributed.fsdp import fully_shard

            training.let_fsdp_run_on_the_cpu()
            return fully_shard(model, mesh=init_device_mesh("cpu", (me.size,)))

        state = training.make(step, shard if me.size > 1 else lambda model: model)
        checkpoints, app = shmd.Checkpoints(folder), {"app": AppState(state)}
        if checkpoints.load(app) is None:
            training.train(state, 1)
        checkpoints.save(step, app, persist=False)
        moments = [own["exp_avg"] for own in state["optimizer"].state.values()]
        whole = [m.full_tensor() if isinstance(m, DTensor) else m for m in moments]
        return training.weights(state), described(whole)

    found = []
    for step, ranks in enumerate([1, 2, 1]):
        with World([daemon] * ranks, "gloo") as world:
            found += world.run(job, step)
    assert found == [found[0]] * 4


def test_sharded_tensors_and_meshes_of_some_ranks(daemon, folder):
    def job(me):
        from torch.distributed._shard import sharded_tensor, sharding_spec

        def state_of(value):
            old = sharded_tensor.full(spec, (6, 2), value + me.rank)
            own = DTensor.from_local(torch.full((2,), value + me.rank), mesh["inner"], [Shard(0)])
            both = DTensor.from_local(
                torch.full((2,), value + me.rank % 2), mesh["inner"], [Shard(0)]
            )
            return {"old": old, "own": own, "both": both}

        spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(me.size)])
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        (checkpoints := shmd.Checkpoints(folder)).save(1, state_of(10.0), persist=False)
        checkpoints.load(live := state_of(0.0))
        shards = [shard.tensor for shard in live["old"].local_shards()] + [live["own"].to_local()]
        assert all((shard == 10 + me.rank).all() for shard in shards)
        return live["both"].full_tensor().tolist()

    with World([daemon] * 4, "gloo") as world:
        assert world.run(job) == [[10, 10, 11, 11]] * 4
    checkpoints = shmd.Checkpoints(folder, client=daemon.client())
    checkpoints.load(live := {"old": None, "both": None})
    assert live["old"][:, 0].tolist() == [10, 10, 11, 11, 12, 12]
    assert live["both"].tolist() == [10, 10, 11, 11]
    with pytest.raises(shmd.Mismatch, match='"own" differed'):
        checkpoints.load({"own": None})


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="dcp has neither option yet")
def test_dcps_cache_of_plans_and_its_ranks_own_metadata(daemon, folder):
    def job(me):
        checkpoints = shmd.Checkpoints(folder)
        for step, length in enumerate([2, 2, 2 + me.rank, 2 + me.rank]):
            key, planner = f"w{me.rank}", dcp.DefaultSavePlanner(enable_plan_caching=True)
            state = {key: torch.full((length,), step)}
            dcp.save(state, storage_writer=checkpoints.writer(step), planner=planner)
            assert checkpoints.load(live := {key: None}) == step
            assert described(live) == described(state)
        checkpoints.wait()
        state = {"w": torch.full((2,), me.rank)}
        dcp.save(state, checkpoint_id=folder / "step-9", use_collectives=False)
        dist.barrier()
        checkpoints.load(live := {"w": torch.full((2,), -1)})
        return checkpoints.steps(), live["w"].tolist()

    with World([daemon] * 2, "gloo") as world:
        assert world.run(job) == [([0, 1, 2, 3, 9], [rank] * 2) for rank in range(2)]
    with pytest.raises(shmd.Mismatch, match="2 ranks saved it with use_collectives=False"):
        shmd.Checkpoints(folder, client=daemon.client()).load({"w": None})


@pytest.mark.cuda
def test_ranks_compare_and_restore_tensors_on_their_gpus(gpus, tmp_path):
    def job(me, rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=2, rank=rank)
        same, own = (torch.arange(MIB + 3, dtype=torch.int16) for _ in "ab")
        own[12345] = rank
        same, own = same.cuda()[1:], own.cuda()
        saved = {
            "same": same,
            "holder": Holder([own, own[2:], (own,)]),
            "random": shmd.RandomState(),
        }
        torch.cuda.manual_seed(rank)
        (checkpoints := shmd.Checkpoints(tmp_path / "run")).save(1, saved)
        checkpoints.wait()
        torch.cuda.manual_seed(9)
        live = {"same": torch.zeros_like(same), "holder": Holder(), "random": shmd.RandomState()}
        checkpoints.load(live)
        assert described(live) == described(saved) and torch.cuda.initial_seed() == rank

    for rank in [gpus.rank(GLOO_SOCKET_IFNAME="lo").start(job, rank) for rank in range(2)]:
        rank.result()
    names = pickle.loads((tmp_path / "run/step-1/.metadata").read_bytes()).state_dict_metadata
    assert ("same@1" in names, "holder.0@1" in names) == (False, True)
