"""The ProcessGroup: turns torch's calls into reductions, exchanges and messages."""

import datetime
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmd_client.distributed.collectives import plans
from shmd_client.distributed.fallbacks import Fallbacks
from shmd_client.distributed.membership import Membership
from shmd_client.distributed.views import Foreign, awaited
from shmd_client.distributed.work import TORCH_KEEPS_RESULTS, returning_proxy, seconds
from shmd_client.torch_glue import private as torch_private
from shmd_client.torch_glue.compiling import untraced
from shmd_protos.errors import InvalidRequest

Tensors = list[Tensor]

# How long a process that is exiting gives to calls that it never waited for.
_EXIT_SECONDS = 2.0
_NOT_OPTIONS = {dist.ReduceOp, dist.ReduceOp.RedOpType, datetime.timedelta, int}


class _ShortForm(Exception):
    """A call such as `allreduce(tensor, op)`, which torch's binding turns into the full form."""


def _routed(method: Callable[..., Any]) -> Any:
    """Sends what shmd does not handle to the fallback backends, and shows calls to the profiler."""
    name, accepted = method.__name__, set(inspect.signature(method).parameters)

    # It must not have the method's name. For a short form torch's binding calls the override again,
    # and pybind11 skips an override when the calling frame is named after it.
    @functools.wraps(method)
    def route(self: "Group", *args: Any, **keywords: Any) -> Any:
        try:
            if keywords and not accepted.issuperset(keywords):
                raise _ShortForm
            if torch_private.is_profiling():
                with torch.profiler.record_function(f"shmd:{name}"):
                    return method(self, *args, **keywords)
            return method(self, *args, **keywords) if keywords else method(self, *args)
        except Foreign:
            given = [args, list(keywords.values())]
            if (plain := awaited(given)) is not given:
                return route(self, *plain[0], **dict(zip(keywords, plain[1], strict=True)))
            self.fallbacks.bind(given)
            group = self.fallbacks.group
        except _ShortForm:
            group = self
        known = name if hasattr(dist.ProcessGroup, name) else _FORMER_NAMES[name]
        return getattr(dist.ProcessGroup, known)(group, *args, **keywords)

    return untraced(route) if TORCH_KEEPS_RESULTS else returning_proxy(route)


def _only(items: Any, options: Any = None) -> Any:
    if type(options) in _NOT_OPTIONS or (type(items) is not list and isinstance(items, Tensor)):
        raise _ShortForm
    if len(items) != 1:
        raise Foreign
    return items[0]


