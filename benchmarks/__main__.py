"""Prints each benchmark as it is measured, and then the tables. Nothing else should be running."""

import argparse
import importlib
import pkgutil
import sys
import time
import traceback

from benchmarks import pages, suites
from benchmarks.measure import Row


def parse_options(known: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--chart", metavar="FILE", help="also draw the results, as an SVG")
    parser.add_argument(
        "--write-docs",
        action="store_true",
        help="as each suite ends, put its figures in the manual's tables",
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(known):
        parser.error(f"no suite called {', '.join(unknown)}")
    return options


def describe(row: Row) -> str:
    ours = row.ours and f"shmd {row.ours}"
    peer = row.peer and f"{row.peer}: {row.theirs}".removesuffix(": ")
    target = row.target and f"target {row.target} {'met' if row.met else 'MISSED'}"
    return " | ".join(filter(None, (row.work, ours, peer, row.result, target)))


def run_suite(name: str) -> list[Row]:
    began, rows = time.monotonic(), []
    for row in importlib.import_module(f"{suites.__name__}.{name}").rows():
        print(f"{name}: {describe(row)}", flush=True)
        rows.append(row)
    if rows:
        print(f"{name}: took {time.monotonic() - began:.0f} s", flush=True)
    return rows


def main() -> None:
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    options = parse_options(known)
    tables: dict[str, list[Row]] = {}
    problems = []
    for name in options.suites or known:
        try:
            rows = run_suite(name)
        except Exception:
            traceback.print_exc()
            problems.append(f"the suite {name} failed")
            continue
        if rows:
            tables[name] = rows
            if options.write_docs:
                pages.write_suite(name, rows)
                for page in pages.HEADLINE_PAGES:
                    pages.write_headlines(page, rows)
        elif options.suites:
            problems.append(f"the suite {name} cannot run on this machine")
    for name, rows in tables.items():
        print(f"\n## {name}\n\n{pages.table(rows)}", end="")
    everything = [row for rows in tables.values() for row in rows]
    if options.write_docs and not options.suites:
        for page in pages.HEADLINE_PAGES:
            for work, peer in pages.write_headlines(page, everything):
                problems.append(f"{page.name} quotes a row that was not measured: {work} | {peer}")
    if options.chart and everything:
        importlib.import_module("benchmarks.chart").draw(everything, options.chart)
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
