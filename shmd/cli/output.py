"""Tables and JSON."""

import json
from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[str]
) -> Table:
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        if heading in numeric:
            result.add_column(heading, justify="right", no_wrap=True)
        else:
            result.add_column(heading, overflow="fold")
    for row in rows:
        # As Text, so that a name such as "[red]" or ":smile:" is not read as markup.
        result.add_row(*map(Text, row))
    return result


def console() -> Console:
    terminal = Console(highlight=False, markup=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = 100_000  # one row a line, for grep
    return terminal


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))
