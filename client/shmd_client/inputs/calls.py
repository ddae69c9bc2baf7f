"""Tells which code runs within a block. A library's registry may lead to any of the user's.

`noting` fills a dict with each body, and whether the block itself is known to have called it.
"""

import contextlib
import cProfile
import sys
from collections.abc import Iterator
from types import CodeType

from shmd_client import process
from shmd_client.process import greenlets

if sys.version_info >= (3, 12):
    _watching: dict[int, tuple[int, dict[CodeType, bool]]] = {}

    def _started(body: CodeType, offset: int) -> object:
        for caller, ran in list(_watching.values()):
            ran[body] = ran.get(body) or caller == greenlets.current()
        return sys.monitoring.DISABLE  # so that each function is reported only once

    def _update() -> None:
        """Python has two ids that it has not set aside for debuggers and the like."""
        with process.no_fork:
            for tool in (4, 3):
                with contextlib.suppress(ValueError):
                    sys.monitoring.use_tool_id(tool, "shmd")
                if sys.monitoring.get_tool(tool) == "shmd":
                    event = sys.monitoring.events.PY_START
                    sys.monitoring.register_callback(tool, event, _started)
                    sys.monitoring.set_events(tool, event if _watching else 0)
                    sys.monitoring.restart_events()
                    return

    @contextlib.contextmanager
    def noting(ran: dict[CodeType, bool]) -> Iterator[None]:
        try:
            _watching[id(ran)] = greenlets.current(), ran
            _update()
            yield
        finally:
            _watching.pop(id(ran), None)
            _update()

else:

    @contextlib.contextmanager
    def noting(ran: dict[CodeType, bool]) -> Iterator[None]:
        """Only in this thread. A profiler that is running already is read, and left to run."""
        ours = cProfile.Profile(subcalls=False, builtins=False)
        try:
            if not sys.getprofile():
                ours.enable()
            yield
        finally:
            if (active := sys.getprofile()) is ours:  # type: ignore[comparison-overlap]
                ours.disable()
            if isinstance(active, cProfile.Profile):
                own = active is ours and not greenlets.present()
                ran.update((e.code, own) for e in active.getstats() if isinstance(e.code, CodeType))
