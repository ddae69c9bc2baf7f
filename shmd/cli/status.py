"""shmd status"""

import dataclasses

from shmd.cli import output
from shmd.cli.options import AddressOption, JsonOption, connect
from shmd_client.connection import listing
from shmd_protos.units import format_size
from shmd_protos.v1 import shmd_pb2 as pb

POOL_FIGURES = ("USED", "CACHED", "CAPACITY", "USE")
POOL_HEADINGS = ("POOL", "DEVICE", *POOL_FIGURES)


def status(as_json: JsonOption = False, address: AddressOption = None) -> None:
    """Show the daemon and its pools. Fails if no daemon answers."""
    link = connect(address)
    reply = listing.status(link)
    pools = listing.pools(reply)
    # Not counting this command.
    counts = {"clients": reply.clients - 1, "segments": reply.segments, "waiters": reply.waiters}
    if as_json:
        daemon = {"address": str(link.address), "pid": reply.pid, "version": reply.version}
        output.print_json({**daemon, **counts, "pools": list(map(dataclasses.asdict, pools))})
        return
    print(f"shmd {reply.version} at {link.address}, pid {reply.pid}")
    print(", ".join(f"{what}: {count}" for what, count in counts.items()), end="\n\n")
    output.print_table(POOL_HEADINGS, pool_rows(reply), POOL_FIGURES)


def pool_rows(reply: pb.StatusReply) -> list[list[str]]:
    return [
        [
            # A GPU's whole UUID would not fit in 80 columns.
            pool.name.rsplit("-", 4)[0],
            pool.device,
            *map(format_size, (pool.used, pool.cached, pool.capacity)),
            f"{pool.used / pool.capacity:.0%}" if pool.capacity else "-",
        ]
        for pool in reply.pools
    ]


def devices_of(reply: pb.StatusReply) -> dict[str, str]:
    """Each pool's short name, such as cuda:1, as the daemon numbers its GPUs."""
    return {pool.name: pool.device for pool in reply.pools}
