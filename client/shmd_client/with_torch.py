"""torch's tensors, storages and modules over the core's bytes. The core uses these names."""

from torch import OutOfMemoryError as OutOfMemoryError
from torch import UntypedStorage as UntypedStorage

from shmd_client.objects.gpu_load import ToGpu as ToGpu
from shmd_client.objects.gpu_load import allocate_in_place_of as allocate_in_place_of
from shmd_client.objects.gpu_load import empty_cache as empty_cache
from shmd_client.pickling.buffers import make_buffers_private as make_buffers_private
from shmd_client.pickling.gpu_copies import copy_with_gpu as copy_with_gpu
from shmd_client.pickling.gpu_copies import finish_gpu_work as finish_gpu_work
from shmd_client.pickling.parts import KINDS as KINDS
from shmd_client.pickling.parts import hidden_in as hidden_in
from shmd_client.pickling.parts import involves_a_segment as involves_a_segment
from shmd_client.pickling.parts import storage_by_value as storage_by_value
from shmd_client.pickling.parts import take_apart as take_apart
from shmd_client.torch_glue.tensors import bytes_of as bytes_of
from shmd_client.torch_glue.tensors import host_bytes as host_bytes
from shmd_client.torch_glue.tensors import private_storage as private_storage
from shmd_client.torch_glue.tensors import restore as restore
from shmd_client.torch_glue.tensors import sparse as sparse
from shmd_client.torch_glue.tensors import storage_over as storage_over
from shmd_client.torch_glue.tensors import uninitialised as uninitialised
from shmd_client.torch_glue.tensors import view as view
