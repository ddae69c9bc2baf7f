"""The values that only tell a job's processes apart. If they were inputs, every rank would build.

They are known by their names. `rank` alone is not enough, since a LoRA adapter has one too, so a
value of that name must also be a number that its process goes by.
"""

import multiprocessing
import os
import re
import sys
import time

_PREFIXES = "local|global|node|world|group|my|dist|ddp|process|proc|worker|gpu|dp|tp|pp"
_RANK = re.compile(
    rf"_*(({_PREFIXES})_rank|(local_)?(process|worker)_(id|index)|slurm_(proc|local|node)id"
    r"|is_(local_)?(main|master)(_process)?|(main|master)_process)",
    re.IGNORECASE,
)
_DEVICE_NAME = re.compile(r"(?!n_|num_)(\w*_)?(device|gpu)(s|_ids?|_index|_map)?", re.IGNORECASE)
_START = re.compile(r"(\w*_)?(t0|tic|start|started|begin)(_(t|time|at))?", re.IGNORECASE)
_POSSIBLE = re.compile(r"(\w*_)?(rank|worker)", re.IGNORECASE)
_DEVICE = re.compile(r"(cpu|cuda)(:\d+)?")
_DEVICES = re.compile(r"(cuda:)?[\d,]+")
_LAUNCHERS = re.compile(r"(\w+_)?RANK|SLURM_(PROC|LOCAL)ID")
# With no launcher to ask, so small a number is taken for a process's.
_FEW = 4
_DAY = 86400


def tells_apart(name: str, value: object) -> bool:
    """Whether a variable or an attribute may be one of these values."""
    return is_certain(name, value) or bool(_POSSIBLE.fullmatch(name) and number_in(value) != -1)


def is_certain(name: str, value: object) -> bool:
    """If it is not, `are_ranks` decides."""
    if _DEVICE_NAME.fullmatch(name):
        parts = value.values() if type(value) is dict else value if type(value) is list else [value]
        return all(type(part) is int or _DEVICES.fullmatch(_text(part)) for part in parts)
    if name.lower().endswith(("pid", "hostname")):
        return _text(value) in (str(os.getpid()), str(os.getppid()), os.uname().nodename)
    if type(value) is float and _START.fullmatch(name):
        return 0 <= time.time() - value < _DAY  # a stopwatch
    return bool(_RANK.fullmatch(name))


def is_certain_by_name(name: object) -> bool:
    """For a library's property, which is not run."""
    return isinstance(name, str) and (name == "device" or bool(_RANK.fullmatch(name)))


def without_ranks(arguments: list[str]) -> list[str]:
    """A command line less options such as `--local-rank=1` and `--device cuda:1`."""
    kept = [part for word in arguments for part in word.split("=", word.startswith("-"))]
    for place in reversed(range(len(kept) - 1)):
        option, value = kept[place], "".join(kept[place + 1 : place + 2])
        if option.startswith("-") and is_certain(option.strip("-").replace("-", "_"), value):
            del kept[place : place + 1 + (not value.startswith("-"))]
    return kept


def is_device(text: str) -> bool:
    return bool(_DEVICE.fullmatch(text))


def number_in(value: object) -> int:
    """-1 if it is not a number that a process could have."""
    return int(text) if (text := _text(value)).isdecimal() and len(text) < 10 else -1


def _text(value: object) -> str:
    small = type(value) is int and abs(value) < 1 << 32
    return str(value) if small or type(value) is str else "?"


def own_numbers() -> tuple[list[int], bool]:
    """The numbers that this process goes by, and whether a launcher or a process group gave them.

    Otherwise they are only its place among its parent's children, and its arguments.
    """
    found: list[object] = [os.environ[key] for key in filter(_LAUNCHERS.fullmatch, os.environ)]
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        found.append(distributed.get_rank())
    if not (launched := bool(found)):
        me = vars(multiprocessing.current_process())
        found = [*me.get("_args", ()), *(number - 1 for number in me.get("_identity", ())[-1:])]
    return sorted(set(map(number_in, found)) - {-1}), launched


def are_ranks(*values: tuple[int, list[int], bool]) -> bool:
    """Whether values are their processes' ranks. Each comes with that process's `own_numbers`."""
    if any(launched and number not in own for number, own, launched in values):
        return False
    numbers = [number for number, _, _ in values]
    return 0 in numbers or all(number < _FEW or number in own for number, own, _ in values)
