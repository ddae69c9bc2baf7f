"""The public interface as lines of text, and which changes to those would break a program."""

import ast
import dataclasses
import inspect
import re
import typing

import typer.main

import shmd
from shmd.cli.main import make_app
from shmd_protos import address, errors, framing
from tests.harness.programs import ROOT

# Without an underscore, since other layers of the client use them, but not for programs.
_INTERNAL = {"mapping", "parameter"}
_PROTOCOLS = {"__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
_CALLABLE = re.compile(r"python (\S+)\((.*)\)")


def current():
    return sorted({*_python(), *_command(), *_metrics(), *_wire()})


def breaks(old, new):
    """Each way in which a program written against `old` could fail with `new`."""
    signatures = dict(found.groups() for found in map(_CALLABLE.fullmatch, new) if found)
    problems = []
    for line in sorted(set(old) - set(new)):
        found = _CALLABLE.fullmatch(line)
        if found and found[1] in signatures:
            if not _accepts_every_call(found[2], signatures[found[1]]):
                problems.append(f"changed: {line} is now ({signatures[found[1]]})")
        elif " requires " not in line:
            problems.append(f"removed: {line}")
    for line in sorted(set(new) - set(old)):
        if " requires " in line and line.partition(" requires ")[0] in old:
            problems.append(f"added: {line}")
    return problems


def _python():
    for name in shmd.__all__:
        value = getattr(shmd, name)
        if isinstance(value, type):
            yield from _class(f"python shmd.{name}", value)
        else:
            yield f"python shmd.{name}{_signature(value)}"
    yield "python shmd.__version__"


def _class(prefix, kind):
    for base in kind.__mro__[1:]:
        public = not _is_ours(base) or base.__name__ in shmd.__all__
        if public and base not in (object, BaseException, typing.Generic):
            yield f"{prefix} extends {base.__name__}"
    # The rest come from a Client's methods, or take what their base class takes.
    if kind in (shmd.Client, shmd.Checkpoints):
        yield f"{prefix}{_signature(kind)}"
    for base in filter(_is_ours, kind.__mro__):
        assigned = re.findall(r"\bself\.([a-z]\w*)(?=[:,]| =)", _source_of_init(base))
        for name in {*vars(base), *inspect.get_annotations(base), *assigned} - _INTERNAL:
            member = inspect.getattr_static(kind, name, None)
            if name in _PROTOCOLS:
                yield f"{prefix}.{name}"
            elif name[0].islower() and not isinstance(member, classmethod):
                yield f"{prefix}.{name}{_signature(member) if inspect.isfunction(member) else ''}"


def _is_ours(kind):
    return kind.__module__.startswith("shmd")


def _source_of_init(kind):
    defined = "__init__" in vars(kind) and not dataclasses.is_dataclass(kind)
    return inspect.getsource(kind.__init__) if defined else ""


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def _accepts_every_call(old, new):
    old, new = (ast.parse(f"lambda {text}: 0", mode="eval").body.args for text in (old, new))
    (old_order, old_defaults), (new_order, new_defaults) = _parameters(old), _parameters(new)
    return (
        new_order[: len(old_order)] == old_order
        and len(new.posonlyargs) <= len(old.posonlyargs)
        and (not old.vararg or (new.vararg and new_order == old_order))
        and (not old.kwarg or new.kwarg)
        and old_defaults.keys() <= new_defaults.keys()
        and all(new_defaults[name] == value for name, value in old_defaults.items() if value)
        and all(value for name, value in new_defaults.items() if name not in old_defaults)
    )


def _parameters(arguments):
    """The positional names in order, and every name's default or None."""
    order = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
    names = order + [argument.arg for argument in arguments.kwonlyargs]
    defaults = [None] * (len(order) - len(arguments.defaults))
    defaults += arguments.defaults + arguments.kw_defaults
    return order, {n: d and ast.unparse(d) for n, d in zip(names, defaults, strict=True)}


def _command():
    root = typer.main.get_command(make_app())
    for name, command in root.commands.items():
        prefix = f"command shmd {name}"
        yield prefix
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for parameter in command.params:
            if parameter in arguments:
                word = f"argument {arguments.index(parameter) + 1}"
                yield f"{prefix} {word}"
                if parameter.nargs == -1:
                    yield f"{prefix} {word} repeats"
            else:
                word = parameter.opts[0]
                for flag in (*parameter.opts, *parameter.secondary_opts):
                    yield f"{prefix} {flag}{'' if parameter.is_flag else ' VALUE'}"
            if parameter.required:
                yield f"{prefix} requires {word}"


def _metrics():
    """From the golden scrape, which tests/deploy keeps equal to a real one."""
    for line in (ROOT / "tests/deploy/golden-scrape.txt").read_text().splitlines():
        if line.startswith("# "):
            yield f"metric {line[2:]}"
            continue
        name, labels = re.match(r"(\w+)\{(.*)\}", line).groups()
        yield f"metric {name}"
        for label, value in re.findall(r"(\w+)=([^,]*)", labels):
            fixed = label not in ("pool", "user", "version")
            yield f"metric {name} label {label}" + (f"={value}" if fixed else "")


def _wire():
    """What a client relies on, beyond the .proto files."""
    for name in ("SYSTEM_FOLDER", "GRPC_SOCKET", "DESCRIPTOR_SOCKET"):
        yield f"wire {name} {getattr(address, name)}"
    yield f"wire TOKEN_HEADER {framing.TOKEN_HEADER}"
    for name, kind in vars(errors).items():
        if isinstance(kind, type) and issubclass(kind, errors.ShmdError):
            yield f"wire status {kind.code} {name}"
