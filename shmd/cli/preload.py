"""shmd preload"""

import argparse
import codecs
import io
import math
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from shmd.daemon.config import parse_duration
from shmd_client import torch_glue
from shmd_client.link.discovery import find_daemon
from shmd_client.link.link import link_to
from shmd_client.memory.arguments import pool_of
from shmd_protos.errors import InvalidRequest, ShmdError
from shmd_protos.units import format_duration, format_size
from shmd_protos.v1 import shmd_pb2 as pb


def preload(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    if (given.source is None) == (given.list is None):
        parser.error("give either a SOURCE or --list")
    if given.list is None:
        return _preload(given)
    try:
        lines = Path(given.list).read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    except OSError as error:
        raise InvalidRequest(f"cannot read {given.list}: {error.strerror}") from None
    failed = False
    for number, line in enumerate(lines, 1):
        try:
            if words := list(_words(os.fsdecode(line))):
                # The command's own flags are each line's defaults.
                wanted = parser.parse_args(words, argparse.Namespace(**vars(given)))
                if wanted.source is None:
                    raise InvalidRequest("it has no SOURCE")
                _preload(wanted)
        except (ShmdError, ValueError, SystemExit) as error:
            why = "it has the wrong arguments" if isinstance(error, SystemExit) else error
            print(f"shmd: {given.list}, line {number}: {why}", file=sys.stderr)
            failed = True
    sys.exit(int(failed))


def _words(line: str) -> Iterator[str]:
    """As in a shell, only a word's first # starts a comment. shlex would take any."""
    lexer = shlex.shlex(stream := io.StringIO(line), posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    while line[stream.tell() :].lstrip(lexer.whitespace)[:1] not in ("", "#"):
        yield next(lexer)


def _preload(given: argparse.Namespace) -> None:
    try:
        keep = parse_duration(given.keep)
    except ValueError as error:
        raise InvalidRequest(f"--keep: {error}") from None
    link = link_to(*find_daemon(given.address))
    if given.public and given.device.partition(":")[0] != "cpu":
        raise InvalidRequest(
            "--public is only for the CPU, since a GPU cannot stop a reader from writing"
        )
    if given.public and link.address.abstract:
        raise InvalidRequest(
            f"--public needs the node's daemon, and {link.address} serves only you. See "
            "`shmd install`."
        )
    torch_glue.require()
    from shmd_client.objects.weights import copies
    from shmd_client.objects.weights.source import Source

    source = Source(given.source)
    request = pb.AcquireRequest(name=copies.name_of(source), create=True, keep=keep)
    request.spec.pool, request.wait, request.wait_filling = pool_of(given.device), 600, math.inf
    segment = copies.obtain(link, request, source, given.dtype, publish=given.public).segment
    if not segment.name:
        return print(f"{given.source} is loaded already, as a public copy", flush=True)
    # An earlier call may have asked for longer.
    keep = max([keep, *(e.keep for e in link.entries(segment.name) if e.segment.id == segment.id)])
    kept = "forever" if keep == math.inf else f"for {format_duration(keep)}"
    what = f"{format_size(segment.size)} on {given.device}{', public' * given.public}"
    print(f"loaded {segment.name} ({what}, kept {kept})", flush=True)
