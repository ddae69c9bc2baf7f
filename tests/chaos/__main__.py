import argparse
import contextlib
import gc
import os
import signal
import tempfile
import time
import warnings
from pathlib import Path

from tests.chaos import census


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    parser.add_argument("--kills", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    census.mark_descendants()

    # Only now, so that torch is imported once. Every process is forked from this one.
    import shmd_client.client  # noqa: F401
    from tests.chaos import conditions
    from tests.chaos.campaign import Campaign
    from tests.chaos.node import NodeDaemon
    from tests.harness.cgroup import memory_cgroup

    gc.freeze()
    warnings.filterwarnings("ignore", "the shmd daemon .* was replaced")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o1777)
        if privileged := os.geteuid() == 0:
            cgroup = stack.enter_context(memory_cgroup(conditions.MEMORY_LIMIT))
            (folder / "cgroup").symlink_to(cgroup)
        else:
            print("Not root, so with no memory limit, PID namespace or second user.")
        config = f"[limits]\nsegments = {conditions.SEGMENT_LIMIT}"
        daemon = stack.enter_context(NodeDaemon("--capacity=160MiB", config=config))
        campaign = Campaign(daemon, folder, options.seed, privileged)
        try:
            campaign.run(options.kills, options.rounds)
        finally:
            print(f"{campaign.kills} kills in {time.monotonic() - began:.0f} s")
            print("faults:", dict(campaign.faults))
            print("checked steps:", dict(campaign.steps))
    print("Every promise held.")


if __name__ == "__main__":
    main()
