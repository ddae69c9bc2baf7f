"""shmd ls"""

import dataclasses
import math
import os
from typing import Annotated

import typer

from shmd.cli import output
from shmd.cli.options import AddressOption, JsonOption, connect
from shmd.cli.status import devices_of
from shmd_client.connection import listing
from shmd_client.connection.discovery import find_namespace
from shmd_client.connection.listing import SegmentInfo
from shmd_protos.names import full_name, user_name
from shmd_protos.units import format_duration, format_size

_SHOWN_PIDS = 3


def ls(
    prefix: Annotated[
        str,
        typer.Argument(
            metavar="[PREFIX]",
            help="Only names that start so. With no leading slash, within your namespace.",
        ),
    ] = "",
    as_json: JsonOption = False,
    address: AddressOption = None,
) -> None:
    """List your segments and why each is alive. Root sees everyone's."""
    link, prefix = connect(address), prefix and full_name(prefix, find_namespace(None))
    found = listing.segments(link, prefix)
    if as_json:
        output.print_json([_json(info) for info in found])
    elif not found:
        print(f"No segments start with {prefix}." if prefix else "No segments.")
    else:
        devices = devices_of(listing.status(link))
        others = any(info.uid != os.geteuid() for info in found)
        headings = ["NAME", *["USER"] * others, "HOLDS", "SIZE", "ALIVE BECAUSE"]
        rows = (
            [
                title(info),
                *[user_name(info.uid)] * others,
                _contents(info, devices.get(info.device, info.device)),
                format_size(info.nbytes),
                why_alive(info),
            ]
            for info in found
        )
        output.print_table(headings, rows, numeric={"SIZE"})


def title(info: SegmentInfo) -> str:
    name = info.name or f"(unnamed {info.id:016x})"
    return name + (f" @{info.version}" if info.version else "") + " (removed)" * info.removed


def why_alive(info: SegmentInfo) -> str:
    if info.state == "filling":
        return f"being filled by pid {info.creator}"
    if info.holders:
        shown, more = info.holders[:_SHOWN_PIDS], len(info.holders) - _SHOWN_PIDS
        held = f"held by pid {', '.join(map(str, shown))}" + (f" and {more} more" * (more > 0))
        return held + (f", then kept {format_duration(info.keep)}" if info.keep else "")
    if info.parent:
        return "in its channel's history"
    if info.expires == math.inf:
        return "kept forever"
    if info.expires is not None:
        return f"{'in transit' if info.tickets else 'kept'} {format_duration(info.expires)} more"
    return "in transit to another process"


def _contents(info: SegmentInfo, device: str) -> str:
    what = f"{info.dtype}[{','.join(map(str, info.shape))}]" if info.dtype else info.kind
    return what if device == "cpu" else f"{what} on {device}"


def _json(info: SegmentInfo) -> dict[str, object]:
    """JSON has no infinity, and its readers round numbers as large as an id."""
    fields = dataclasses.asdict(info)
    fields |= {key: "forever" for key in ("expires", "keep") if fields[key] == math.inf}
    return fields | {
        "id": f"{info.id:016x}",
        "parent": f"{info.parent:016x}" if info.parent else None,
    }
