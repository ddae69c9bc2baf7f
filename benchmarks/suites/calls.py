"""Calls to the daemon, against the least that a gRPC call costs."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator

import grpc

from benchmarks.measure import Row, medians, within
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank

CLIENTS, EACH = 200, 10
# Four times what 0.2.1 reached on two cores.
CREATES_A_SECOND = 4 * 290


def rows() -> Iterator[Row]:
    with Daemon() as daemon, grpc.insecure_channel(f"unix:{daemon.address}/shmd.sock") as channel:
        # Health's Check on the same server: as near to an empty call as gRPC has.
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        client, names = daemon.client(), map(str, itertools.count())
        with contextlib.closing(Rank(daemon.address)) as owner:
            owner.hold("small", 16)
            empty, create, filled, attach = medians(
                lambda: check(b""),
                lambda: client.acquire(next(names), 16),
                lambda: client.acquire(next(names), 16, init=lambda tensor: None),
                lambda: client.attach("small"),
                rounds=31,
                calls=50,
            )
        peer = "an empty grpcio call"
        yield within("Create a small tensor", create, peer, empty, 2)
        yield within("Create a small tensor with an `init`", filled, peer, empty, None)
        yield within("Attach a small tensor", attach, peer, empty, 0.5)
        rate = crowd(daemon)
        yield Row(
            f"{CLIENTS} clients create small tensors at once",
            f"{rate:,.0f} a second",
            peer,
            f"{1 / rate / empty:.2f}x the time",
            f">= {CREATES_A_SECOND:,} a second",
            rate >= CREATES_A_SECOND,
            f"{1 / empty:,.0f} a second",
        )


def crowd(daemon: Daemon) -> float:
    """Creates a second. Each client has made its connections before the clock starts."""

    def create(me, count):
        for number in range(count):
            me.client.acquire(f"{me.name}/{number}", 16)

    with contextlib.ExitStack() as stack:
        everyone = [
            stack.enter_context(contextlib.closing(Rank(daemon.address))) for _ in range(CLIENTS)
        ]
        for number, rank in enumerate(everyone):
            rank.run(lambda me, name: setattr(me, "name", name), number)
        rates = []
        for _ in range(4):
            began = time.perf_counter()
            for rank in [rank.start(create, EACH) for rank in everyone]:
                rank.result()
            rates.append(CLIENTS * EACH / (time.perf_counter() - began))
    return statistics.median(rates[1:])
