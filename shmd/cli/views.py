"""shmd status, shmd ls, and shmd top, which shows parts of both."""

import contextlib
import dataclasses
import heapq
import math
import os
import select
import sys
import termios
import time
import tty
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Annotated

import typer
from rich.cells import cell_len
from rich.live import Live
from rich.text import Text

from shmd.cli import checkpoints, output
from shmd.cli.options import AddressOption, JsonOption, connect
from shmd.daemon.config import parse_duration
from shmd_client.link import listing
from shmd_client.link.discovery import find_namespace
from shmd_client.link.link import Link
from shmd_client.link.listing import SegmentInfo
from shmd_protos.errors import DaemonUnavailable, InvalidRequest
from shmd_protos.names import IMAGE_KIND, full_name, user_name
from shmd_protos.units import format_duration, format_size
from shmd_protos.v1 import shmd_pb2 as pb

_POOL_FIGURES = ("USED", "CACHED", "CAPACITY", "USE")
_POOL_HEADINGS = ("POOL", "DEVICE", *_POOL_FIGURES)
_SHOWN_PIDS = 3
_ONCE_HEIGHT = 50
_MIN_NAME_WIDTH = 16


def status(as_json: JsonOption = False, address: AddressOption = None) -> None:
    """Show the daemon and its pools. Fails if no daemon answers."""
    link = connect(address)
    reply = listing.status(link)
    pools = listing.pools(reply)
    # Not counting this command.
    counts = {"clients": reply.clients - 1, "segments": reply.segments, "waiters": reply.waiters}
    if as_json:
        daemon = {"address": str(link.address), "pid": reply.pid, "version": reply.version}
        output.print_json({**daemon, **counts, "pools": list(map(dataclasses.asdict, pools))})
        return
    print(f"shmd {reply.version} at {link.address}, pid {reply.pid}")
    print(", ".join(f"{what}: {count}" for what, count in counts.items()), end="\n\n")
    output.print_table(_POOL_HEADINGS, _pool_rows(reply), _POOL_FIGURES)


def _pool_rows(reply: pb.StatusReply) -> list[list[str]]:
    return [
        [
            # A GPU's whole UUID would not fit in 80 columns.
            pool.name.rsplit("-", 4)[0],
            pool.device,
            *map(format_size, (pool.used, pool.cached, pool.capacity)),
            f"{pool.used / pool.capacity:.0%}" if pool.capacity else "-",
        ]
        for pool in reply.pools
    ]


def _devices_of(reply: pb.StatusReply) -> dict[str, str]:
    """Each pool's short name, such as cuda:1, as the daemon numbers its GPUs."""
    return {pool.name: pool.device for pool in reply.pools}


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
    entries = list(listing.entries(link, prefix))
    found, steps = listing.describe(link, entries), checkpoints.steps_among(entries)
    if as_json:
        labels = {label.segment.id: step.json() for step in steps for label in step.labels}
        output.print_json([_json(info) | {"checkpoint": labels.get(info.id)} for info in found])
        return
    if not found:
        print(f"No segments start with {prefix}." if prefix else "No segments.")
    in_steps = checkpoints.segments_of(steps, entries)
    if found := [info for info in found if info.id not in in_steps]:
        devices = _devices_of(listing.status(link))
        unwritten = checkpoints.unwritten_among(entries)
        others = any(info.uid != os.geteuid() for info in found)
        headings = ["NAME", *["USER"] * others, "HOLDS", "SIZE", "ALIVE BECAUSE"]
        rows = (
            [
                _title(info),
                *[user_name(info.uid)] * others,
                _contents(info, devices.get(info.device, info.device)),
                _size(info),
                _why_alive(info, unwritten),
            ]
            for info in found
        )
        output.print_table(headings, rows, numeric={"SIZE"})
    if steps:
        print(end="\n" * bool(found))
        checkpoints.print_table(steps)


def _title(info: SegmentInfo) -> str:
    name = info.name or f"(unnamed {info.id:016x})"
    return name + (f" @{info.version}" if info.version else "") + " (removed)" * info.removed


def _size(info: SegmentInfo) -> str:
    limit = "" if info.capacity is None else f" of {format_size(info.capacity)}"
    return format_size(info.nbytes) + limit


def _charged(entry: pb.Entry) -> int:
    return entry.segment.charged or entry.segment.size


def _why_alive(info: SegmentInfo, unwritten: Container[int]) -> str:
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


