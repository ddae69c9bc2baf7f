"""Seeded states of every kind, and the plain code that checkpoints must equal."""

import collections
import copy
import dataclasses
import io
import pickle
import random
import signal
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

Pair = collections.namedtuple("Pair", "left right")


class Holder:
    """It keeps whatever it is given, and must not be asked before it has something."""

    def __init__(self, *state):
        if state:
            (self.state,) = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Config(dict):
    """A dict with an attribute."""


class Steps(list):
    pass


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Box:
    content: object


def is_object(value):
    return hasattr(type(value), "load_state_dict")


def plain_save(state):
    def resolved(value):
        if is_object(value):
            return value.state_dict()
        if not has_objects(value):
            return value
        return {key: resolved(item) for key, item in pairs_of(value)}

    torch.save(resolved(state), file := io.BytesIO())
    return file.getvalue()


def plain_load(state, content):
    def loaded(live, saved):
        if is_object(live):
            live.load_state_dict(saved)
            return live
        if not has_objects(live):
            return saved
        items = {key: loaded(item, saved[key]) for key, item in pairs_of(live)}
        return items if isinstance(live, dict) else type(live)(items.values())

    return loaded(state, torch.load(io.BytesIO(content), weights_only=False))


def pairs_of(container):
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def has_objects(value):
    containers = type(value) in (dict, list, tuple)
    return is_object(value) or (containers and any(has_objects(v) for _, v in pairs_of(value)))


