"""Writes measured rows into the manual."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.measure import Row

ROOT = Path(__file__).parents[1]
# This page has every row, and the headline pages quote a few of them.
FULL_PAGE = ROOT / "docs/contributing/benchmarks.md"
HEADLINE_PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
# A headline page's tables of figures have these columns, and its other tables do not.
_HEADLINE_COLUMNS = ["Work", "Peer", "shmd", "The peer", "Result"]
_TABLE = r"(?:^\|.*\n)+"


def table(rows: Sequence[Row], columns: Sequence[str] = ()) -> str:
    """Markdown, by default of every column. An empty first cell repeats the work above it."""
    columns = columns or list(rows[0].cells())
    lines, above = [_line(columns), "|---" * len(columns) + "|\n"], None
    for row in rows:
        cells = row.cells() | ({"Work": ""} if row.work == above else {})
        lines.append(_line(cells[column] for column in columns))
        above = row.work
    return "".join(lines)


def write_suite(suite: str, rows: Sequence[Row]) -> None:
    """Replaces the table in the section whose heading names the suite, if there is one."""
    section = rf"(^## .*\(`{suite}`\)\n(?:(?!\||## ).*\n)*){_TABLE}"
    text = FULL_PAGE.read_text()
    FULL_PAGE.write_text(re.sub(section, lambda m: m[1] + table(rows), text, flags=re.M))


def write_headlines(page: Path, rows: Iterable[Row]) -> list[tuple[str, str]]:
    """Updates the rows that `page` quotes. Returns the work and peer of those not in `rows`."""
    measured = {(row.work, row.peer): row for row in rows}
    missing = []

    def update(found: re.Match[str]) -> str:
        headings, _, *body = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in found[0].splitlines()
        )
        if headings != _HEADLINE_COLUMNS:
            return found[0]
        quoted, work = [], ""
        for label, peer, ours, theirs, result in body:
            work = label or work
            if (work, peer) not in measured:
                missing.append((work, peer))
            as_it_was = Row(work, ours, peer, result, "", None, theirs)
            quoted.append(measured.get((work, peer), as_it_was))
        return table(quoted, _HEADLINE_COLUMNS)

    page.write_text(re.sub(_TABLE, update, page.read_text(), flags=re.M))
    return missing


def _line(cells: Iterable[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells) + "\n"
