"""The command line. A subcommand's module loads only when it runs, so that each starts quickly."""

import argparse
import gc
import io
import os
import signal
import sys

from shmd.daemon.errors import CannotStart
from shmd_protos.errors import ShmdError


def make_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The whole command's parser, and each subcommand's by its name."""
    root = argparse.ArgumentParser(
        "shmd",
        description="Shared CPU and GPU memory for PyTorch processes, freed when its last holder "
        "is gone.",
    )
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, summary: str, more: str = "") -> argparse.ArgumentParser:
        text = f"{summary} {more}"
        return commands.add_parser(name, help=summary, description=text, allow_abbrev=False)

    def switch(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
        parser.add_argument(flag, action="store_true", help=help)

    serve = command(
        "serve",
        "Run the daemon.",
        "SIGTERM stops it. SIGHUP loads new code and configuration, and loses nothing.",
    )
    for flag, value, help in (
        ("--config", "FILE", "A TOML file. Flags override it."),
        ("--socket-dir", "DIR", "Where to listen. Default: $SHMD_ADDRESS or /run/shmd."),
        ("--metrics", "HOST:PORT|off", "Prometheus endpoint. Default: 127.0.0.1:9847."),
        ("--capacity", "SIZE", "Size of the cpu pool: 64GiB, 500MB, 25%%. Default: 50%%."),
    ):
        serve.add_argument(flag, metavar=value, help=help)
    switch(serve, "--check", "Only check the settings and the installed code.")
    switch(serve, "--on-demand", argparse.SUPPRESS)

    relative = "With no leading slash, within your namespace."
    ls = command("ls", "List your segments and why each is alive.", "Root sees everyone's.")
    starting = f"Only names that start so. {relative}"
    ls.add_argument("prefix", nargs="?", default="", metavar="PREFIX", help=starting)

    rm = command("rm", "Free names at once, and their memory when its holders let go.")
    rm.add_argument("names", nargs="+", metavar="NAME", help=relative)
    switch(rm, "--prefix", "Remove every name that starts with NAME.")
    rm.add_argument("--version", help="Only this version of each name, on every device.")
    rm.add_argument("--user", metavar="NAME|UID", help="For root: only this user's names.")

    preload = command(
        "preload",
        "Load safetensors files for client.weights.",
        "On a terminal it shows its progress. `shmd rm` frees the copy.",
    )
    model = "A file, or a folder with one or with an index of shards."
    preload.add_argument("source", nargs="?", metavar="SOURCE", help=model)
    for flag, value, default, help in (
        ("--dtype", "DTYPE", None, "For floating-point tensors. Default: as stored."),
        ("--device", "DEVICE", "cpu", "Such as cuda:0. Default: cpu."),
        ("--keep", "TIME", "forever", "Past its last holder: 90s, 12h. Default: forever."),
        ("--list", "FILE", None, "In place of SOURCE: each line has a SOURCE and its flags."),
    ):
        preload.add_argument(flag, metavar=value, default=default, help=help)
    switch(preload, "--public", "One copy for all users who can read the files.")

    status = command("status", "Show the daemon, pools and quotas.", "Fails if no daemon answers.")

    top = command("top", "Watch pools, users and the largest segments.", "Press q to quit.")
    between = "Between updates: 500ms, 5s. Default: 2s."
    top.add_argument("-n", "--interval", default="2s", metavar="TIME", help=between)
    switch(top, "--once", "Print one view and exit, as into a pipe.")

    export = command(
        "export",
        "Write a checkpoint's model as one safetensors file.",
        "Its tensors are whole, and have no prefix of DDP, FSDP or torch.compile.",
    )
    export.add_argument("folder", metavar="FOLDER", help="A run's folder or URL.")
    export.add_argument("out", metavar="OUT.safetensors")
    export.add_argument("--step", type=int, metavar="N", help="Default: the newest.")
    entry = 'The entry of the state, or "" for all of it. Default: model.'
    export.add_argument("--key", default="model", help=entry)

    doctor = command(
        "doctor",
        "Check the daemon, this shell's limits and the GPUs.",
        "Each problem comes with its remedy. Exits with 1 if a check fails; warnings do not count.",
    )
    command(
        "install",
        "Install, or upgrade, and start the systemd service.",
        "The service runs this very Python. An existing /etc/shmd/shmd.toml stays, and a running "
        "daemon is restarted without losing anything.",
    )
    uninstall = command(
        "uninstall",
        "Stop and remove the systemd service.",
        "The user shmd stays, and so does a configuration file that was edited.",
    )
    switch(uninstall, "--force", "Even if segments exist.")

    for parser in (ls, status, doctor):
        switch(parser, "--json", "Print JSON instead of a table.")
    where = "The daemon's socket folder. Default: $SHMD_ADDRESS, /run/shmd, or your own daemon."
    for parser in (ls, rm, preload, status, top, export, doctor):
        parser.add_argument("--address", metavar="DIR", help=where)
    return root, commands.choices


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may be in any script
    try:
        try:
            _run(*_parse(sys.argv[1:]))
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except (ShmdError, CannotStart) as error:
        sys.exit(f"shmd: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def _parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    root, commands = make_parsers()
    if not words or words[0] not in commands:
        if words:
            root.parse_args(words[:1])  # it gives the help, or says what is wrong
        root.exit(2, root.format_help())
    parser = commands[words[0]]
    # Flags may stand between names. In older Pythons, the parser for that mishandles "--".
    parse = parser.parse_args if "--" in words else parser.parse_intermixed_args
    return words[0], parse(words[1:])


def _run(command: str, given: argparse.Namespace) -> None:
    if command == "serve":
        from shmd.cli.serve import serve

        return serve(**vars(given))
    if command == "preload":
        from shmd.cli.preload import preload

        return preload(make_parsers()[1][command], given)
    if command == "doctor":
        from shmd.cli.doctor import doctor

        return doctor(given.address, given.json)
    if command in ("install", "uninstall"):
        from shmd.cli.install import install, uninstall

        return install() if command == "install" else uninstall(given.force)

    from shmd.cli import rm, views
    from shmd_client.link.discovery import find_daemon
    from shmd_client.link.link import link_to

    # Or the collections at exit would walk all that was imported, for a tenth of the whole time.
    gc.freeze()
    # This link never starts a daemon, since looking should not change what is there.
    link = link_to(find_daemon(given.address)[0])
    if command == "rm":
        return rm.rm(link, given.names, given.prefix, given.user, given.version)
    if command == "export":
        from shmd_client.checkpoints.export import export

        # So that it clears up, on a file system where its unfinished file has a name.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        return export(link, given.folder, given.out, given.step, given.key)
    if command == "top":
        from shmd.cli.top import top

        return top(link, given.interval, given.once)
    if command == "ls":
        return views.ls(link, given.prefix, given.json)
    return views.status(link, given.json)
