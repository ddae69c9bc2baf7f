"""The registry as List, Status and the metrics show it."""

import bisect
import hashlib
import heapq
import itertools
from collections.abc import Collection, Iterator
from operator import itemgetter

from shmd.daemon.registry.state import Claim, Pool, Segment, User
from shmd_protos.errors import InvalidRequest
from shmd_protos.locks import pid_of
from shmd_protos.v1 import shmd_pb2 as pb

# Small enough that a page of the longest entries fits gRPC's default limit of 4 MiB, and that
# building one keeps no other caller waiting long.
PAGE = 500
_MAX_LABELS = 8
_PLACE_BYTES = 12
_BEFORE_ALL = -1 - 256**_PLACE_BYTES


def list_page(users: Collection[User], request: pb.ListRequest, now: float) -> pb.ListReply:
    """Claims without memory, then segments in the order of their ids.

    What is created after the first page may be left out.
    """
    try:
        after = int(request.page_token, 16) if request.page_token else _BEFORE_ALL
    except ValueError:
        raise InvalidRequest("page_token must come from the previous reply") from None
    matches = heapq.merge(*(_matches(u, request.prefix, after) for u in users), key=itemgetter(0))
    page = list(itertools.islice(matches, PAGE))
    return pb.ListReply(
        entries=[
            _claim_entry(found) if isinstance(found, Claim) else _segment_entry(found, now)
            for _, found in page
        ],
        next_page_token=f"{page[-1][0]:x}" if next(matches, None) else "",
    )


def users_of(pool: Pool, uids: Collection[int], everyone: bool) -> list[pb.PoolUser]:
    """`everyone` adds those who have used the pool, or have their own quota in it."""
    if everyone:
        uids = {*uids, *pool.used_by, *pool.quotas}
    return [pb.PoolUser(uid=u, used=pool.used_by[u], quota=pool.quota_of(u)) for u in sorted(uids)]


def _matches(user: User, prefix: str, after: int) -> Iterator[tuple[int, Segment | Claim]]:
    """Each with its place in the listing."""
    # Not for every page, which would make a whole listing quadratic.
    if after <= 0 or not user.listed:
        user.listed = sorted(user.segments)
    if after < 0:
        claims = (c for c in user.claims.values() if not c.segment and c.name.startswith(prefix))
        placed = {_place_of(claim): claim for claim in claims}
        yield from ((place, placed[place]) for place in sorted(placed) if place > after)
    for position in range(bisect.bisect_right(user.listed, after), len(user.listed)):
        segment = user.segments.get(user.listed[position])
        listed = segment and not (segment.condemned or segment.stands_for)
        if segment and listed and segment.name.startswith(prefix):
            yield segment.id, segment


def _place_of(claim: Claim) -> int:
    """The same in every server. Ahead of all segments, so one published meanwhile is not missed."""
    digest = hashlib.blake2b(f"{claim.client.key} {claim.id}".encode(), digest_size=_PLACE_BYTES)
    return -1 - int.from_bytes(digest.digest(), "big")


def _claim_entry(claim: Claim) -> pb.Entry:
    entry = pb.Entry(
        segment=pb.Segment(spec=claim.spec, name=claim.name, creator_pid=claim.client.pid),
        variant=claim.variant,
        uid=claim.client.user.uid,
        state="filling",
        keep=claim.keep,
    )
    if not claim.client.pid:
        entry.segment.creator_label = claim.client.label
    _add_holders(entry, claim.client.user, [claim.client.key])
    return entry


def _add_holders(entry: pb.Entry, user: User, keys: Collection[int]) -> None:
    ordered = sorted(keys, key=pid_of)
    entry.holders.extend(map(pid_of, ordered))
    if ordered and not entry.holders[0]:
        entry.holder_labels.extend(map(user.label, ordered[:_MAX_LABELS]))


def _segment_entry(segment: Segment, now: float) -> pb.Entry:
    left = segment.deadline() - now
    entry = pb.Entry(
        variant=segment.variant,
        uid=segment.user.uid,
        state=segment.state,
        expires=left if left > 0 and not segment.held else None,
        keep=segment.keep,
        tickets=len(segment.tickets),
        parent=segment.parent.id if segment.parent else 0,
        removed=bool(segment.unnamed),
        unevictable=segment.unevictable,
    )
    _add_holders(entry, segment.user, segment.holders)
    segment.describe(entry.segment)
    return entry
