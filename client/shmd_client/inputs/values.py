"""Digests of code, and of the values that it can reach, which are the same in every process.

Pickles would not do: they vary with addresses and hash seeds, they refuse locks and open files, and
they would not say which value differs. So objects are walked, and each variable and attribute gets
a digest under a label such as `args.width`. The user's own functions and classes are followed.
Installed ones count by name.
"""

import collections
import copyreg
import functools
import inspect
import os
import random
import re
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from shmd_client.inputs import attributes, bulk, code, ranks
from shmd_client.inputs.attributes import MISSING
from shmd_client.inputs.bulk import ATOMS, digest
from shmd_client.inputs.earlier import Earlier

# Past this, further labels would only make the record large. Their values still count.
_MAX_LABELS = 2000
# A walk goes twice this deep on Python's stack, and keeps what is deeper in a list for later.
_DEPTH = 20
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
# Code that uses one of these may reach a global, a module or an option without naming that.
_FIND_GLOBALS = {("globals",), ("eval",), ("exec",), ("sys", "modules")}
_FIND_MODULES = {"import_module", "__import__"}
_FIND_OPTIONS = {"parse_args", "parse_known_args", "parse_args_into_dataclasses"}
# The other members that start with "__" are Python's and the decorators' own tables.
_METHODS = (types.FunctionType, staticmethod, classmethod, type(functools.cache(int)))
_NOT_VARIABLES = ("__name__", "__builtins__", "__doc__", "__package__", "__spec__")