def top(
    interval: Annotated[
        str, typer.Option("--interval", "-n", metavar="TIME", help="Between updates: 500ms, 5s.")
    ] = "2s",
    once: Annotated[
        bool, typer.Option("--once", help="Print one view and exit, as into a pipe.")
    ] = False,
    address: AddressOption = None,
) -> None:
    """Watch pools, users and the largest segments. Press q to quit."""
    seconds, link, terminal = _seconds(interval), connect(address), output.console()
    if once or not sys.stdout.isatty():
        width = terminal.width if sys.stdout.isatty() else sys.maxsize
        terminal.print(_view(link, width, _ONCE_HEIGHT), soft_wrap=True)
        return
    view = _view(link, *terminal.size)  # with no daemon, fail before taking the screen
    with (
        contextlib.suppress(KeyboardInterrupt),
        _keyboard() as key_within,
        Live(view, console=terminal, screen=True, auto_refresh=False) as live,
    ):
        live.refresh()
        while key_within(seconds) not in (b"q", b"Q"):
            try:
                view = _view(link, *terminal.size)
            except DaemonUnavailable as error:
                view = Text(f"{time.strftime('%X')}  {output.plain(str(error))}")
            live.update(view, refresh=True)


def _view(link: Link, width: int, height: int) -> Text:
    reply = listing.status(link)
    entries = list(listing.entries(link, ""))
    heading = (
        f"shmd {reply.version}  {time.strftime('%X')}  clients: {reply.clients - 1}  "
        f"segments: {reply.segments}  waiters: {reply.waiters}"
    )
    pools = output.aligned(_POOL_HEADINGS, _pool_rows(reply), _POOL_FIGURES)
    room = height - len(pools) - 6  # the heading, two more tables' headings and the blank lines
    users = _users(reply, entries, max(room // 3, 1))
    count = max(room - len(users) + 1, 1)
    largest = heapq.nlargest(count, entries, key=_charged)
    segments = _segments(link, reply, largest, checkpoints.unwritten_among(entries), width)
    view = Text(no_wrap=True, overflow="ellipsis")
    for first, *rest in ([heading], pools, users, segments):
        view.append("\n\n" if view else "").append(first, style="bold")
        view.append("".join(f"\n{line}" for line in rest))
    return view


def _users(reply: pb.StatusReply, entries: Sequence[pb.Entry], limit: int) -> list[str]:
    used, kept, segments = (Counter[tuple[str, str]]() for _ in range(3))
    unlisted = Counter({pool.name: pool.used for pool in reply.pools})
    for entry in entries:
        pool, size = entry.segment.spec.pool, _charged(entry)
        key = user_name(entry.uid), pool
        used[key] += size
        kept[key] += size * (entry.state == "kept")
        segments[key] += 1
        unlisted[pool] -= size
    if os.geteuid():
        used.update({("(others)", pool): size for pool, size in unlisted.items() if size > 0})
    devices = _devices_of(reply)
    rows = (
        [
            user,
            devices.get(pool, pool),
            format_size(size),
            format_size(kept[user, pool]) if segments[user, pool] else "-",
            str(segments[user, pool] or "-"),
        ]
        for (user, pool), size in used.most_common(limit)
    )
    figures = ("USED", "NO HOLDER", "SEGMENTS")
    return output.aligned(("USER", "DEVICE", *figures), rows, figures)


def _segments(
    link: Link,
    reply: pb.StatusReply,
    largest: Sequence[pb.Entry],
    unwritten: Container[int],
    width: int,
) -> list[str]:
    devices = _devices_of(reply)
    rows = [
        [
            _title(info),
            user_name(info.uid),
            devices.get(info.device, info.device),
            _size(info),
            _why_alive(info, unwritten),
        ]
        for info in sorted(listing.describe(link, largest), key=lambda info: -info.nbytes)
    ]
    headings = ("NAME", "USER", "DEVICE", "SIZE", "ALIVE BECAUSE")
    rest = output.aligned(headings[1:], (row[1:] for row in rows), {"SIZE"})
    room = max(width - max(map(cell_len, rest)) - 2, _MIN_NAME_WIDTH, width // 3)
    return output.aligned(headings, ([_tail(row[0], room), *row[1:]] for row in rows), {"SIZE"})


def _tail(name: str, width: int) -> str:
    """Names of one job differ at the end."""
    if cell_len(name) <= width:
        return name
    name = name[-width:]
    while cell_len(name) > width - 3:
        name = name[1:]
    return f"...{name}"


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bytes]]:
    """Yields a function that waits so many seconds for a key."""
    keyboards = [sys.stdin.fileno()] if sys.stdin and sys.stdin.isatty() else []

    def key_within(seconds: float) -> bytes:
        pressed, _, _ = select.select(keyboards, [], [], seconds)
        # A terminal that has hung up reads as empty for ever.
        return (os.read(pressed[0], 1) or b"q") if pressed else b""

    with contextlib.ExitStack() as stack:
        for keyboard in keyboards:
            mode = termios.tcgetattr(keyboard)
            stack.callback(termios.tcsetattr, keyboard, termios.TCSADRAIN, mode)
            tty.setcbreak(keyboard)
        yield key_within


def _seconds(interval: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.1 <= (seconds := parse_duration(interval)) <= 3600:
            return seconds
    raise InvalidRequest(f'--interval is a time from "100ms" to "1h", not {interval!r}')
