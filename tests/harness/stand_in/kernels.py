"""Serves torch's CUDA kernels with its CPU kernels, over copies of the stand-in's memory.

All else is torch's own CUDA code: the allocators, streams, copies, pickling and NCCL's wrapper.
"""

import contextlib
import ctypes
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

# Their CUDA versions launch no kernel, or for `copy_` only sometimes.
NATIVE = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to", "copy_"),
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("_local_scalar_dense", "record_stream", "is_pinned", "_pin_memory", "_fused_sdp_choice"),
    *("_nested_view_from_buffer", "_nested_view_from_jagged", "_nested_get_jagged_dummy"),
}

cuda = ctypes.CDLL("libcuda.so.1")
cuda.stand_in_read.argtypes = [ctypes.c_void_p] * 4
cuda.stand_in_write.argtypes = [ctypes.c_void_p] * 5


class Operand:
    """A GPU tensor as a kernel on the current GPU and stream finds it."""

    def __init__(self, tensor, read=True):
        self.tensor = tensor
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = sum((size - 1) * stride for size, stride in steps) + 1 if tensor.numel() else 0
        self.elements = torch.empty(span, dtype=tensor.dtype, device="cpu")
        if read and span:
            self._move(cuda.stand_in_read)
        self.on_cpu = self.elements.as_strided(tensor.shape, tensor.stride())
        torch._C._set_conj(self.on_cpu, tensor.is_conj())
        torch._C._set_neg(self.on_cpu, tensor.is_neg())
        self.before = None

    def will_be_written(self):
        self.before = self.elements.clone()
        return self

    def write_back(self):
        if self.on_cpu.shape != self.tensor.shape:  # an out= argument that was resized
            fill(self.tensor.resize_(self.on_cpu.shape), self.on_cpu)
        elif self.elements.numel():
            self._move(cuda.stand_in_write, None if self.before is None else self.before.data_ptr())

    def _move(self, function, *more):
        stream = torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())
        place = self.tensor.data_ptr(), self.elements.nbytes, self.elements.data_ptr()
        if function(stream, *place, *more):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")


def fill(target, values):
    result = Operand(target, read=False)
    result.on_cpu.copy_(values)
    result.write_back()
    return target


@contextlib.contextmanager
def launching_on(device):
    with torch.cuda.device(device), torch._C.DisableTorchFunction():
        if cuda.cudaFree(None):  # which makes the context, as a launch would
            cuda.cudaGetLastError()
            raise RuntimeError(f"CUDA error: no kernel can be launched on {device}")
        yield


def written_by(operator, given):
    names = [a.name for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]
    if given.get("training") and "running_mean" in given:  # BatchNorm's schema leaves these out
        names += ["running_mean", "running_var"]
    return {id(tensor) for tensor in tree_leaves([given.get(name) for name in names])}


def device_for(name, given):
    tensors = [value for value in tree_leaves(given) if isinstance(value, torch.Tensor)]
    # Scalars and indices may stay on the CPU.
    devices = {t.device for t in tensors if t.is_cuda or (t.dim() and "index" not in name)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}: {devices}")
    return devices.pop() if devices else given["device"]


def serve(name, overload, *args, **kwargs):
    operator = getattr(getattr(torch.ops.aten, name), overload or "default")
    given = dict(zip((a.name for a in operator._schema.arguments), args, strict=False), **kwargs)
    written, operands = written_by(operator, given), {}

    def to_cpu(value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            if id(value) not in operands:
                operand = operands[id(value)] = Operand(value)
                if id(value) in written:
                    operand.will_be_written()
            return operands[id(value)].on_cpu
        if isinstance(value, torch.Generator):
            return None
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_gpu(value):
        if not isinstance(value, torch.Tensor):
            return value
        given = [operand.tensor for operand in operands.values() if operand.on_cpu is value]
        return given[0] if given else fill(torch.empty_like(value, device="cuda"), value)

    with launching_on(device_for(name, given)):
        args, kwargs = tree_map(to_cpu, (args, kwargs))
        results = operator(*args, **kwargs)
        for key in written & operands.keys():
            operands[key].write_back()
        return tree_map(to_gpu, results)


def launches_of(function, *args):
    """Calls torch's CUDA code, and says whether that launched a kernel, which did nothing."""
    cuda.stand_in_allow_launches(1)
    try:
        function(*args)
    finally:
        launches = cuda.stand_in_allow_launches(-1)
    return launches


def serve_copy(native, keys, target, source, non_blocking=False):
    """torch's own decides between a memcpy, temporaries and a kernel, and orders the streams."""
    if launches_of(native.call_boxed, keys, target, source, non_blocking):
        with launching_on(source.device if source.is_cuda else target.device):
            result = Operand(target).will_be_written()
            result.on_cpu.copy_(Operand(source).on_cpu if source.is_cuda else source)
            result.write_back()
            torch.cuda.current_stream(target.device).wait_stream(torch.cuda.current_stream())
    return target


def install():
    native_copy = torch.library.get_kernel("aten::copy_", "CUDA")
    library = install.library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are being replaced
        library.impl("copy_", functools.partial(serve_copy, native_copy), "CUDA", with_keyset=True)
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, full = qualified.partition("::")
            name, _, overload = full.partition(".")
            if namespace == "aten" and name not in NATIVE:
                library.m.impl(full, "CUDA", functools.partial(serve, name, overload), False)
    # Work is pending anyway, for as long as nobody waits for it.
    torch._C._cuda_sleep = functools.partial(launches_of, torch._C._cuda_sleep)
    # These have no CPU kernels to serve them.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
