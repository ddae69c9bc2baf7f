"""Seeded random calls of every collective, each made through shmd and through gloo."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
WIDE_UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
DTYPES = [*FLOATS, *COMPLEX, *INTEGERS, *WIDE_UNSIGNED, torch.bool]
# In older releases gloo lacks the list form, and in the other it sums whatever the op.
GLOO_CAN_REDUCE_SCATTER = torch.__version__ >= (2, 13)


class Case:
    """Makes the same choices in every rank, and for both backends."""

    def __init__(self, seed, me, group):
        self.random = pick = random.Random(seed)
        self.rank, self.size, self.group = me.rank, me.size, group
        self.ours = group is None
        self.dtype = pick.choice(DTYPES)
        self.root = pick.randrange(me.size)
        self.later = pick.random() < 0.3
        # Around a vector, the one-round limit and a buffer, and now and then past a stage.
        nbytes = pick.choice([0, 8, 70, 4096, 20_000, 300_000, 1_200_000])
        nbytes = 4_400_000 if pick.random() < 0.02 else int(nbytes * pick.uniform(0.8, 1.2))
        inner = pick.choice([(), (3,), (2, 5)])
        self.shape = (nbytes // self.dtype.itemsize // math.prod(inner), *inner)
        self.op = pick.choice(self._ops())
        # gloo lacks some dtypes and mishandles some strides, so it gets the same values plainly.
        self.carrier = torch.int64 if self.dtype in (*WIDE_UNSIGNED, torch.int16) else self.dtype
        self._own = random.Random(f"{seed} {me.rank}")
        self._values = torch.Generator().manual_seed(seed * 8 + me.rank)

    def _ops(self):
        ordered = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        if self.dtype in COMPLEX:
            return [ReduceOp.SUM]
        if self.dtype in FLOATS:
            return [*ordered, ReduceOp.AVG]
        return [*ordered, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]

    def tensor(self, rows=None):
        """Small whole numbers, so that no order of summing rounds."""
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        low = -2 if self.dtype.is_signed else 0
        values = torch.randint(low, 3, shape, generator=self._values, dtype=torch.int8)
        values = (
            values.to(self.dtype) * (1 + 2j) if self.dtype in COMPLEX else values.to(self.dtype)
        )
        layout = self._own.choice(["dense", "dense", "stepped", "transposed", "narrowed"])
        if not self.ours:
            return values.to(self.carrier)
        if layout == "dense":
            return values
        if layout == "stepped":
            room = values.new_empty((*shape, 2))[..., 1]
        elif layout == "transposed":
            room = values.new_empty(shape[::-1]).permute(*reversed(range(len(shape))))
        else:
            room = values.new_empty((*shape[:-1], shape[-1] + 1))[..., 1:]
        return room.copy_(values)

    def tensors(self):
        return [self.tensor() for _ in range(self.size)]

    def call(self, collective, *args, **options):
        if not self.ours:  # not all of torch's wrappers do this
            args = [_real(arg) for arg in args]
        work = collective(*args, **options, group=self.group, async_op=self.later)
        if self.later:
            work.wait()

    def reduce(self, collective, result, *args, **options):
        by_hand = self.op == ReduceOp.AVG and not self.ours
        self.call(collective, result, *args, **options, op=ReduceOp.SUM if by_hand else self.op)
        return [result / self.size if by_hand else result]


def _real(value):
    if isinstance(value, list):
        return [_real(item) for item in value]
    return torch.view_as_real(value) if torch.is_tensor(value) and value.is_complex() else value


def all_reduce(case):
    return case.reduce(dist.all_reduce, case.tensor())


def reduce(case):
    result = case.reduce(dist.reduce, case.tensor(), dst=case.root)
    return result if case.rank == case.root else []


def reduce_scatter(case):
    output, inputs = case.tensor(), case.tensors()
    if case.ours or GLOO_CAN_REDUCE_SCATTER:
        return case.reduce(dist.reduce_scatter, output, inputs)
    return [case.reduce(dist.all_reduce, torch.stack(inputs))[0][case.rank]]


def reduce_scatter_tensor(case):
    whole = case.tensor(case.shape[0] * case.size)
    if case.ours or GLOO_CAN_REDUCE_SCATTER:
        return case.reduce(dist.reduce_scatter_tensor, case.tensor(), whole)
    return [case.reduce(dist.all_reduce, whole)[0].tensor_split(case.size)[case.rank]]


def broadcast(case):
    case.call(dist.broadcast, tensor := case.tensor(), case.root)
    return [tensor]


def all_gather(case):
    case.call(dist.all_gather, outputs := case.tensors(), case.tensor())
    return outputs


def all_gather_into_tensor(case):
    whole = case.tensor(case.shape[0] * case.size)
    case.call(dist.all_gather_into_tensor, whole, case.tensor())
    return [whole]


def gather(case):
    outputs = case.tensors() if case.rank == case.root else None
    case.call(dist.gather, case.tensor(), outputs, case.root)
    return outputs or []


def gather_single(case):
    whole = case.tensor(case.shape[0] * case.size) if case.rank == case.root else None
    if case.ours and hasattr(dist, "gather_single"):
        case.call(dist.gather_single, case.tensor(), whole, case.root)
    else:  # gloo lacks it, as do older releases of torch
        parts = None if whole is None else list(whole.tensor_split(case.size))
        case.call(dist.gather, case.tensor(), parts, case.root)
    return [] if whole is None else [whole]


def scatter(case):
    inputs = case.tensors() if case.rank == case.root else None
    case.call(dist.scatter, tensor := case.tensor(), inputs, case.root)
    return [tensor]


def _uneven_rows(case):
    ranks = range(case.size)
    rows = [[case.random.randint(0, case.shape[0]) for _ in ranks] for _ in ranks]
    return rows[case.rank], [row[case.rank] for row in rows]


def all_to_all_single(case):
    gives, expects = _uneven_rows(case)
    output = case.tensor(sum(expects))
    case.call(dist.all_to_all_single, output, case.tensor(sum(gives)), expects, gives)
    return [output]


def all_to_all(case):
    gives, expects = _uneven_rows(case)
    inputs, outputs = [case.tensor(n) for n in gives], [case.tensor(n) for n in expects]
    if case.ours:
        case.call(dist.all_to_all, outputs, inputs)
        return outputs
    # gloo's list form takes only equal sizes.
    case.call(
        dist.all_to_all_single, whole := torch.cat(outputs), torch.cat(inputs), expects, gives
    )
    return list(whole.split(expects))


def send_and_receive(case):
    peers = [peer for peer in range(case.size) if peer != case.rank]
    inputs, outputs = case.tensors(), case.tensors()
    works = [dist.isend(inputs[peer], peer, case.group) for peer in peers]
    works += [dist.irecv(outputs[peer], peer, case.group) for peer in peers]
    for work in works:
        work.wait()
    return outputs


COLLECTIVES = [
    *(all_reduce, reduce, reduce_scatter, reduce_scatter_tensor, broadcast, all_gather),
    *(all_gather_into_tensor, gather, scatter, all_to_all_single, all_to_all, send_and_receive),
    gather_single,
]


def compare(me, seeds):
    gloo = dist.new_group(backend="gloo")
    for seed in seeds:
        collective = COLLECTIVES[seed % len(COLLECTIVES)]
        case = Case(seed, me, None)
        ours, theirs = collective(case), collective(Case(seed, me, gloo))
        for mine, expected in zip(ours, theirs, strict=True):
            about = f"seed {seed}: {collective.__name__} {case.dtype} {case.shape} {case.op}"
            assert torch.equal(mine, expected.to(case.dtype)), about


@pytest.mark.parametrize("layout", ["a", "aa", "aaa", "aaaa", "aaaaa", "ab", "aba", "abcba"])
def test_every_collective_gives_what_gloo_gives(world, layout):
    first = 1000 * len(layout) + 200 * len(set(layout))
    world(layout).run(compare, range(first, first + 10 * len(COLLECTIVES)))
