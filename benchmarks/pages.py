"""Writes measured rows into the manual."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.measure import Row

ROOT = Path(__file__).parents[1]
# Each row is on one of these two pages. The README repeats a few of the headline rows.
FULL_PAGE = ROOT / "docs/contributing/benchmarks.md"
PERFORMANCE_PAGE = ROOT / "docs/performance.md"
HEADLINE_PAGES = (ROOT / "README.md", PERFORMANCE_PAGE)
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
    """Replaces the table in the section whose heading names the suite, without headline rows."""
    tables = re.findall(_TABLE, PERFORMANCE_PAGE.read_text(), flags=re.M)
    headlines = {(row.work, row.peer) for text in tables for row in _headlines_in(text)}
    others = table([r for r in rows if (r.work, r.peer) not in headlines], list(rows[0].cells()))
    section = rf"(^## .*\(`{suite}`\)\n(?:(?!\||## ).*\n)*){_TABLE}"
    text = FULL_PAGE.read_text()
    FULL_PAGE.write_text(re.sub(section, lambda m: m[1] + others, text, flags=re.M))


def write_headlines(page: Path, rows: Iterable[Row]) -> list[tuple[str, str]]:
    """Updates the rows that `page` quotes. Returns the work and peer of those not in `rows`."""
    measured = {(row.work, row.peer): row for row in rows}
    missing: list[tuple[str, str]] = []

    def update(found: re.Match[str]) -> str:
        if not (quoted := _headlines_in(found[0])):
            return found[0]
        missing.extend((r.work, r.peer) for r in quoted if (r.work, r.peer) not in measured)
        return table([measured.get((r.work, r.peer), r) for r in quoted], _HEADLINE_COLUMNS)

    page.write_text(re.sub(_TABLE, update, page.read_text(), flags=re.M))
    return missing


def _headlines_in(text: str) -> list[Row]:
    """The rows of a table, or none if it is no table of figures."""
    headings, _, *body = ([c.strip() for c in line.split("|")[1:-1]] for line in text.splitlines())
    if headings != _HEADLINE_COLUMNS:
        return []
    rows, work = [], ""
    for label, peer, ours, theirs, result in body:
        work = label or work
        rows.append(Row(work, ours, peer, result, "", None, theirs))
    return rows


def _line(cells: Iterable[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells) + "\n"
