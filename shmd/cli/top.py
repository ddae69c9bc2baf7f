"""shmd top"""

import contextlib
import heapq
import os
import select
import sys
import termios
import time
import tty
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

import typer
from rich.cells import cell_len
from rich.live import Live
from rich.text import Text

from shmd.cli import output
from shmd.cli.ls import title, why_alive
from shmd.cli.options import AddressOption, connect
from shmd.cli.status import POOL_FIGURES, POOL_HEADINGS, devices_of, pool_rows
from shmd.daemon.quantities import parse_duration
from shmd_client.connection import listing
from shmd_client.connection.link import Link
from shmd_protos.errors import DaemonUnavailable, InvalidRequest
from shmd_protos.names import user_name
from shmd_protos.units import format_size
from shmd_protos.v1 import shmd_pb2 as pb

_ONCE_HEIGHT = 50
_MIN_NAME_WIDTH = 16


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
    status = listing.status(link)
    entries = list(listing.entries(link, ""))
    heading = (
        f"shmd {status.version}  {time.strftime('%X')}  clients: {status.clients - 1}  "
        f"segments: {status.segments}  waiters: {status.waiters}"
    )
    pools = output.aligned(POOL_HEADINGS, pool_rows(status), POOL_FIGURES)
    room = height - len(pools) - 6  # the heading, two more tables' headings and the blank lines
    users = _users(status, entries, max(room // 3, 1))
    count = max(room - len(users) + 1, 1)
    largest = heapq.nlargest(count, entries, key=lambda entry: entry.segment.size)
    view = Text(no_wrap=True, overflow="ellipsis")
    for first, *rest in ([heading], pools, users, _segments(link, status, largest, width)):
        view.append("\n\n" if view else "").append(first, style="bold")
        view.append("".join(f"\n{line}" for line in rest))
    return view


def _users(status: pb.StatusReply, entries: Sequence[pb.Entry], limit: int) -> list[str]:
    used, kept, segments = (Counter[tuple[str, str]]() for _ in range(3))
    unlisted = Counter({pool.name: pool.used for pool in status.pools})
    for entry in entries:
        pool, size = entry.segment.spec.pool, entry.segment.size
        key = user_name(entry.uid), pool
        used[key] += size
        kept[key] += size * (entry.state == "kept")
        segments[key] += 1
        unlisted[pool] -= size
    if os.geteuid():
        used.update({("(others)", pool): size for pool, size in unlisted.items() if size > 0})
    devices = devices_of(status)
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
    link: Link, status: pb.StatusReply, largest: Sequence[pb.Entry], width: int
) -> list[str]:
    devices = devices_of(status)
    rows = [
        [
            title(info),
            user_name(info.uid),
            devices.get(info.device, info.device),
            format_size(info.nbytes),
            why_alive(info),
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
