"""Finds out, through torch's store, who is in a group and which of them share a daemon."""

import dataclasses
import json
import os
import socket
from collections.abc import Sequence

from torch.distributed import Store  # type: ignore[attr-defined]

from shmd_client.connection.link import Link, new_id
from shmd_client.memory import segments
from shmd_client.memory.mapping import Mapping
from shmd_protos.errors import Mismatch
from shmd_protos.v1 import shmd_pb2 as pb

# Covers the segment's layout, the signatures and what leaders send each other.
FORMAT = 2


@dataclasses.dataclass(frozen=True)
class Member:
    # In the default group, as users know it.
    rank: int
    pid: int
    # Its presence key.
    key: int
    # Equal for the ranks of one daemon.
    node: str
    # Equal for ranks that can reach each other on loopback, if they are on one node. 0 for none.
    network: int
    host: str
    # New for each group. The first member's names the group's segment and keys in the store.
    nonce: str

    def __str__(self) -> str:
        return f"rank {self.rank} (pid {self.pid} on {self.host})"


def shared_segment(link: Link, name: str, nbytes: int, timeout: float) -> Mapping:
    """Gets or creates it. Its note is a random token, which its creator chose."""
    spec = pb.Spec(kind="group", pool="cpu", nbytes=nbytes, note=new_id().encode())
    request = pb.AcquireRequest(
        name=f"/torch.distributed/{name}", spec=spec, create=True, wait_filling=timeout
    )
    return segments.obtain(link, request)


def meet(
    link: Link, store: Store, index: int, ranks: Sequence[int], timeout: float
) -> list[Member]:
    # Host names, boot ids and inode numbers all repeat among containers and cloned machines. Ranks
    # that read the same token do share memory. Nobody lets go of it until all have read it.
    beacon = shared_segment(link, "node", 1, timeout)
    me = Member(
        rank=ranks[index],
        pid=os.getpid(),
        key=link.presence.key,
        node=beacon.segment.spec.note.decode(),
        network=_network(),
        host=os.uname().nodename,
        nonce=new_id(),
    )
    store.set(_key(index), json.dumps([FORMAT, dataclasses.asdict(me)]))
    members = []
    entries = store.multi_get([_key(other) for other in range(len(ranks))])
    for rank, entry in zip(ranks, entries, strict=True):
        their_format, fields = json.loads(entry)
        if their_format != FORMAT:
            raise Mismatch(
                f"rank {rank} has a shmd with group format {their_format}, and rank {me.rank} one "
                f"with format {FORMAT}. Install the same release for every rank."
            )
        members.append(Member(**fields))
    return members


def forget(store: Store, index: int) -> None:
    """A store can outlive the group, and the next group of this name must not read this entry."""
    store.delete_key(_key(index))


def _network() -> int:
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind(("127.0.0.1", 0))
            probe.connect(probe.getsockname())  # sends nothing, and fails if loopback is down
        return os.stat("/proc/self/ns/net").st_ino
    except OSError:
        return 0


def _key(index: int) -> str:
    return f"shmd/member/{index}"
