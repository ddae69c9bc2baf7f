"""shmd rm"""

import os
import sys

from shmd_client.link.discovery import find_namespace
from shmd_client.link.link import Link
from shmd_protos.errors import InvalidRequest, NotFound, PermissionDenied
from shmd_protos.names import MAX_NAME_BYTES, check_text, full_name
from shmd_protos.users import uid_of, user_name


def rm(link: Link, names: list[str], prefix: bool, user: str | None, version: str | None) -> None:
    uid, failed = _uid(user), False
    if version:
        check_text(version, "a version", MAX_NAME_BYTES)
    which = "" if version is None else f"version {version!r} of "
    for name in names:
        try:
            full, found = full_name(name, find_namespace(None)), False
            for owner, target in _targets(link, full, prefix, uid):
                if link.remove(target, missing_ok=prefix, uid=owner, version=version):
                    print(f"removed {which}{target}")
                    found = True
            if which and not found:
                raise NotFound(f'no name that starts with "{full}" has version {version!r}')
        except (InvalidRequest, NotFound, PermissionDenied) as error:
            print(f"shmd: {error}", file=sys.stderr)
            failed = True
    sys.exit(int(failed))


def _targets(link: Link, name: str, prefix: bool, uid: int | None) -> list[tuple[int | None, str]]:
    found = {
        (entry.uid, entry.segment.name)
        for entry in link.entries(name)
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
    if (uid := uid_of(user)) is None:
        raise InvalidRequest(f"there is no user {user!r}")
    if os.geteuid() not in (0, uid):
        raise PermissionDenied("only root may remove another user's names")
    return uid
