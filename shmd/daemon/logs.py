"""One line per event, on standard error."""

import logging
import os
import sys

_SYSLOG = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}


class _Journald(logging.Formatter):
    """The journal adds the time itself, and takes the priority from a prefix."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_SYSLOG.get(record.levelno, 3)}>"
        return prefix + super().format(record).replace("\n", f"\n{prefix}")


def set_up(level: str) -> None:
    handler = logging.StreamHandler()
    stream = os.fstat(sys.stderr.fileno())
    if os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
        handler.setFormatter(_Journald())
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("shmd").setLevel(level.upper())
    # No line shows any of these, and finding the caller's source line is a third of its cost.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
