"""Finds the uids of the users whom the settings name.

The name service may be down, hang, or start after the daemon, and a user may have been deleted.
None of that may keep a server from starting, so only a check of the settings refuses a name.
"""

import asyncio
import contextlib
import logging

from shmd.daemon.config import Settings
from shmd.daemon.errors import CannotStart
from shmd.daemon.server.runtime import Runtime
from shmd_protos.users import uid_of

log = logging.getLogger(__name__)

# Clients wait 8 s for a server that is starting.
_START_SECONDS = 2.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.5, 30.0


def check(settings: Settings, path: str | None) -> None:
    """For a reload or --check, where an operator is there to correct the file."""
    uids = {user: uid_of(user) for user in settings.named_users}
    if unknown := [user for user, uid in uids.items() if uid is None]:
        raise CannotStart(f"{path}: {_not_found(unknown)}. Correct the name, or give the uid")
    first: dict[int | None, str] = {}
    for user in settings.users:
        if (other := first.setdefault(uids[user], user)) != user:
            raise CannotStart(f"{path}: {other!r} and {user!r} under [users] are the same user")


async def look_up(runtime: Runtime) -> asyncio.Task[None]:
    """Fills `runtime.uids`. Returns the task that goes on asking for the names that are missing."""
    asked_all = asyncio.Event()
    asking = asyncio.create_task(_keep_asking(runtime, asked_all))
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(asked_all.wait(), _START_SECONDS)
    if missing := _missing(runtime):
        log.warning("%s. Their settings apply once they are found", _not_found(missing))
    return asking


async def _keep_asking(runtime: Runtime, asked_all: asyncio.Event) -> None:
    pause = _FIRST_RETRY_SECONDS
    while True:
        for user in _missing(runtime):
            if (uid := await asyncio.to_thread(uid_of, user)) is not None:
                runtime.add_uid(user, uid)
        asked_all.set()
        if not _missing(runtime):
            return
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LAST_RETRY_SECONDS)


def _missing(runtime: Runtime) -> list[str]:
    """Uids first, so that they do not wait behind a name."""
    missing = (user for user in runtime.settings.named_users if user not in runtime.uids)
    return sorted(missing, key=lambda user: not user.isdecimal())


def _not_found(users: list[str]) -> str:
    return f"there is no user {', '.join(map(repr, users))}, or the name service is down"