class Values:
    """Walks what `add` is given. Large values are read once for all walks that share a `memo`."""

    def __init__(self, memo: bulk.Memo | None = None, earlier: Earlier | None = None) -> None:
        self.digests: dict[str, str] = {}
        # The numbers that may be ranks, and whether their names leave no doubt.
        self.ranks: dict[str, tuple[int, bool]] = {}
        # Whatever may be a path, and whether the code names it itself.
        self.texts: dict[str, bool] = {}
        self.imports: dict[str, None] = {}
        # All the code that is in the digests.
        self.bodies: set[types.CodeType] = set()
        # The ids of the objects that may read a file, and do not say which.
        self.handles: dict[str, int] = {}
        # Whether a function will answer from what it has remembered, and so open no file.
        self.has_cached_calls = False
        self.generators: dict[str, Any] = {}
        # The values of the variables that the code names, and where the global ones are.
        self.variables: list[object] = []
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.memo = memo or bulk.Memo()
        self._earlier = earlier or Earlier()
        # By id, with the object, which must not be freed and have its id used again.
        self._seen: dict[tuple[object, ...], tuple[object, str]] = {}
        self._repeats: collections.Counter[str] = collections.Counter()
        self._reads_environment = False
        self._searched: dict[int, dict[str, Any]] = {}
        self._root: object = None
        self._depth, self._deeper = 0, list[object]()

    def add(self, label: str, value: object) -> "Values":
        self._root = getattr(value, "__func__", value) if callable(value) else None
        self._named(label, "", value)
        for scope in list(self._searched.values()):
            for name in [text for text in self.texts if text in scope and text[:2] != "__"]:
                self._named(name, name, scope[name], direct=True)
        for text in self.texts:  # such as Hydra's "models.Net"
            module, _, name = text.replace(":", ".").rpartition(".")
            if callable(getattr(sys.modules.get(module), "__dict__", {}).get(name)):
                self.imports[module] = None
        for key in _variables_named(self.texts, self._reads_environment):
            self._named(f"${key}", key, os.environ[key], direct=True)
        if (torch := sys.modules.get("torch")) and torch.get_default_dtype() != torch.float32:
            self.digests["torch.get_default_dtype()"] = str(torch.get_default_dtype())
        return self

    def code(self) -> list[object]:
        """The functions and other callables that have been walked."""
        walked = (v[0] if type(v) is tuple and v else v for v, _ in self._seen.values())
        return list(filter(callable, walked))

    def _named(self, label: str, name: str, value: object, direct: bool = False) -> str:
        """Gives the value its own entry if it has a label, and otherwise returns its digest."""
        if name and ranks.tells_apart(name, value):
            if (number := ranks.number_in(value)) != -1:
                self.ranks[self._unique(label or name)] = number, ranks.is_certain(name, value)
            return ""
        if direct and isinstance(value, (str, PurePath)):
            self.texts[str(value)] = True
        if not label or (len(self.digests) >= _MAX_LABELS and not direct):
            return self._digest(value, "")
        self.digests[label := self._unique(label)] = ""
        self.digests[label] = self._digest(value, label)
        return ""

    def _unique(self, label: str) -> str:
        label = label[:200]
        self._repeats[label] += 1
        return label if self._repeats[label] == 1 else f"{label}#{self._repeats[label]}"

    def _digest(self, value: Any, label: str) -> str:
        kind = type(value)
        if kind is str or issubclass(kind, PurePath):
            text = str(value)
            self.texts.setdefault(text, False)
            return "device" if ranks.is_device(text) else digest(isinstance(value, str), text)
        if kind in ATOMS and not (kind is bytes and len(value) > bulk.LARGE):
            return digest(value)
        if known := self._seen.get(key := (id(value),)):
            return known[1]
        if self._depth == 2 * _DEPTH:
            self._deeper.append(value)
            return "deeper"
        self._seen[key] = value, label or "itself"
        self._depth += 1
        try:
            found = self._compound(value, label)
            while self._depth == _DEPTH and self._deeper:
                found = digest(found, self.plain(self._deeper.pop()))
        except Exception:
            # Any of an object's methods may raise. What cannot be read is like nothing else.
            found = os.urandom(8).hex()
        self._depth -= 1
        self._seen[key] = value, digest(found, label) if label else found
        return found

    def _compound(self, value: Any, label: str) -> str:
        kind, value = type(value), self._earlier.container(value)
        if kind in (list, tuple):
            return digest(kind is list, self._items(value, label))
        if kind is dict:
            return self._entries(value, label, "[{!r}]")
        if issubclass(kind, (set, frozenset)):
            return digest("set", sorted(self._digest(item, "") for item in value))
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return self._function(value.__func__, value.__self__)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        if kind is types.GeneratorType and value.gi_frame:
            state = {"at": value.gi_frame.f_lasti, **value.gi_frame.f_locals}
            return self._code(value.gi_code, value.gi_frame.f_globals, state, whole=state)
        if kind in (staticmethod, classmethod, property, functools.cached_property):
            return self.plain(attributes.function_in(value))
        if value is os.environ:
            self._reads_environment = True
            return "environment"
        if bulk.is_generator(value) and not issubclass(kind, random.SystemRandom):  # with no state
            self.generators[label] = value
        if (array := self.memo.array(value, self)) is not None:
            return array
        return self._object(value, label)

    def _items(self, items: Any, label: str) -> object:
        if len(items) > bulk.FEW:
            return self.memo.long(items, self)
        return [
            self._named("" if not label or _is_flat(item) else f"{label}[{place}]", "", item)
            for place, item in enumerate(items)
        ]

    def _entries(self, entries: Mapping[Any, Any], label: str, form: str) -> str:
        """An object's attributes have only their labels, since some are added at first use."""
        if len(entries) > (bulk.FEW if form[0] == "[" else _MAX_LABELS):
            return self.memo.long(entries, self)
        pairs = list(entries.items())
        if not all(isinstance(key, str) for key, _ in pairs):
            return digest(self._items(list(entries), ""), self._items(list(entries.values()), ""))
        found = [(k, self._named(label and label + form.format(k), k, v)) for k, v in pairs]
        return digest([pair for pair in found if pair[1] or form[0] == "["])

    def plain(self, value: object) -> str:
        """A digest with no labels inside it."""
        return self._digest(value, "")

    def _object(self, value: Any, label: str) -> str:
        """By the parts that pickle would store, or failing that by whatever can be seen."""
        kind, torch = type(value), sys.modules.get("torch")
        state = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
        state = state if type(state) is dict else {}
        if torch and kind is torch.device:
            return "device"
        if attributes.package_of(kind) in ("logging", "tqdm"):
            return self.plain(state.get("iterable"))
        if torch and issubclass(kind, torch.nn.Module):
            label = ""  # it has hundreds of attributes
        if "__wrapped__" in state and callable(value):
            return digest(self._class(kind), self.plain(state["__wrapped__"]), self._cached(value))
        if code.is_ours(kind.__module__):
            wanted = ("name", "dataset", "transform", "_block")
            state = {name: state[name] for name in wanted if name in state}
            return digest(kind.__name__, self._entries(state, label, ".{}"))
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:
            reduced = None, (), attributes.visible_state(value, state)
            if reduced[2] is None:
                self.handles[label or self._unique(kind.__name__)] = id(value)
        if isinstance(reduced, str):
            return digest(self._class(kind), reduced)
        _, arguments, stored, items, entries = (*reduced, None, None, None)[:5]
        if isinstance(value, functools.partial):
            arguments, stored = value.args, {"func": value.func, **value.keywords}
            self.texts.update((str(a), True) for a in arguments if isinstance(a, (str, PurePath)))
        states = stored if type(stored) is tuple and 0 < len(stored) <= 2 else (stored,)
        return digest(
            self._class(kind),
            self._items(arguments, label),
            [
                self._entries(self._earlier.container(part) or {}, label, ".{}")
                if part is None or type(part) is dict
                else self.plain(part)
                for part in states
            ],
            items and self._items(list(items), label),
            entries and self._entries(dict(entries), label, "[{!r}]"),
        )

    def _cached(self, function: Any) -> str:
        """What an `lru_cache` of no arguments has remembered, such as a program's settings."""
        if type(function) is not _METHODS[-1] or not function.cache_info().currsize:
            return ""
        body = getattr(function.__wrapped__, "__code__", None)
        if not body or code.is_installed(body.co_filename):
            return ""
        self.has_cached_calls = True
        takes_some = body.co_argcount or body.co_kwonlyargcount or body.co_flags & _STARRED
        return "" if takes_some else self.plain(function())

    def _module(self, module: types.ModuleType) -> str:
        """One of the user's that is passed around whole, as a configuration may be."""
        if code.is_library(name := module.__name__):
            return name
        own = {
            key: value for key, value in self._earlier.variables(module).items() if key[:1] != "_"
        }
        return self._entries(own, name.replace("__mp_", "__"), ".{}")

    def _class(self, kind: type) -> str:
        if code.is_library(kind.__module__):
            return f"{kind.__module__}.{kind.__qualname__}"
        if known := self._seen.get(key := (id(kind), 0)):
            return known[1]
        self._seen[key] = kind, (label := self._unique(f"class {kind.__name__}"))
        members = {
            name: member
            for name, member in sorted(self._earlier.variables(kind).items())
            if type(member) in _METHODS or not name.startswith(("__", "_abc_"))
            if not name.startswith("__annotate")  # which captures all of those tables
        }
        for name, field in vars(kind).get("__pydantic_fields__", {}).items():
            members[name] = field.default, field.default_factory, field.validation_alias
        if any(base.__name__ == "BaseSettings" for base in kind.__mro__):  # pydantic's
            self._reads_environment = True
            prefix = getattr(kind, "model_config", {}).get("env_prefix", "")
            self.texts |= {f"{prefix}{name}".upper(): False for name in members}
        bases = [self._class(base) for base in kind.__bases__]
        self.digests[label] = digest(bases, self._entries(members, kind.__name__, ".{}"))
        return label

    def _function(self, function: Any, bound: object = MISSING) -> str:
        if type(function) is not types.FunctionType:
            return digest(self.plain(function), self.plain(bound))
        if known := self._seen.get(key := (id(function), id(bound))):
            return known[1]
        body, name = function.__code__, function.__qualname__
        installed = code.is_installed(body.co_filename) or code.is_ours(function.__module__)
        by_name = "<" not in name and code.is_library(function.__module__)
        if installed and by_name and function is not self._root:
            self._reads_environment |= function is os.getenv
            owner = "" if bound is MISSING else self._named("self", "", bound, direct=True)
            return digest(function.__module__, name, owner)
        self._seen[key] = (function, bound), f"function {len(self._repeats)}"
        self._repeats[f"function {len(self._repeats)}"] += 1
        arguments = body.co_varnames[: body.co_argcount]
        variables = dict(zip(arguments[::-1], (function.__defaults__ or ())[::-1], strict=False))
        variables |= function.__kwdefaults__ or {}
        for variable, cell in zip(body.co_freevars, function.__closure__ or (), strict=True):
            try:
                variables[variable] = cell.cell_contents
            except ValueError:
                continue  # not assigned yet
        whole: dict[str, Any] = {}
        if bound is not MISSING:
            # super() and *args reach the object without naming it.
            named = arguments and "__class__" not in variables and not installed
            (variables if named else whole)[arguments[0] if named else "self"] = bound
        scope = self._earlier.container(function.__globals__)
        if installed:  # whose other variables are its caches and tables
            scope = {k: v for k, v in scope.items() if k[0] != "_" and _is_flat(v)}
        return self._code(body, scope, variables, whole)

    def _code(
        self,
        body: types.CodeType,
        scope: dict[str, Any],
        variables: dict[str, Any],
        whole: dict[str, Any],
    ) -> str:
        uses = code.uses_of(body)
        self.bodies.update(code.bodies_in(body))
        self.imports |= uses.imports
        self.texts |= dict.fromkeys(uses.texts.keys() - {".", ".."}, True)
        # It may import `os` itself, which makes that one of its locals.
        self._reads_environment |= any({"environ", "getenv"} & set(p[1:2]) for p in uses.locals)
        if searches := any(path[:2] in _FIND_GLOBALS for path in uses.globals):
            self._searched[id(scope)] = scope
        if searches or uses.names & _FIND_MODULES:
            self.imports[""] = None
        if uses.names & _FIND_OPTIONS:
            self._named("sys.argv", "", ranks.without_ranks(sys.argv[1:]), direct=True)
        for name, value in whole.items():
            self._named(name, name, value, direct=True)
        for known, paths in ((variables, uses.locals), (scope, uses.globals)):
            for variable, *path in paths:
                name = str(variable)
                if name not in known or name in whole or name in _NOT_VARIABLES:
                    continue
                if known is scope:
                    # Many functions name one global.
                    if (key := (id(scope), name, *path)) in self._seen:
                        continue
                    self._seen[key] = scope, ""
                    self.globals.append((scope, name))
                self.variables.append(known[name])
                self._follow(name, known[name], path)
        return uses.digest

    def _follow(self, label: str, value: Any, path: Iterable[Any]) -> None:
        """Goes as far into a variable as the code does, and records what it finds there."""
        name = label
        for step in path:
            if ranks.tells_apart(name, value) or value is os.environ or _is_flat(value):
                break
            try:
                if attributes.only_takes_output(value, step):
                    return
                inner = self._earlier.step_into(value, step)
            except Exception:
                inner = MISSING
            if inner is MISSING:
                if ranks.is_certain_by_name(step) and hasattr(type(value), step):
                    return
                break
            name = str(step if isinstance(step, str) else step[0])
            label += f".{name}" if isinstance(step, str) else f"[{step[0]!r}]"
            value = inner
        self._named(label, name, value, direct=True)


def _is_flat(value: object) -> bool:
    return type(value) in ATOMS or issubclass(type(value), PurePath)


def _variables_named(texts: Iterable[str], reads_environment: bool) -> list[str]:
    """The environment's keys that are among the texts: whole, as a prefix, or as in "$DATA/x"."""
    names = {name for text in texts if "$" in text for name in re.findall(r"\$\{?(\w+)", text)}
    if reads_environment:
        names.update(filter(str.isidentifier, texts))
    prefixes = tuple(name for name in names if name.endswith("_") and name.strip("_"))
    return sorted(key for key in os.environ if key in names or key.startswith(prefixes))
