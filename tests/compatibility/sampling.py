"""Takes this release's samples."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

from shmd.daemon.config import Source
from shmd.daemon.persistence.launch import Launch
from tests.compatibility import store
from tests.compatibility.samples import CONFIG, SAMPLES
from tests.harness.daemon import Daemon

LAUNCH = Launch(Source("shmd.toml", CONFIG, "/srv/shmd", "off", "1g", 60.0), "/srv/shmd", 3, 4, 5)


def take():
    """What a daemon that has one of each leaves with systemd when it is stopped."""
    with contextlib.ExitStack() as stack:
        notify = Path(stack.enter_context(tempfile.TemporaryDirectory()), "notify")
        held = stack.enter_context(store.listening(notify))
        daemon = stack.enter_context(Daemon(config=CONFIG, env={"NOTIFY_SOCKET": str(notify)}))
        client = daemon.client()
        for name, kind in SAMPLES.items():
            kind.make(client, f"/{name}")

        def stop(tensor):
            daemon.stop()
            raise InterruptedError

        # In the middle of an init, so that there is a claim among the records.
        with contextlib.suppress(InterruptedError):
            client.acquire("/unfinished", 1, init=stop)
        return {
            "names": list(SAMPLES),
            "uid": os.geteuid(),
            "address": daemon.address,
            "launch": json.loads(LAUNCH.environment()["SHMD_LAUNCH"]),
            "config": CONFIG,
            "store": {name: store.dump(descriptor) for name, descriptor in held.items()},
        }