def described(value, met=None):
    """Comparable with ==. Within a Holder it also tells strides, and what is one with what."""
    if isinstance(value, Holder):
        return "holder", described(value.state, {})
    if is_object(value):
        return type(value).__name__, described(value.state_dict())
    mutable = dict, list, set, torch.Tensor, np.ndarray, Box
    if met is not None and isinstance(value, mutable):
        if id(value) in met:
            return "again", list(met).index(id(value))
        met[id(value)] = value
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        return kind, *described_tensor(value, met)
    if isinstance(value, np.ndarray):
        return kind, str(value.dtype), value.shape, repr(value.tolist())
    if isinstance(value, Mapping):
        extra = getattr(value, "default_factory", None), getattr(value, "note", None)
        return kind, extra, [(repr(key), described(item, met)) for key, item in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return kind, getattr(value, "maxlen", None), [described(item, met) for item in value]
    if isinstance(value, Box):
        return kind, described(value.content, met)
    if isinstance(value, torch.Generator):
        return kind, value.get_state().numpy().tobytes()
    if isinstance(value, (random.Random, np.random.Generator, np.random.RandomState)):
        return kind, copy.deepcopy(value).random()
    return kind, repr(sorted(value) if isinstance(value, set) else value)


def described_tensor(tensor, met):
    if tensor.is_nested:
        return [part.tolist() for part in tensor.unbind()]
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    values = values.resolve_conj().cpu().flatten().clone(memory_format=torch.contiguous_format)
    content = values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().tobytes()
    form = tensor.dtype, tensor.shape, tensor.layout, content, getattr(tensor, "note", None)
    if met is None or tensor.layout != torch.strided or not tensor.numel():
        return form
    others = [t for t in met.values() if type(t) is torch.Tensor and t.layout == torch.strided]
    sharing = [t.untyped_storage() is tensor.untyped_storage() for t in others]
    return *form, tensor.stride(), tensor.requires_grad, tensor.device, sharing


def tensors():
    """Each function makes one kind from a float32 tensor of shape (2, 3, 2, 2)."""

    def noted(tensor):
        tensor.note = tensor.sum().item()
        return tensor

    def per_channel(base):
        scales = base.abs().amax((1, 2, 3)) / 100 + 0.01
        return torch.quantize_per_channel(base, scales, torch.tensor([0, 1]), 0, torch.qint8)

    dtypes = torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.bool, torch.int64
    return [
        *(lambda base, dtype=dtype: (base * 9).to(dtype) for dtype in dtypes),
        lambda base: base,
        lambda base: base.sum(),
        lambda base: base[:0],
        lambda base: base[1, :, 0],
        lambda base: base.permute(3, 1, 0, 2),
        lambda base: base[:1].expand(3, 3, 2, 2),
        lambda base: base.contiguous(memory_format=torch.channels_last),
        lambda base: torch.complex(base, base).conj(),
        lambda base: base.flatten().repeat(3000),
        lambda base: base.as_subclass(Tagged),
        lambda base: base.relu().to_sparse(),
        lambda base: base.relu().view(4, 6).to_sparse_csr(),
        lambda base: torch.quantize_per_tensor(base, base.abs().max() / 99, 3, torch.qint8),
        lambda base: torch.nested.nested_tensor([base[0, 0, 0], base[1].flatten()]),
        per_channel,
        torch.nn.Parameter,
        noted,
    ]


class Maker:
    """Makes a state as a job has it when it saves, and as a new job has it before it loads."""

    def __init__(self, seed, rank):
        # With every third seed, ranks have things of other kinds under the same keys.
        self.choices, self.rank = random.Random(seed if seed % 3 else f"{seed} {rank}"), rank
        # Each live value that must be filled in place, and the saved value that it is to equal.
        self.kept = []
        self._saved = []

    def states(self):
        saved, live = {}, {}
        for number in range(self.choices.randint(2, 6)):
            saved[f"k{number}"], live[f"k{number}"] = self.entry(2)
        saved[f"own {self.rank}"], live[f"own {self.rank}"] = self.value(1, True)
        return saved, live

    def entry(self, depth):
        kind = self.choices.choice(
            ["holder", "holder", "value", "value", "module", "nest", "alias"]
        )
        if kind == "holder":
            return Holder(self.value(3, False)[0]), Holder()
        if kind == "module":
            return self.modules()
        if kind == "alias":
            return self.aliases()
        if kind == "nest" and depth:
            pairs = [(Holder(self.value(1, False)[0]), Holder()), self.entry(depth - 1)]
            make = self.choices.choice([list, tuple, lambda items: dict(enumerate(items))])
            return tuple(map(make, zip(*pairs, strict=True)))
        return self.value(3, True)

    def seed(self):
        """The same on all ranks, on all but one, or on none."""
        offsets = self.choices.choice([(0, 0, 0), (0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 2)])
        return self.choices.randrange(1 << 20) + offsets[self.rank]

    def base(self):
        return torch.randn(2, 3, 2, 2, generator=torch.Generator().manual_seed(self.seed()))

    def value(self, depth, bare):
        if self._saved and self.choices.random() < 0.12:
            return self.choices.choice(self._saved), None
        reachable = bare and self.choices.random() < 0.8
        if depth and self.choices.random() < 0.6:
            saved, live = self.container(depth, reachable)
        else:
            saved, live = self.leaf(reachable)
        self._saved.append(saved)
        others = None, {"stale": 1}, [0], torch.zeros(5, dtype=torch.int16), np.zeros(7)
        return saved, live if reachable else others[self.choices.randrange(len(others))]

    def container(self, depth, reachable):
        keys = [
            "a",
            "b.c",
            "b",
            "1",
            1,
            (1, 2),
            None,
            2.5,
            signal.SIGTERM,
            Path("p"),
            np.int64(7),
            "",
        ]
        keys = self.choices.sample(keys, self.choices.randint(0, 4))

        def config(items):
            (made := Config(zip(keys, items, strict=False))).note = len(items)
            return made

        mappings = dict, dict, collections.OrderedDict, collections.UserDict
        makers = [
            *(lambda items, kind=kind: kind(zip(keys, items, strict=False)) for kind in mappings),
            lambda items: collections.defaultdict(list, zip(keys, items, strict=False)),
            *(config, list, list, Steps, lambda items: collections.deque(items, 5)),
        ]
        fixed = [tuple, lambda items: Pair(*[*items, 0, 0][:2]), Box]
        make = self.choices.choice(makers + fixed)
        pairs = [self.value(depth - 1, reachable and make not in fixed[1:]) for _ in keys]
        saved, live = (make([pair[side] for pair in pairs]) for side in (0, 1))
        if make in makers and reachable:
            if self.choices.random() < 0.5:  # it has grown since the start
                live = type(live)() if make is not makers[-1] else collections.deque(maxlen=5)
                self.kept = [
                    pair for pair in self.kept if not any(pair[0] is x for x in within(pairs))
                ]
            self.kept.append((live, saved))
        return saved, live

    def leaf(self, reachable):
        kind = self.choices.choice(["tensor", "tensor", "atom", "other"])
        if kind == "atom":
            atoms = (
                self.seed(),
                self.seed() / 7,
                str(self.seed()),
                None,
                True,
                -0.0,
                b"x",
                torch.int8,
            )
            return self.choices.choice(atoms), 0
        if kind == "tensor":
            make = self.choices.choice(tensors())
            saved, live = make(self.base()), make(self.base())
            fits = live.layout != torch.sparse_csr and not live.is_nested
            fits = fits and not (live.layout == torch.strided and 0 in live.stride())
        else:
            make = self.choices.choice(
                [
                    *(random.Random, np.random.default_rng, np.random.RandomState),
                    lambda seed: torch.Generator().manual_seed(seed),
                    lambda seed: np.random.default_rng(seed).random((3, 2)).T,
                    lambda seed: np.array([(seed, 0.5)], [("n", "i4"), ("x", "f2")]),
                    lambda seed: collections.Counter({seed: 1, "a": seed}),
                    lambda seed: {str(seed), "a", "b"},
                    lambda seed: [seed, 0.5],
                ]
            )
            saved, live, fits = make(self.seed()), make(0), True
        if reachable and fits:
            self.kept.append((live, saved))
        return saved, live

    def modules(self):
        def make(seed):
            torch.manual_seed(seed)
            layers = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
            model = torch.nn.Sequential(*layers)
            if tied:
                model[2].weight = model[0].weight
            model(torch.randn(4, 3))
            model.register_buffer("edges", torch.randn(3, 3).relu().to_sparse())
            return model

        tied = self.choices.random() < 0.5
        saved, tied = make(self.seed()), self.choices.random() < 0.5
        return saved.to(self.choices.choice([torch.float32, torch.float64])), make(0)

    def aliases(self):
        """Views that overlap when they are saved, in the new job, in both or in neither."""

        def make(overlapping):
            base = self.base().flatten()
            views = {"all": base, "again": base, "part": base[3:9], "array": base.numpy()[5:]}
            return (
                views
                if overlapping
                else {k: pickle.loads(pickle.dumps(v)) for k, v in views.items()}
            )

        together, now = self.choices.random() < 0.5, self.choices.random() < 0.5
        saved, live = make(together), make(now)
        if not together:
            for number, view in enumerate(saved.values()):
                view += number
        self.kept += [(live[key], saved[key]) for key in (live if together or not now else ["all"])]
        return saved, live


def within(value):
    yield value
    if isinstance(value, (Mapping, list, tuple, collections.deque)):
        for _, item in pairs_of(value):
            yield from within(item)
