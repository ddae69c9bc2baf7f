"""shmd rm"""

import os
import pwd
import sys
from typing import Annotated

import typer

from shmd.cli.options import AddressOption, connect
from shmd_client.link import listing
from shmd_client.link.discovery import find_namespace
from shmd_client.link.link import Link, new_id
from shmd_protos.errors import InvalidRequest, NotFound, PermissionDenied
from shmd_protos.names import full_name, user_name
from shmd_protos.v1 import shmd_pb2 as pb


def rm(
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME...", help="With no leading slash, within your namespace."),
    ],
    prefix: Annotated[
        bool, typer.Option("--prefix", help="Remove every name that starts with NAME.")
    ] = False,
    user: Annotated[
        str | None, typer.Option(metavar="NAME|UID", help="For root: only this user's names.")
    ] = None,
    address: AddressOption = None,
) -> None:
    """Free names at once, and their memory when its holders let go."""
    link, uid, failed = connect(address), _uid(user), False
    for name in names:
        try:
            for owner, target in _targets(link, full_name(name, find_namespace(None)), prefix, uid):
                request = pb.RemoveRequest(
                    request_id=new_id(), name=target, uid=owner, missing_ok=prefix
                )
                if link.call("Remove", request, pb.RemoveReply).removed:
                    print(f"removed {target}")
        except (InvalidRequest, NotFound, PermissionDenied) as error:
            print(f"shmd: {error}", file=sys.stderr)
            failed = True
    raise typer.Exit(int(failed))


def _targets(link: Link, name: str, prefix: bool, uid: int | None) -> list[tuple[int | None, str]]:
    found = {
        (entry.uid, entry.segment.name)
        for entry in listing.entries(link, name)
        if not entry.removed and uid in (None, entry.uid) and (prefix or entry.segment.name == name)
    }
    if prefix and not found:
        raise NotFound(f'no name starts with "{name}"')
    if not prefix and len(found) > 1:
        owners = ", ".join(sorted(user_name(owner) for owner, _ in found))
        raise InvalidRequest(f'several users have "{name}" ({owners}); choose one with --user')
    # With no match, the daemon's refusal has the hints.
    return [*sorted(found)] or [(uid, name)]


def _uid(user: str | None) -> int | None:
    if user is None:
        return None
    try:
        uid = int(user) if user.isdecimal() and int(user) < 2**32 else pwd.getpwnam(user).pw_uid
    except KeyError:
        raise InvalidRequest(f"there is no user {user!r}") from None
    if os.geteuid() not in (0, uid):
        raise PermissionDenied("only root may remove another user's names")
    return uid
