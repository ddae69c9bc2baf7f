"""`shmd export`: one entry of a step as a safetensors file, a tensor at a time."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from shmd_client.checkpoints import disk, mounts, outline, parts
from shmd_client.checkpoints.loading import Planner, StepReader
from shmd_client.checkpoints.ranks import Ranks
from shmd_client.checkpoints.retention import Rule
from shmd_client.checkpoints.run import Run
from shmd_client.checkpoints.store import Store
from shmd_client.checkpoints.survey import Survey
from shmd_client.link.link import Link
from shmd_client.objects.progress import Progress
from shmd_client.objects.weights.source import DTYPES, PAIRED
from shmd_client.torch_glue.private import WRAPPER_NAMES
from shmd_protos.errors import DaemonUnavailable, InvalidRequest, NotFound
from shmd_protos.units import format_size

_CODES = {dtype: code for code, dtype in DTYPES.items() if code != PAIRED}
_BATCH_BYTES = 32 << 20


def export(link: Link, folder: str, out: str, number: int | None, key: str) -> None:
    """It changes nothing in the run, and needs no daemon. Tied weights are under each name."""
    if "://" in out or (os.path.exists(out) and not os.path.isfile(out)):
        raise InvalidRequest("the output must be the path of a file")
    step = _open(link, parts.real_path(folder), number)
    names = _names(step.metadata, key, step.path)
    saved: dict[str, Any] = {n: step.metadata.state_dict_metadata[names[n]] for n in names}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    # The widest first, so that each is aligned.
    order, size = sorted(saved, key=lambda name: -saved[name].properties.dtype.itemsize), 0
    for name in order:
        dtype, shape = saved[name].properties.dtype, saved[name].size
        if not outline.is_dense(saved[name]) or dtype not in _CODES:
            raise InvalidRequest(f'safetensors cannot hold "{name}": it is sparse, or of {dtype}')
        span = size, (size := size + shape.numel() * dtype.itemsize)
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with disk.explained(f"write {out}"), Progress(out) as progress, _replacing(out) as file:
        copied = progress.copying(size)
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in _tensors(step, [names[name] for name in order]):
            copied(file.write(tensor.reshape(-1).view(torch.uint8).numpy().data))
    print(f"Wrote {len(order)} tensors, {format_size(size)}, from {step.path} to {out}")


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """The file has no name until it is whole, so a kill leaves nothing. NFS cannot do that."""
    partial = f"{(target := os.path.realpath(path))}.{os.getpid()}.partial"
    place: str | int = partial
    with contextlib.suppress(OSError):
        place = os.open(os.path.dirname(target), os.O_TMPFILE | os.O_WRONLY, 0o666)
    try:
        with open(place, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if isinstance(place, int):  # only with a `src_dir_fd` does Python follow the link
                os.link(f"/proc/self/fd/{place}", partial, src_dir_fd=place)
        mounts.move(partial, target)
    finally:
        mounts.unlink(partial)


def _open(link: Link, path: str, number: int | None) -> StepReader:
    if number is None and (named := re.fullmatch(r"(.+)/step-(\d+)", path)):
        path, number = named[1], int(named[2])
    mounts.connect(path)
    run, found = Run(disk.Folder(path), Store(link, 0, 0), 1, 0, Rule()), []
    with contextlib.suppress(DaemonUnavailable):
        found = run.look()
    with disk.explained(f"read {path}"), run.reach() as (folder, home):
        survey = Survey(folder, home, [run.inventory(found)])
        if number is None and not survey.steps:
            raise NotFound(f"{path} has no whole step")
        if number is None and survey.doubt():
            raise disk.CheckpointError(f"a step was deleted from {path}: choose one with --step")
        placement = survey.steps[-1] if number is None else survey.find(number)
    step = StepReader(run, placement, found, Ranks(None))
    if step.metadata_files > 1:
        raise InvalidRequest(f"{step.path} was saved with use_collectives=False")
    return step


def _names(metadata: Metadata, key: str, what: str) -> dict[str, str]:
    """Each tensor's name in the file, and in the step."""
    saved, paths = metadata.state_dict_metadata, metadata.planner_data or {}
    # Another rank's value is under `<name>@<rank>`.
    extra = {name: base for name in saved if (base := name.partition("@")[0]) != name}
    extra = {name: base for name, base in extra.items() if base in saved}
    tensors = {name for name in saved if isinstance(saved[name], TensorStorageMetadata)}
    found, others = dict[str, str](), list[str]()
    for name in (name for name in saved if name not in extra):
        path = list(map(str, paths.get(name, [name])))
        # A tensor that is itself the entry keeps its key.
        within = (path[n:] or path[-1:] for n in range(len(path) + 1) if ".".join(path[:n]) == key)
        if rest := next(within, None):
            words = [word for word in ".".join(rest).split(".") if word not in WRAPPER_NAMES]
            if name not in tensors:
                others.append(name)
            elif found.setdefault(".".join(words), name) != name:
                raise InvalidRequest(f'two tensors of {what} would be named "{".".join(words)}"')
    if not found:
        keys = sorted({str(paths.get(name, [name])[0]) for name in tensors - extra.keys()})[:10]
        raise NotFound(f'{what} has no tensors under "{key}". Give --key one of {keys}, or "".')
    _note("these are not tensors, and are left out", others)
    differed = sorted({*extra.values()} & {*found.values()})
    _note("ranks differed, so these are the first rank's", differed)
    if all(name.startswith("module.") for name in found):  # DDP's
        return {name.removeprefix("module."): stored for name, stored in found.items()}
    return found


def _note(text: str, names: list[str]) -> None:
    if names:
        print(f"shmd: {text}: {', '.join(names[:5])}{', ...' * (len(names) > 5)}", file=sys.stderr)


def _tensors(reader: StepReader, names: list[str]) -> Iterator[torch.Tensor]:
    """A few at a time, since a reader keeps what it has read in memory."""
    batch, held = {}, 0
    for name in names:
        saved: Any = reader.metadata.state_dict_metadata[name]
        batch[name] = torch.empty(saved.size, dtype=saved.properties.dtype)
        if (held := held + batch[name].nbytes) >= _BATCH_BYTES or name == names[-1]:
            (planner := Planner()).set_up_planner(batch, reader.metadata)
            try:
                reader.read_data(reader.prepare_local_plan(planner.create_local_plan()), planner)
            except outline.Unfit as why:
                raise InvalidRequest(f"{reader.path} cannot be exported: {why}") from None
            yield from map(batch.pop, list(batch))
            held = 0
