"""Puts the subcommands together."""

import io
import os
import sys

import typer

from shmd.cli import serve
from shmd.daemon.errors import CannotStart
from shmd_protos.errors import ShmdError


def make_app(only_serve: bool = False) -> typer.Typer:
    """`serve` becomes the keeper, which has no use for the others' NumPy and its threads."""
    app = typer.Typer(
        help="Shared CPU and GPU memory for PyTorch processes, freed when its last holder is gone.",
        callback=lambda: None,  # or a lone subcommand would become the whole command
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command()(serve.serve)
    if not only_serve:
        from shmd.cli import doctor, install, rm, views

        for command in (
            views.ls,
            rm.rm,
            views.status,
            views.top,
            doctor.doctor,
            install.install,
            install.uninstall,
        ):
            app.command()(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may be in any script
    try:
        make_app(only_serve=sys.argv[1:2] == ["serve"])(prog_name="shmd")
    except (ShmdError, CannotStart) as error:
        sys.exit(f"shmd: {error}")
    finally:
        _flush()


def _flush() -> None:
    """A reader that has had enough, as `head` does, is no cause for a message."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
