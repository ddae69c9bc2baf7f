"""shmd serve"""

import dataclasses
import os
from typing import Annotated

import typer

from shmd.daemon.config import Source, parse_duration, resolve
from shmd.daemon.election import AddressTaken
from shmd.daemon.errors import CannotStart
from shmd.daemon.keeper import config_check, supervisor
from shmd.daemon.keeper.detach import detach


def serve(
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="A TOML file. Flags override it.")
    ] = None,
    socket_dir: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Where to listen. Default: $SHMD_ADDRESS or /run/shmd."),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT|off", help="Prometheus endpoint. Default: 127.0.0.1:9847."),
    ] = None,
    capacity: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Size of the cpu pool: 64GiB, 500MB, 25%. Default: 50%."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only check the settings and the installed code.")
    ] = False,
    on_demand: Annotated[bool, typer.Option("--on-demand", hidden=True)] = False,
) -> None:
    """Run the daemon.

    SIGTERM stops it. SIGHUP loads new code and configuration, and loses nothing.
    """
    path = None if config is None else os.path.abspath(config)
    source = Source(path, socket_dir=socket_dir, metrics=metrics, capacity=capacity)
    if check:
        source = source.reread()
        config_check.check(source, resolve(source).address)
        print("The settings are valid.")
        return
    if not on_demand:
        supervisor.serve(source)
        return
    try:
        idle_exit = parse_duration(os.environ.get("SHMD_IDLE_EXIT") or 60)
    except ValueError as error:
        raise CannotStart(f"SHMD_IDLE_EXIT: {error}") from error
    try:
        supervisor.serve(dataclasses.replace(source, metrics="off", idle_exit=idle_exit), detach)
    except AddressTaken:
        return  # another client was quicker
