"""Finds the safetensors files that a path stands for, and the tensors in them."""

import contextlib
import json
import math
import os
import re
import reprlib
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import safetensors
import torch

from shmd_protos.errors import InvalidRequest, NotFound, PermissionDenied, ShmdError
from shmd_protos.public import stamp_of

_NAMES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}
# The format's dtypes that this torch has, by their codes.
DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name) for code, name in _NAMES.items() if hasattr(torch, name)
}
# The format counts its values, and torch counts pairs of them.
PAIRED = "F4"

# In the order in which transformers looks for them.
_USUAL = ("model.safetensors", "model.safetensors.index.json")
_INDEX = re.compile(r"[^.].*\.safetensors\.index(\.\w+)?\.json")
_WHOLE = re.compile(r"[^.].*\.safetensors")
_SHARD = re.compile(r"-\d+-of-(?!0*1\b)\d+\b")
_LFS_POINTER = b"version https://git-lfs"


class Stored(NamedTuple):
    """A tensor in a file. Its `code` and `shape` are as the file's header has them."""

    name: str
    code: str
    shape: list[int]
    offset: int
    nbytes: int


class Shard:
    """One file, as it was when this was made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _naming(path):
            self.real_path = os.path.realpath(path)
            if not stat.S_ISREG(os.stat(self.real_path).st_mode):
                raise InvalidRequest(f"{path} is not a regular file")
        # NFS may answer a stat from its cache, but asks its server at an open.
        with self.open() as file:
            self.status = os.fstat(file.fileno())

    def open(self) -> BinaryIO:
        with _naming(self.path):
            return open(self.real_path, "rb", buffering=0)

    @contextlib.contextmanager
    def reading(self) -> Iterator[int]:
        """Gives a descriptor, and afterwards raises if what was read may be another file's."""
        with self.open() as file, _naming(self.path):
            try:
                yield file.fileno()
            except (safetensors.SafetensorError, EOFError) as error:
                self._check_unchanged(file.fileno())
                pointer = os.pread(file.fileno(), len(_LFS_POINTER), 0) == _LFS_POINTER
                why = "it is a git-lfs pointer, so run `git lfs pull`" if pointer else error
                raise InvalidRequest(f"{self.path} is no whole safetensors file: {why}") from None
            self._check_unchanged(file.fileno())

    @contextlib.contextmanager
    def _header(self) -> Iterator[Any]:
        with self.reading() as file, safetensors.safe_open(f"/proc/self/fd/{file}", "np") as header:
            yield header

    def has_floats_other_than(self, code: str) -> bool:
        with self._header() as header:
            codes = (header.get_slice(name).get_dtype() for name in header.offset_keys())
            return any(other != code and is_floating(other) for other in codes)

    def contents(self) -> tuple[list[Stored], dict[str, str]]:
        """Its tensors in the order in which they lie, and its metadata."""
        tensors = []
        with self._header() as header:
            # The library has checked that they end with the file, and have no gaps between them.
            offset = self.status.st_size
            for name in reversed(header.offset_keys()):
                part = header.get_slice(name)
                code, shape = part.get_dtype(), part.get_shape()
                # Even an empty tensor's strides must fit in 64 bits.
                too_large = math.prod(filter(None, shape)) >= 2**60
                if code not in DTYPES or (code == PAIRED and shape[-1] % 2) or too_large:
                    raise InvalidRequest(
                        f"{name!r} in {self.path} is {code} of shape {shape}, which torch "
                        f"{torch.__version__} cannot hold"
                    )
                offset -= (nbytes := size_of(code, shape))
                tensors.append(Stored(name, code, shape, offset, nbytes))
            return tensors[::-1], header.metadata() or {}

    def _check_unchanged(self, file: int) -> None:
        if stamp_of(os.fstat(file)) != stamp_of(self.status):
            raise InvalidRequest(
                f"{self.path} changed while it was being read. Try again once it is whole."
            )


class Source:
    def __init__(self, given: str | os.PathLike[str]) -> None:
        if not isinstance(given, str | os.PathLike) or not given or "\0" in os.fsdecode(given):
            raise InvalidRequest(f"source is a file's or folder's path, not {reprlib.repr(given)}")
        path = Path(os.fsdecode(given))
        with _naming(path):
            self.path = _entry_of(path) if path.is_dir() else path
        # The file in which an index says that each tensor is.
        self.index = _read_index(self.path) if self.path.suffix == ".json" else {}
        names = sorted(set(self.index.values())) or [self.path.name]
        self.shards = [Shard(self.path.parent / name) for name in names]


def is_floating(code: str) -> bool:
    return code in DTYPES and DTYPES[code].is_floating_point


def size_of(code: str, shape: list[int]) -> int:
    return math.prod(shape) * DTYPES[code].itemsize // (2 if code == PAIRED else 1)


def _entry_of(folder: Path) -> Path:
    """A model's index, or its only file."""
    for name in _USUAL:
        if os.path.lexists(folder / name):
            return folder / name
    names = sorted(os.listdir(folder))
    found = list(filter(_INDEX.fullmatch, names)) or list(filter(_WHOLE.fullmatch, names))
    if not found:
        raise NotFound(f"{folder} has no .safetensors file, and no index of shards")
    if all(map(_SHARD.search, found)):
        raise NotFound(f"{folder} has shards, such as {found[0]}, but not their index")
    if len(found) > 1:
        raise InvalidRequest(f"{folder} has several models. Name one: {', '.join(found)}")
    return folder / found[0]


def _read_index(path: Path) -> dict[str, str]:
    with _naming(path):
        text = path.read_bytes()
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        index: dict[str, str] = json.loads(text)["weight_map"]
        if index and all(name.isprintable() for name in set(index.values())):
            return index
    raise InvalidRequest(f'{path} is no index of shards: JSON with a "weight_map" of file names')


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, ShmdError):
        raise  # the first is from the caller's alarm
    except OSError as error:
        kinds = {FileNotFoundError: NotFound, PermissionError: PermissionDenied}
        kind = kinds.get(type(error), InvalidRequest)
        raise kind(f"cannot read {path}: {error.strerror or error}") from None
