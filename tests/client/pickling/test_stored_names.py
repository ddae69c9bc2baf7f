"""What a stored pickle may name: today one module and the public names, and all it ever did."""

import pickle
import pickletools
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations

import shmd
from shmd_client.pickling import rebuild
from shmd_client.pickling.pack import pack
from tests.compatibility.samples import arrays
from tests.harness.programs import run

# Add to these, and never take anything out.
FROZEN = """array fill_class handle in_module laid_out load_code mapped_array mapped_storage mapping
masked parametrized same set_attributes sparse storage tensor typed_storage view with_blocks
as_sent constructor_effects packed_weights remote_code skip_hook_ids transformers_class"""
FORMER = {
    "cached_dataset": "CachedDataset",
    "client": "Client",
    "connection.link": "_unpickle",
    "connection.listing": "PoolInfo SegmentInfo",
    "loader.context": "loader_context",
    "loader.dataloader": "DataLoader",
    "pickling.code": "fill_class in_module load_code",
    "pickling.reducers": "_rebuild_array _rebuild_mapping _rebuild_storage _rebuild_tensor",
    "sharing.cache": "Cache CacheStats",
    "sharing.cache_values": "array_at tensor_at",
    "sharing.channel": "Channel",
    "sharing.record_items": "private_object private_storage private_tensor",
    "sharing.records": "Records",
    "sharing.unpickler": "array_subclass masked same sparse",
    "sync.barrier": "Barrier",
    "sync.counter": "Counter",
    "sync.event": "Event",
    "sync.handle": "_rebuild",
    "sync.lock": "Lock",
    "sync.message": "_rebuild _restore _unspill",
    "sync.queue": "Queue",
    "tensors.parts": "parametrized",
    "torch_private": "typed",
}


def our_modules_in(data):
    texts = (argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str))
    modules = (text.split(" ")[0] for text in texts if text.startswith("shmd"))
    return {module for module in modules if module in sys.modules}


@pytest.mark.filterwarnings("ignore")
def test_a_stored_object_names_only_the_frozen_module_and_the_public_names(client):
    class Local(torch.nn.Linear):
        pass

    client.pools()
    obj = {
        **arrays(),
        "model": parametrizations.weight_norm(Local(2, 2)),
        "hook": lambda: np,
        "client": client,
        "records": client.records("r", lambda: [1]),
        "loader": shmd.DataLoader([1], num_workers=1),
        "others": [client.pools(), client.list(), shmd.NotFound("x"), shmd.CheckpointError("x")],
    }
    assert our_modules_in(pack(obj, "It").structure()) == {"shmd", rebuild.__name__}


def test_so_does_a_reference(client):
    opened = [client.lock("l"), client.queue("q"), client.cache("c", "1MiB"), client.channel("v")]
    data = bytes(ForkingPickler.dumps([client.share([torch.ones(1), np.ones(1)]), opened]))
    assert our_modules_in(data) == {"shmd", rebuild.__name__}
    assert list(map(type, pickle.loads(data)[1])) == list(map(type, opened))


def test_the_frozen_module_has_what_it_ever_had():
    own = {n for n, v in vars(rebuild).items() if getattr(v, "__module__", "") == rebuild.__name__}
    assert own == set(FROZEN.split())


def test_every_public_name_belongs_to_shmd():
    assert {getattr(shmd, name).__module__ for name in shmd.__all__} == {"shmd"}


def test_a_process_that_has_not_imported_shmd_finds_every_former_name(no_daemon):
    program = f"""
import importlib.util, pickle
for module, names in {FORMER}.items():
    for name in names.split():
        assert callable(pickle.loads(f"cshmd_client.{{module}}\\n{{name}}\\n.".encode()))
print(importlib.util.find_spec("shmd_client.sharing.other"))
"""
    assert run([sys.executable, "-c", program], no_daemon.env) == "None\n"
