"""Runs this Python on stand-in GPUs: `python -m tests.harness.stand_in -m pytest -m cuda`."""

import os
import signal
import subprocess
import sys

from tests.harness import stand_in

with stand_in.folder_for_all("stand-in") as libraries, stand_in.folder_for_all("gpus") as node:
    stand_in.build(libraries)
    search_path = [str(stand_in.SOURCES / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(
        STAND_IN_FOLDER=node,
        LD_LIBRARY_PATH=libraries,
        LD_PRELOAD=f"{libraries}/libcuda.so.1",
        PYTHONPATH=os.pathsep.join(search_path),
    )
    with subprocess.Popen([sys.executable, *sys.argv[1:]]) as program:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the program gets it too
        signal.signal(signal.SIGTERM, lambda number, frame: program.terminate())
sys.exit(program.returncode)
