"""Works round what gloo lacks: an abort, a wait with no limit, and a type for its timeouts."""

import contextlib
import datetime
from collections.abc import Iterable
from typing import Any

from shmd_client.distributed.views import blank
from shmd_protos.errors import Timeout

# gloo closes its connections when a wait times out, so shmd times most waits itself.
NO_TIMEOUT = datetime.timedelta(days=3650)
# Nothing is ever sent under this tag.
UNUSED_TAG = (1 << 30) + 1


def abort(backend: Any, peers: Iterable[int]) -> None:
    """Fails all that is pending with these peers, at both ends, by letting a receive time out."""
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            backend.recv([blank(1)], peer, UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))


def has_timed_out(error: Exception) -> bool:
    """gloo raises the same type for a timeout as for a lost peer."""
    return isinstance(error, Timeout) or "Timed out" in str(error)