class Group(dist.ProcessGroup):
    """The process group of the "shmd" backend. Its methods are those of torch's ProcessGroup.

    A collective raises Mismatch if the ranks disagree about it, PeerDied if one of them has gone,
    Timeout after the group's timeout with no progress, and InvalidRequest for a bad argument.
    """

    def __init__(self, request: Any, options: Any) -> None:
        self._index, self._size = request.group_rank, request.group_size
        super().__init__(self._index, self._size)  # type: ignore[call-arg]
        self._store, self._name, self._description = request.store, request.group_id, ""
        self._membership = membership = Membership(request)
        self._run, self._post = membership.run, membership.post
        self.spans_nodes = membership.spans_nodes
        weakref.finalize(self, membership.leave, _EXIT_SECONDS, _EXIT_SECONDS)
        self.fallbacks = Fallbacks(self, request, options, membership.members)
        # This keeps the store as it is until all ranks are done with it.
        membership.transport().run("init_process_group", [plans.BARRIER], None)
        self.fallbacks.add_nccl_when_cuda_starts()
        # The device_id that it was made with, or else the default group's. Not bound_device_id:
        # given that, torch makes subgroups by splitting NCCL's communicator, behind our back.
        self._gpu: torch.device | None = getattr(dist.group.WORLD, "_gpu", None)

    def _get_backend(self, device: torch.device) -> Any:
        """torch tells a group that is written in Python its device_id only by asking for this."""
        if device.type == "cuda" and self not in torch_private.finished_groups:
            self._gpu = device
            self.fallbacks.add_nccl()
        self.fallbacks.bind(device)
        return super()._get_backend(device)

    def _start_coalescing(self, device: torch.device) -> None:
        self.fallbacks.bind(device)
        torch_private.start_coalescing(self, device)

    @_routed
    def allreduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        step = plans.reduce(_only(tensors, opts), opts)
        return self._run("all_reduce", [step], tensors, opts)

    @_routed
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        steps = [plans.reduce(tensor, opts, len(tensors)) for tensor in tensors]
        return self._run("all_reduce", steps, tensors, opts)

    @_routed
    def reduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        tensor, root = _only(tensors, opts), self._root(opts)
        step = plans.reduce(tensor, opts, root=root, wanted=root == self._index)
        return self._run("reduce", [step], tensors, opts)

    @_routed
    def broadcast(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        step = plans.broadcast(_only(tensors, opts), self._root(opts), self._index, self._size)
        return self._run("broadcast", [step], tensors, opts)

    @_routed
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        step = plans.all_gather(_only(inputs, opts), _only(outputs), self._size)
        return self._run("all_gather", [step], outputs[0], opts)

    @_routed
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        if len(outputs) != self._size or any(len(row) != len(inputs) for row in outputs):
            raise InvalidRequest(
                f"all_gather_coalesced needs {self._size} output lists of {len(inputs)} tensors"
            )
        columns = zip(inputs, *outputs, strict=True)
        steps = [plans.all_gather(one, parts, self._size, len(inputs)) for one, *parts in columns]
        return self._run("all_gather", steps, [tensor for row in outputs for tensor in row], opts)

    @_routed
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        step = plans.all_gather(input, output, self._size)
        return self._run("all_gather", [step], [output], opts)

    @_routed
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        pairs = zip(inputs, outputs, strict=True)
        steps = [plans.all_gather(*pair, self._size, len(inputs)) for pair in pairs]
        return self._run("all_gather", steps, outputs, opts)

    @_routed
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        tensor, root = _only(inputs, opts), self._root(opts)
        parts = _only(outputs) if root == self._index else None
        step = plans.gather(tensor, parts, root, self._size)
        return self._run("gather", [step], parts or [], opts)

    @_routed
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        root = self._root(opts)
        step = plans.gather(input, output if root == self._index else None, root, self._size)
        return self._run("gather", [step], [output], opts)

    @_routed
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> dist.Work:
        tensor, root = _only(outputs, opts), self._root(opts)
        parts = _only(inputs) if root == self._index else None
        return self._run("scatter", [plans.scatter(parts, tensor, root, self._size)], outputs, opts)

    @_routed
    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = None
    ) -> dist.Work:
        output = _only(outputs, opts)
        step = plans.reduce_scatter(_only(inputs), output, opts, self._size)
        return self._run("reduce_scatter", [step], outputs, opts)

    @_routed
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        step = plans.reduce_scatter(input, output, opts, self._size)
        return self._run("reduce_scatter", [step], [output], opts)

    @_routed
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        pairs = zip(inputs, outputs, strict=True)
        steps = [plans.reduce_scatter(*pair, opts, self._size, len(inputs)) for pair in pairs]
        return self._run("reduce_scatter", steps, outputs, opts)

    @_routed
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        step = plans.all_to_all(inputs, outputs, self._size)
        return self._run("all_to_all", [step], outputs, opts)

    @_routed
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> dist.Work:
        step = plans.all_to_all(input, output, self._size, input_split_sizes, output_split_sizes)
        return self._run("all_to_all", [step], [output], opts)

    @_routed
    def barrier(self, opts: Any = None) -> dist.Work:
        if isinstance(opts, datetime.timedelta):
            raise _ShortForm
        if opts is not None and opts.device is not None and opts.device.type == "cuda":
            self.fallbacks.add_nccl()  # which the ranks that have started CUDA will use
            raise Foreign
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        return self._run("barrier", [plans.BARRIER], [], opts)

    @_routed
    def send(self, tensors: Tensors, peer: int, tag: int) -> dist.Work:
        return self._post("send", _only(tensors), self._checked(peer), tag, self.fallbacks.group)

    @_routed
    def recv(self, tensors: Tensors, peer: int, tag: int) -> dist.Work:
        return self._post("recv", _only(tensors), self._checked(peer), tag, self.fallbacks.group)

    @_routed
    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self._post("recv", _only(tensors), None, tag, self.fallbacks.group)

    def getBackendName(self) -> str:
        return "shmd"

    def getGroupName(self) -> str:
        return str(self._name)

    @untraced
    def setGroupName(self, name: str) -> None:
        self._name = name
        self.fallbacks.set_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @untraced
    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._membership.transport().timeout = seconds(timeout, math.inf)
        self.fallbacks.set_timeout(timeout)

    @untraced
    def shutdown(self) -> None:
        self._membership.leave(math.inf, _EXIT_SECONDS)
        self.fallbacks.close("shutdown")

    @untraced
    def abort(self) -> None:
        self._membership.leave(0, 0)
        self.fallbacks.close("abort")

    def _root(self, options: Any) -> int:
        return self._checked(0 if options is None else options.rootRank)

    def _checked(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise InvalidRequest(f"a group of {self._size} has no rank {rank}")
        return rank


@untraced
def create(request: Any, options: Any) -> Group:
    return Group(request, options)


torch_private.shut_down_when_destroyed(Group)

# Before torch 2.13.
_FORMER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}
for _name, _former in _FORMER_NAMES.items():
    setattr(Group, _former, vars(Group)[_name])
