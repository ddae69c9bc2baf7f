import ast
import importlib
import pkgutil
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import shmd
from shmd_client.torch_glue import patches
from shmd_client.torch_glue import private as torch_private

CLIENT = Path(torch_private.__file__).parents[1]
SOURCES = {path: ast.parse(path.read_text()) for path in CLIENT.rglob("*.py")}
del SOURCES[CLIENT / "former_names.py"]  # which has shmd's own old names
LISTED = {part for name in {*torch_private.NAMES, *patches.NAMES} for part in name.split(".")}
LISTED |= {*torch_private.TYPED_STORAGE_NAMES, *torch_private.FORMER_NAMES}
LISTED |= {*torch_private.MODULE_NAMES, *torch_private.COMPILER_NAMES, *torch_private.HOOK_TABLES}
NOT_TORCHS = {
    "_attn_implementation",
    "_auto_class",
    "_can_record_outputs",
    "_check_and_adjust_attn_implementation",
    "_check_and_adjust_experts_implementation",
    "_experts_implementation",
    "_DupFd",
    "_args_from_interpreter_flags",
    "_abc_",
    "_args",
    "_block",
    "_core",
    "_identity",
    "_daemon_id",
    "_exit",
    "_extra_reducers",
    "_get_hub",
    "_getframe",
    "_current_frames",
    "_inheriting",
    "_is_owned",
    "_make",
    "_pa_array",
    "_asdict",
    "_replace",
    "_still_held",
}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def names_in(tree):
    """Those that it takes from elsewhere, and those that it defines."""
    used, defined = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                defined.add(node.attr)
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                used.add(name)
            case ast.Constant(value=str(name)):
                used.add(name)
            case ast.ImportFrom(module=str(name)) | ast.alias(name=name):
                used.update(name.split("."))
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
            ):
                defined.add(name)
    return used, defined


def test_every_private_name_that_the_client_uses_is_its_own_or_listed():
    found = [names_in(tree) for tree in SOURCES.values()]
    used, defined = (set().union(*sets) for sets in zip(*found, strict=True))
    assert set(filter(is_private, used - defined - NOT_TORCHS - LISTED)) == set()
    assert "_untyped_storage" in used - defined


def test_every_private_method_of_torch_that_the_client_overrides_is_listed():
    overridden = set()
    for path in SOURCES:
        parts = path.relative_to(CLIENT.parent).with_suffix("").parts
        module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
        for kind in vars(module).values():
            if isinstance(kind, type) and kind.__module__ == module.__name__:
                bases = [base for base in kind.__mro__ if base.__module__.startswith("torch")]
                overridden |= {n for n in vars(kind) if any(n in vars(base) for base in bases)}
    assert "_source_rank" in overridden
    assert set(filter(is_private, overridden - LISTED - {"_abc_impl"})) == set()  # abc's own


def test_this_torch_has_every_name():
    for name in torch_private.NAMES:
        if "CUDA" not in name or torch.version.cuda:
            assert torch_private.find(name) is not None


def without(me, name, use):
    """As a process whose torch never had the name. Returns what `use` raised."""
    owner, _, leaf = name.rpartition(".")
    delattr(pkgutil.resolve_name(owner), leaf)
    for module in [module for module in sys.modules if module.startswith("shmd_client.loader")]:
        del sys.modules[module]
    for alias in torch_private._ALIASES:
        vars(torch_private).pop(alias, None)
    importlib.reload(torch_private)
    assert me.client.acquire("x", 1).item() == 0
    assert me.client.share({"w": torch.ones(1)})["w"].item() == 1
    with pytest.raises(shmd.ShmdError) as raised:
        use(me.client)
    return str(raised.value)


def use_the_loader(client):
    importlib.import_module("shmd_client.loader.dataloader")


def use_the_backend(client):
    torch.distributed.init_process_group(
        "shmd", store=torch.distributed.HashStore(), rank=0, world_size=1
    )


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("torch._neg_view", lambda client: client.share(torch.tensor([1j]).conj().imag)),
        ("torch._utils._rebuild_sparse_tensor", lambda client: client.share(torch.nn.Linear(1, 1))),
        (
            "torch._C._construct_storage_from_data_pointer",
            lambda _: torch_private.storage_at(0, "cpu", 0),
        ),
        ("torch.utils.data._utils.collate.collate_tensor_fn", use_the_loader),
        ("torch._utils.ExceptionWrapper", use_the_loader),
        pytest.param(
            "torch._C._jit_debug_module_iterators",
            lambda _: shmd.private_bytes(torch.jit.trace(torch.nn.ReLU(), torch.ones(1))),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no TorchScript"),
        ),
        ("torch._C._autograd._profiler_enabled", use_the_backend),
        ("torch.distributed.BroadcastOptions", use_the_backend),
        ("torch.distributed.Work._source_rank", use_the_backend),
        ("torch.distributed.ProcessGroupGloo._Options", use_the_backend),
    ],
)
def test_a_missing_name_fails_only_its_feature_and_is_named(module_daemon, rank, name, use):
    message = rank(module_daemon).run(without, name, use)
    assert f"has no {name}, which shmd needs for {torch_private.NAMES[name]}." in message


def test_a_first_save_imports_nothing_so_a_signal_handler_may_make_it(module_daemon, rank):
    def first_save(me):
        attempts = []
        sys.meta_path.insert(0, types.SimpleNamespace(find_spec=lambda n, *_: attempts.append(n)))
        me.client.channel("first").publish({"w": torch.ones(2)})
        me.client.queue("q").put(me.client.share(torch.nn.Linear(1, 1)))
        return attempts

    assert rank(module_daemon).run(first_save) == []
