"""shmd status"""

import dataclasses
from collections.abc import Iterable

from rich.table import Table

from shmd.cli import output
from shmd.cli.options import AddressOption, JsonOption, connect
from shmd_client.connection import listing
from shmd_protos.units import format_size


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
    output.console().print(pool_table(pools))


def pool_table(pools: Iterable[listing.PoolInfo]) -> Table:
    figures = ("USED", "CACHED", "CAPACITY", "USE")
    rows = (
        [
            pool.name,
            pool.device,
            *map(format_size, (pool.used, pool.cached, pool.capacity)),
            f"{pool.used / pool.capacity:.0%}" if pool.capacity else "-",
        ]
        for pool in pools
    )
    return output.table(("POOL", "DEVICE", *figures), rows, numeric=figures)
