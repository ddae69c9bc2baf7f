"""shmd doctor"""

import dataclasses
import sys
import textwrap

import typer
from rich.text import Text

from shmd.cli import output
from shmd.cli.checks import Finding, daemon, machine
from shmd.cli.options import AddressOption, JsonOption

_STYLES = {"ok": "green", "warn": "bold yellow", "fail": "bold red"}
_INDENT = 18


def doctor(as_json: JsonOption = False, address: AddressOption = None) -> None:
    """Check the daemon, this shell's limits and the GPUs.

    Each problem comes with its remedy. Exits with 1 if a check fails; warnings do not count.
    """
    findings = [*daemon.findings(address), *machine.findings()]
    if as_json:
        output.print_json(list(map(dataclasses.asdict, findings)))
    else:
        for finding in findings:
            _print(finding)
    raise typer.Exit(int(any(finding.level == "fail" for finding in findings)))


def _print(finding: Finding) -> None:
    terminal = output.console()
    width = max(terminal.width - _INDENT, 20) if terminal.is_terminal else sys.maxsize
    lines = [
        line
        for text in (finding.text, finding.remedy and f"-> {finding.remedy}")
        # A path or a command must stay whole, to be copied.
        for line in textwrap.wrap(
            output.plain(text), width, break_long_words=False, break_on_hyphens=False
        )
    ]
    level = f"{finding.level:6}", _STYLES[finding.level]
    body = f"\n{'':{_INDENT}}".join(lines)
    terminal.print(Text.assemble(level, f"{finding.subject:12}", body), soft_wrap=True)
