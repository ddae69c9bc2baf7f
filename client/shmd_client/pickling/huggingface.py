"""Does for an unpickled transformers model what constructing it does to the rest of the process.

Unpickling skips `__init__`, where transformers fills the table of a class's optional outputs and
loads attention kernels, and `from_pretrained`, which imports remote code and quantisers' kernels.
A reader imports transformers here only for a pickle that is about to do so anyway.
"""

import contextlib
import copy
import dis
import functools
import importlib
import io
import logging
import os
import random
import sys
import types
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_REMOTE = "transformers_modules."
_MODELING = "transformers.modeling_utils"
# The modules and classes of the tables in which a program can register an attention of its own.
_ATTENTION_TABLES = (
    (_MODELING, "AttentionInterface"),
    ("transformers.masking_utils", "AttentionMaskInterface"),
)
_KERNEL_LOADERS = (
    "_check_and_adjust_attn_implementation",
    "_check_and_adjust_experts_implementation",
)
# The ways to compute attention and experts that have nothing to load.
_BUILT_IN = {"None", "eager", "sdpa", "grouped_mm", "batched_mm"}

# By class, the ways in which this process has had it set up.
_done = weakref.WeakKeyDictionary[type, set[object]]()


def is_model(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get(_MODELING), "PreTrainedModel", ()))


def describe(model: Any, kind: Any) -> tuple[Any, ...]:
    """The arguments of `prepare`."""
    config, quantizer = model.config, vars(model).get("hf_quantizer")
    _note_constructed(model)
    name = str(config._attn_implementation)
    tables = [_attention_table(*where) for where in _ATTENTION_TABLES]
    # A name with a slash is that of a kernel on the Hub, which transformers loads by itself.
    own = [(table, table().get(name)) for table in tables if "/" not in name]
    attention = [(table, name, found) for table, found in own if found and _is_foreign(found)]
    patching = sys.modules.get("transformers.monkey_patching")
    recorders = kind._can_record_outputs if patching and patching.get_patch_mapping() else None
    return kind, config, quantizer, attention, recorders


def prepare(kind: Any, config: Any, quantizer: Any, attention: list[Any], recorders: Any) -> None:
    """`recorders` are the class's optional outputs, where patches may have changed them."""
    for table, name, function in attention:
        if name not in table():
            table.register(name, function)
    if recorders:
        kind._can_record_outputs.update(recorders)
    if (kernels := _kernels_of(config)) not in (done := _done.setdefault(kind, set())):
        _run_base_constructor(kind, config)
        done.add(kernels)
    if type(quantizer) not in done:
        # Constructing every layer takes as long as a whole load, so only where that can matter.
        if quantizer or _is_foreign(kind) or _sets_globals(kind.__module__):
            _rehearse(kind, config, quantizer)
        done.add(type(quantizer))


def _run_base_constructor(kind: Any, config: Any) -> None:
    """On a blank instance, which skips the slow steps that would change only itself."""

    def run(**skipped: Any) -> None:
        vars(blank := kind.__new__(kind)).update(skipped, can_generate=bool)
        sys.modules[_MODELING].PreTrainedModel.__init__(blank, copy.copy(config))

    if not _BUILT_IN.issuperset(_kernels_of(config)):
        # If the kernel is missing here, `forward` will say so.
        with _undisturbed(), contextlib.suppress(ValueError, ImportError):
            return run()
    run(**dict.fromkeys(_KERNEL_LOADERS, lambda name, *more, **options: name))


def _rehearse(kind: Any, config: Any, quantizer: Any) -> None:
    """Builds the model with no weights. One that needs more arguments or values stops short."""
    import torch

    with _undisturbed(), contextlib.suppress(Exception), torch.device("meta"):
        model = kind(copy.deepcopy(config))
        for part in filter(is_model, model.modules()):
            _note_constructed(part)
        if quantizer:
            copy.deepcopy(quantizer).preprocess_model(model=model, dtype=config.dtype)


def _note_constructed(model: Any) -> None:
    _done.setdefault(type(model), set()).add(type(vars(model).get("hf_quantizer")))


def _kernels_of(config: Any) -> tuple[str, str]:
    return str(config._attn_implementation), str(getattr(config, "_experts_implementation", None))


def _attention_table(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _is_foreign(code: object) -> bool:
    return not str(getattr(code, "__module__", "")).startswith("transformers.")


@functools.cache
def _sets_globals(module: str) -> bool:
    """Whether one of its functions assigns to a global variable, as a kernel's loader does."""
    functions = (f for f in vars(sys.modules[module]).values() if type(f) is types.FunctionType)
    own = (f.__code__ for f in functions if f.__module__ == module)
    return any(dis.opmap["STORE_GLOBAL"] in code.co_code[::2] for code in own)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Leaves the random generators and the default dtype as they were, and the logs empty."""
    import torch

    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("ignore")
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


# Remote code: that which comes with a model's files, and which transformers copies to its cache.


def is_remote(code: Any) -> bool:
    return str(code.__module__).startswith(_REMOTE)


def describe_remote(code: Any) -> tuple[Any, ...]:
    """The arguments of `import_remote`, for a class or a function."""
    sources = _sources_of(sys.modules[code.__module__])
    return code.__module__, code.__qualname__, sources, vars(code).get("_auto_class")


@functools.cache
def _sources_of(module: Any) -> dict[str, bytes]:
    """A reader on another node, or in another container, has a cache without them."""
    from transformers.dynamic_module_utils import get_relative_import_files

    files = map(Path, [module.__file__, *get_relative_import_files(module.__file__)])
    return {file.name: file.read_bytes() for file in files}


def import_remote(module: str, name: str, sources: dict[str, bytes], auto_class: str | None) -> Any:
    from transformers import dynamic_module_utils as remote
    from transformers.utils.hub import HF_MODULES_CACHE

    if module not in sys.modules:
        path = Path(*module.split("."))
        remote.create_dynamic_module(path.parent)
        for file, source in sources.items():
            if not (target := Path(HF_MODULES_CACHE, path.parent, file)).exists():
                # Whole or not at all, since other readers are doing the same.
                (partial := target.with_suffix(f".{os.urandom(8).hex()}")).write_bytes(source)
                partial.replace(target)
                importlib.invalidate_caches()
        remote.get_class_in_module("__name__", f"{path}.py")
    found = functools.reduce(getattr, name.split("."), sys.modules[module])
    if auto_class:
        found.register_for_auto_class(auto_class)  # so that save_pretrained copies the code
    return found
