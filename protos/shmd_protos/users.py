"""Users' names and uids, from the name service."""

import contextlib
import pwd
import threading
import time

_LOOKUP_SECONDS, _ASK_AGAIN_SECONDS = 2.0, 60.0
_user_names: dict[int, str] = {}
_next_lookups: dict[int, float] = {}
_looking_up = threading.Lock()
_last_lookup = threading.Thread()


def uid_of(user: str) -> int | None:
    """Of a name, or of a uid in digits, which needs no account. None if no such name is found."""
    try:
        return int(user) if user.isdecimal() and int(user) < 2**32 else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        return None


def user_name(uid: int) -> str:
    """The uid in digits while the name service lacks it, or is slow to answer."""

    def look_up() -> None:
        with contextlib.suppress(KeyError):
            _user_names[uid] = pwd.getpwuid(uid).pw_name

    global _last_lookup
    with _looking_up, contextlib.suppress(RuntimeError):  # at the limit on threads
        due = uid not in _user_names and time.monotonic() >= _next_lookups.get(uid, 0)
        # One at a time, so a service that hangs costs one wait and one thread.
        if due and not _last_lookup.is_alive():
            _next_lookups[uid] = time.monotonic() + _ASK_AGAIN_SECONDS
            _last_lookup = threading.Thread(target=look_up, daemon=True)
            _last_lookup.start()
            _last_lookup.join(_LOOKUP_SECONDS)
    return _user_names.get(uid, str(uid))
