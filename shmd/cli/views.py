"""shmd status and shmd ls."""

import dataclasses
import math
import os
from collections.abc import Container, Iterable

from shmd.cli import checkpoints, output
from shmd_client.link import listing
from shmd_client.link.discovery import find_namespace
from shmd_client.link.link import Link
from shmd_client.link.listing import SegmentInfo
from shmd_protos.names import IMAGE_KIND, full_name
from shmd_protos.units import format_duration, format_size
from shmd_protos.users import user_name
from shmd_protos.v1 import shmd_pb2 as pb

POOL_FIGURES = ("USED", "CACHED", "CAPACITY", "USE")
POOL_HEADINGS = ("POOL", "DEVICE", *POOL_FIGURES)
USER_FIGURES = ("USED", "QUOTA", "USE")
USER_HEADINGS = ("USER", "DEVICE", *USER_FIGURES)
_SHOWN_PIDS = 3


def status(link: Link, as_json: bool) -> None:
    reply = link.status()
    # Not counting this command.
    counts = {"clients": reply.clients - 1, "segments": reply.segments, "waiters": reply.waiters}
    if as_json:
        daemon = {"address": str(link.address), "pid": reply.pid, "version": reply.version}
        pools = list(map(dataclasses.asdict, listing.pools(reply)))
        users = [
            {"pool": pool.name, "uid": user.uid, "used": user.used}
            | {"quota": user.quota if user.HasField("quota") else None}
            for pool in reply.pools
            for user in pool.users
        ]
        output.print_json({**daemon, **counts, "pools": pools, "users": users})
        return
    print(f"shmd {reply.version} at {link.address}, pid {reply.pid}")
    print(", ".join(f"{what}: {count}" for what, count in counts.items()), end="\n\n")
    output.print_table(POOL_HEADINGS, pool_rows(reply), POOL_FIGURES)
    bounded = [(p, user) for p in reply.pools for user in p.users if user.HasField("quota")]
    if bounded:
        print()
        output.print_table(USER_HEADINGS, (user_row(*pair) for pair in bounded), USER_FIGURES)


def pool_rows(reply: pb.StatusReply) -> list[list[str]]:
    return [
        [
            # A GPU's whole UUID would not fit in 80 columns.
            pool.name.rsplit("-", 4)[0],
            pool.device,
            *map(format_size, (pool.used, pool.cached, pool.capacity)),
            _percent(pool.used, pool.capacity),
        ]
        for pool in reply.pools
    ]


def user_row(pool: pb.Pool, user: pb.PoolUser) -> list[str]:
    quota = format_size(user.quota) if user.HasField("quota") else "-"
    use = _percent(user.used, user.quota)
    return [user_name(user.uid), pool.device, format_size(user.used), quota, use]


def _percent(used: int, limit: int) -> str:
    return f"{used / limit:.0%}" if limit else "-"


def holder_lines(infos: Iterable[SegmentInfo], width: int) -> list[str]:
    """A table with one line for each holder whose command is known. Empty if there is none."""
    commands = {
        str(pid): command
        for info in infos
        for pid, command in zip(info.holders, info.holder_commands, strict=True)
        if command
    }
    lines = output.aligned(("PID", "COMMAND"), commands.items(), ()) if commands else []
    return [output.head(line, width) for line in lines]


def devices_of(reply: pb.StatusReply) -> dict[str, str]:
    """Each pool's short name, such as cuda:1, as the daemon numbers its GPUs."""
    return {pool.name: pool.device for pool in reply.pools}


def ls(link: Link, prefix: str, as_json: bool) -> None:
    prefix = prefix and full_name(prefix, find_namespace(None))
    entries = list(link.entries(prefix))
    found, steps = listing.describe(link, entries), checkpoints.steps_among(entries)
    if as_json:
        labels = {label.segment.id: step.json() for step in steps for label in step.labels}
        output.print_json([_json(info) | {"checkpoint": labels.get(info.id)} for info in found])
        return
    if not found:
        print(f"No segments start with {prefix}." if prefix else "No segments.")
    in_steps = checkpoints.segments_of(steps, entries)
    holders = holder_lines(found, output.screen_width())
    if found := [info for info in found if info.id not in in_steps]:
        devices = devices_of(link.status())
        unwritten = checkpoints.unwritten_among(entries)
        others = any(info.uid != os.geteuid() for info in found)
        headings = ["NAME", *["USER"] * others, "HOLDS", "SIZE", "ALIVE BECAUSE"]
        rows = (
            [
                title(info),
                *[user_name(info.uid)] * others,
                _contents(info, devices.get(info.device, info.device)),
                size_of(info),
                why_alive(info, unwritten),
            ]
            for info in found
        )
        output.print_table(headings, rows, numeric={"SIZE"})
    if steps:
        print(end="\n" * bool(found))
        checkpoints.print_table(steps)
    if holders:
        print("", output.styled(holders[0], output.BOLD), *holders[1:], sep="\n")


def title(info: SegmentInfo) -> str:
    name = info.name or f"(unnamed {info.id:016x})"
    return name + (f" @{info.version}" if info.version else "") + " (removed)" * info.removed


def size_of(info: SegmentInfo) -> str:
    limit = "" if info.capacity is None else f" of {format_size(info.capacity)}"
    return format_size(info.nbytes) + limit


def why_alive(info: SegmentInfo, unwritten: Container[int]) -> str:
    if info.state == "filling":
        return f"being filled by {info.creator_label}"
    # Ahead of its holders, since it would stay if they all let go.
    if info.id in unwritten:
        return "checkpoint waiting for the disk"
    if info.holders:
        shown, more = info.holders[:_SHOWN_PIDS], len(info.holders) - _SHOWN_PIDS
        who = f"pid {', '.join(map(str, shown))}"
        if 0 in shown:
            who = ", ".join(info.holder_labels[:_SHOWN_PIDS])
        held = f"held by {who}" + (f" and {more} more" * (more > 0))
        return held + (f", then kept {format_duration(info.keep)}" if info.keep else "")
    if info.parent:
        return "in its channel's history"
    if info.kind == IMAGE_KIND and info.tickets:
        return "checkpoint kept in memory"
    if info.expires == math.inf:
        return "kept forever"
    if info.expires is not None:
        return (
            f"{'in transit' if info.tickets else 'kept'} {format_duration(info.expires)} more"
            + ", unevictable" * info.unevictable
        )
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
