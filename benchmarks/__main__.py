"""Runs the benchmarks and prints one table. Nothing else should be running."""

import argparse
import importlib
import pkgutil
import sys

from benchmarks import suites
from shmd.cli import output


def main() -> None:
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(known)}; by default all")
    named = parser.parse_args().suites
    chosen = named or known
    if unknown := set(chosen) - set(known):
        parser.error(f"no suite called {', '.join(unknown)}")
    rows = []
    for name in chosen:
        before = len(rows)
        for row in importlib.import_module(f"{suites.__name__}.{name}").rows():
            print(f"measured: {row.work}", file=sys.stderr)
            verdict = {True: "met", False: "MISSED", None: ""}[row.met]
            rows.append([row.work, row.ours, row.peer, row.result, row.target, verdict])
        if named and len(rows) == before:
            sys.exit(f"the suite {name} cannot run on this machine")
    headings = ("WORK", "SHMD", "PEER", "RESULT", "TARGET", "")
    output.print_table(headings, rows, numeric={"SHMD"})


if __name__ == "__main__":
    main()
