"""Options that several subcommands take."""

from typing import Annotated

import typer

from shmd_client.link.discovery import find_daemon
from shmd_client.link.link import Link, link_to

AddressOption = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="DIR",
        help="The daemon's socket folder. Default: $SHMD_ADDRESS, /run/shmd, or your own daemon.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def connect(address: str | None) -> Link:
    """Never starts a daemon: looking should not change what is there."""
    return link_to(find_daemon(address)[0])
