"""shmd top"""

import contextlib
import heapq
import os
import select
import shutil
import sys
import termios
import textwrap
import time
import tty
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter

from shmd.cli import checkpoints, output, views
from shmd.daemon.config import parse_duration
from shmd_client.link import listing
from shmd_client.link.link import Link
from shmd_protos.errors import DaemonUnavailable, InvalidRequest
from shmd_protos.units import format_size
from shmd_protos.users import user_name
from shmd_protos.v1 import shmd_pb2 as pb

_ONCE_HEIGHT = 50
_MIN_NAME_WIDTH = 16
# The terminal's codes to switch to its other screen and hide the cursor, and to undo that.
_TAKE_SCREEN, _GIVE_SCREEN_BACK = "\x1b[?1049h\x1b[?25l", "\x1b[?1049l\x1b[?25h"
_HOME, _ERASE_LINE = "\x1b[H", "\x1b[K"


def top(link: Link, interval: str, once: bool) -> None:
    seconds = _seconds(interval)
    if once or not output.takes_codes():
        print(*_view(link, output.screen_width(), _ONCE_HEIGHT), sep="\n")
        return
    # With no daemon, this fails before it takes the screen.
    lines = _view(link, *(size := shutil.get_terminal_size()))
    with contextlib.suppress(KeyboardInterrupt), _whole_terminal() as keyboards:
        while True:
            shown = (lines + [""] * size.lines)[: size.lines]
            print(_HOME + "\n".join(_ERASE_LINE + line for line in shown), end="", flush=True)
            pressed, _, _ = select.select(keyboards, [], [], seconds)
            # A terminal that has hung up reads as empty for ever.
            if pressed and os.read(pressed[0], 1) in (b"q", b"Q", b""):
                return
            try:
                lines = _view(link, *(size := shutil.get_terminal_size()))
            except DaemonUnavailable as error:
                report = f"{time.strftime('%X')}  {output.plain(str(error))}"
                lines = textwrap.wrap(report, size.columns)


def _view(link: Link, width: int, height: int) -> list[str]:
    reply, entries = link.status(), list(link.entries(""))
    heading = (
        f"shmd {reply.version}  {time.strftime('%X')}  clients: {reply.clients - 1}  "
        f"segments: {reply.segments}  waiters: {reply.waiters}"
    )
    pools = output.aligned(views.POOL_HEADINGS, views.pool_rows(reply), views.POOL_FIGURES)
    room = height - len(pools) - 6  # the heading, two more tables' headings and the blank lines
    users = _users(reply, entries, max(room // 3, 1))
    largest = heapq.nlargest(max(room - len(users) + 1, 1), entries, key=_charged)
    infos = sorted(listing.describe(link, largest), key=lambda info: -info.nbytes)
    holders = views.holder_lines(infos, width)[: room // 4 + 1] if room >= 8 else []
    if holders:
        infos = infos[: room - len(users) - len(holders)]
    segments = _segments(reply, infos, checkpoints.unwritten_among(entries), width)
    lines = []
    for table in filter(None, ([heading], pools, users, segments, holders)):
        first, *rest = (output.head(line, width) for line in table)
        lines += ["", output.styled(first, output.BOLD), *rest]
    return lines[1:]


def _charged(entry: pb.Entry) -> int:
    return entry.segment.charged or entry.segment.size


def _users(reply: pb.StatusReply, entries: Sequence[pb.Entry], limit: int) -> list[str]:
    kept, segments = Counter[tuple[int, str]](), Counter[tuple[int, str]]()
    for entry in entries:
        kept[key := (entry.uid, entry.segment.spec.pool)] += _charged(entry) * (
            entry.state == "kept"
        )
        segments[key] += 1
    rows = []
    for pool in reply.pools:
        for user in pool.users:
            if user.used or user.HasField("quota"):
                more = format_size(kept[key := (user.uid, pool.name)]), str(segments[key])
                rows.append((user.used, [*views.user_row(pool, user), *more]))
        if others := pool.used - sum(user.used for user in pool.users):
            rows.append((others, ["(others)", pool.device, format_size(others), *"----"]))
    largest = (row for _, row in heapq.nlargest(limit, rows, key=itemgetter(0)))
    counts = ("NO HOLDER", "SEGMENTS")
    return output.aligned((*views.USER_HEADINGS, *counts), largest, (*views.USER_FIGURES, *counts))


def _segments(
    reply: pb.StatusReply, infos: list[listing.SegmentInfo], unwritten: set[int], width: int
) -> list[str]:
    devices = views.devices_of(reply)
    rows = [
        [
            views.title(info),
            user_name(info.uid),
            devices.get(info.device, info.device),
            views.size_of(info),
            views.why_alive(info, unwritten),
        ]
        for info in infos
    ]
    headings = ("NAME", "USER", "DEVICE", "SIZE", "ALIVE BECAUSE")
    rest = output.aligned(headings[1:], (row[1:] for row in rows), {"SIZE"})
    room = max(width - max(map(output.width_of, rest)) - 2, _MIN_NAME_WIDTH, width // 3)
    return output.aligned(headings, ([_tail(row[0], room), *row[1:]] for row in rows), {"SIZE"})


def _tail(name: str, width: int) -> str:
    """Names of one job differ at the end."""
    if output.width_of(name) <= width:
        return name
    return "..." + output.head(name[::-1], width - 3)[::-1]


@contextlib.contextmanager
def _whole_terminal() -> Iterator[list[int]]:
    """Takes the screen, and any keyboard, until the block ends. Yields the latter's descriptor."""
    keyboards = [sys.stdin.fileno()] if sys.stdin and sys.stdin.isatty() else []
    with contextlib.ExitStack() as stack:
        for keyboard in keyboards:
            mode = termios.tcgetattr(keyboard)
            stack.callback(termios.tcsetattr, keyboard, termios.TCSADRAIN, mode)
            tty.setcbreak(keyboard)
        stack.callback(print, end=_GIVE_SCREEN_BACK, flush=True)
        print(end=_TAKE_SCREEN)
        yield keyboards


def _seconds(interval: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.1 <= (seconds := parse_duration(interval)) <= 3600:
            return seconds
    raise InvalidRequest(f'--interval is a time from "100ms" to "1h", not {interval!r}')
