"""The `shmd` command, as a rank runs it."""

import contextlib
import ctypes
import io
import os
import sys

from shmd.cli.main import main


def run_here(me, arguments, uid):
    if uid is not None:
        os.seteuid(uid)
        # Files are still read as root, since another user may be unable to read this Python.
        ctypes.CDLL(None).setfsuid(0)
    out, err, sys.argv = io.StringIO(), io.StringIO(), ["shmd", *arguments]
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main() or 0
        except SystemExit as end:
            status = end.code
    if isinstance(status, str):
        return 1, out.getvalue(), err.getvalue() + status
    return status, out.getvalue(), err.getvalue()
