"""Tables and JSON. Whatever is shown is plain text: users choose names, and root reads them."""

import itertools
import json
import os
import shutil
import sys
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence

Rows = Iterable[Sequence[str]]

# The terminal's own codes for them.
BOLD, GREEN, BOLD_YELLOW, BOLD_RED = "1", "32", "1;33", "1;31"
_GAP = "  "
_NARROWEST_FOLD = 4


def plain(text: str) -> str:
    """With escapes in place of control characters, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def takes_codes() -> bool:
    """Whether standard output is a terminal that obeys escape codes."""
    return bool(sys.stdout) and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def styled(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[m" if takes_codes() and not os.getenv("NO_COLOR") else text


def screen_width() -> int:
    """A pipe has no limit, so that grep gets whole lines."""
    is_terminal = sys.stdout and sys.stdout.isatty()
    return shutil.get_terminal_size().columns if is_terminal else sys.maxsize


def width_of(text: str) -> int:
    """In a terminal's columns: two for a wide character, and none for an accent."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in spacing)


def head(text: str, width: int) -> str:
    """As much of its start as fits."""
    text = text[:width]
    while width_of(text) > width:
        text = text[:-1]
    return text


def aligned(
    headings: Sequence[str], rows: Rows, numeric: Collection[str], width: int = sys.maxsize
) -> list[str]:
    """The table's lines. To fit `width`, the widest columns of text fold onto further lines."""
    cells = [headings, *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]
    texts = [number for number, heading in enumerate(headings) if heading not in numeric]
    for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - width):
        widest = max(texts, key=widths.__getitem__)
        widths[widest] -= widths[widest] > _NARROWEST_FOLD

    def pad(cell: str, heading: str, room: int) -> str:
        space = " " * (room - width_of(cell))
        return space + cell if heading in numeric else cell + space

    return [
        _GAP.join(map(pad, line, headings, widths)).rstrip()
        for row in cells
        for line in itertools.zip_longest(*map(_folded, row, widths), fillvalue="")
    ]


def _folded(cell: str, width: int) -> Iterator[str]:
    while width_of(cell) > width:
        piece = head(cell, width)
        piece = piece[: piece.rfind(" ") + 1] or piece
        yield piece.rstrip()
        cell = cell[len(piece) :]
    yield cell


def print_table(headings: Sequence[str], rows: Rows, numeric: Collection[str]) -> None:
    first, *rest = aligned(headings, rows, numeric, screen_width())
    print(styled(first, BOLD), *rest, sep="\n")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))
