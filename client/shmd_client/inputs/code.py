"""Reads a function's bytecode: what it does, and which parts of which variables it uses.

`lambda: load(args.model)` uses only that attribute, so `args.log_file` is none of its inputs.
"""

import dis
import functools
import inspect
import os
import re
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

# A way into a variable. A str is an attribute, and a tuple holds a constant subscript.
Path = tuple[str | tuple[Any], ...]

# Each instruction becomes a letter, so that a regular expression can find the patterns. One that
# is not listed ends a path, which only makes a use count for more of its variable.
_LETTERS = {
    "G": r"LOAD_(GLOBAL|NAME|FROM_DICT_OR_GLOBALS)",
    "V": r"LOAD_(FAST\w*|\w*DEREF)",
    "A": r"LOAD_(ATTR|METHOD)",
    "K": r"LOAD_(CONST|SMALL_INT)",
    "S": r"BINARY_SUBSCR|BINARY_OP \[\]",
    "C": r"COPY|DUP_TOP\w*",
    "P": r"INPLACE_ADD|BINARY_OP \+=",
    "a": r"STORE_ATTR",
    "s": r"STORE_SUBSCR",
}
_USE = re.compile(r"[GV](?:A|KS)*")
# What follows a variable that is only assigned into, or counted up: `x.a = 1`, `x[0] += 1`.
_ONLY_WRITTEN = re.compile(r"a|[KGV]s|(?:CA|[KGV]C+S)?KP")

_INSTALLED = re.compile(r"/(site|dist)-packages/|^<frozen ")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_OUR_PACKAGES = ("shmd", "shmd_client", "shmd_protos")
# The folders of installed packages that have turned out to be the user's own.
_applications: tuple[str, ...] = ()


class Uses(NamedTuple):
    """Of a function and of those that are written inside it."""

    digest: str
    # Each starts with the variable's name. Locals include arguments and what a closure captures.
    globals: dict[Path, None]
    locals: dict[Path, None]
    texts: dict[str, None]
    imports: dict[str, None]
    # Of all the globals and attributes that it names.
    names: set[str]


def bodies_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Itself, and the functions that are written inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from bodies_in(constant)


@functools.lru_cache(maxsize=4096)
def uses_of(code: types.CodeType) -> Uses:
    """The digest leaves out files and lines, so that moving or copying code changes nothing."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    essence = code.co_code, code.co_names, arguments, _constant(code.co_consts)
    uses = Uses(xxhash.xxh3_64_hexdigest(ascii(essence).encode()), {}, {}, {}, {}, {*code.co_names})
    steps = list(_steps(code, uses))
    letters = "".join(letter for letter, _ in steps)
    for use in _USE.finditer(letters):
        if not _ONLY_WRITTEN.match(letters, use.end()):
            parts = steps[use.start() : use.end()]
            path = tuple((part,) if kind == "K" else part for kind, part in parts if kind != "S")
            (uses.globals if use[0][0] == "G" else uses.locals)[path] = None
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = uses_of(constant)
            uses.locals.update((p, None) for p in inner.locals if p[0] in constant.co_freevars)
            uses.globals.update(inner.globals)
            uses.texts.update(inner.texts)
            uses.imports.update(inner.imports)
            uses.names.update(inner.names)
        for item in constant if isinstance(constant, tuple) else (constant,):
            if isinstance(item, str):
                uses.texts[item] = None
    return uses


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python or to an installed library."""
    installed = path.startswith(_STANDARD_LIBRARY) or bool(_INSTALLED.search(path))
    return installed and not path.startswith(_applications)


def note_application(package: str) -> None:
    """A package that calls shmd with a build of its own is the user's, even if pip installed it."""
    global _applications
    if callers()[-1].partition(".")[0] == package and is_library(package):
        top = vars(sys.modules[package])
        places = [f"{folder}/" for folder in top.get("__path__", ())] or [top["__file__"]]
        _applications += tuple(filter(_INSTALLED.search, places))


def callers() -> list[str]:
    """The modules on the stack, from this function's caller to the first that is not shmd's."""
    found = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        found.append(str(frame.f_globals.get("__name__")))
        if not is_ours(found[-1]):
            break
    return found[1:]


def is_ours(module: object) -> bool:
    return str(module).partition(".")[0] in _OUR_PACKAGES


def is_our_file(path: str) -> bool:
    packages = filter(None, map(sys.modules.get, _OUR_PACKAGES))
    return path.startswith(tuple(f"{folder}/" for one in packages for folder in one.__path__))


def is_library(module: object) -> bool:
    """Whether the module of this name counts by its name alone, and not by what is in it."""
    if module in ("__main__", "__mp_main__"):
        return False
    if is_ours(module) or module in sys.builtin_module_names:
        return True
    top = getattr(sys.modules.get(str(module).partition(".")[0]), "__dict__", {})
    place = top.get("__file__") or next(iter(top.get("__path__") or ()), "")
    return is_installed(place) or place.endswith(".so")


def _steps(code: types.CodeType, uses: Uses) -> Iterator[tuple[str, Any]]:
    cells = code.co_cellvars + code.co_freevars
    for step in dis.get_instructions(code):
        name, value = step.opname, step.argval
        if name == "IMPORT_NAME":
            uses.imports[value] = None
        if "FAST" in name:
            # One instruction may stand for two, as STORE_FAST_LOAD_FAST does.
            names = value if isinstance(value, tuple) else (value,)
            for verb, variable in zip(re.findall(r"([A-Z]+)_FAST", name), names, strict=False):
                # A cell is loaded in this way only to be put into a closure.
                yield "V" if verb == "LOAD" and variable not in cells else "-", variable
        elif name != "EXTENDED_ARG":
            yield _letter(f"{name} {step.argrepr}" if name == "BINARY_OP" else name), value


@functools.cache
def _letter(instruction: str) -> str:
    return next((key for key, names in _LETTERS.items() if re.fullmatch(names, instruction)), "-")


def _constant(value: object) -> str:
    if isinstance(value, types.CodeType):
        return uses_of(value).digest
    if isinstance(value, (tuple, frozenset)):
        items = list(map(_constant, value))
        # A set's order depends on the process's hash seed.
        return repr(items if isinstance(value, tuple) else sorted(items))
    return hex(value) if type(value) is int else repr(value)
