"""The registry as List shows it."""

import heapq
from collections.abc import Iterable

from shmd.daemon.registry.state import Claim, Segment, User
from shmd_protos.errors import InvalidRequest
from shmd_protos.locks import pid_of
from shmd_protos.v1 import shmd_pb2 as pb

# Small enough that a page of the longest entries fits gRPC's default limit of 4 MiB, and that
# building one keeps no other caller waiting long.
PAGE = 500


def list_page(users: Iterable[User], request: pb.ListRequest, now: float) -> pb.ListReply:
    """Segments in the order of their ids. Claims without memory all come on the first page."""
    try:
        after = int(request.page_token or "0", 16)
    except ValueError:
        raise InvalidRequest("page_token must come from the previous reply") from None
    prefix = request.prefix
    reply = pb.ListReply()
    matches: dict[int, Segment] = {}
    for user in users:
        matches |= {
            number: segment
            for number, segment in user.segments.items()
            if number > after and segment.name.startswith(prefix)
        }
        if not after:
            reply.entries.extend(
                _claim_entry(claim)
                for claim in user.claims.values()
                if not claim.segment and claim.name.startswith(prefix)
            )
    page = heapq.nsmallest(PAGE, matches)
    reply.entries.extend(_segment_entry(matches[number], now) for number in page)
    if len(matches) > PAGE:
        reply.next_page_token = f"{page[-1]:x}"
    return reply


def _claim_entry(claim: Claim) -> pb.Entry:
    return pb.Entry(
        segment=pb.Segment(spec=claim.spec, name=claim.name, creator_pid=claim.client.pid),
        variant=claim.variant,
        uid=claim.client.user.uid,
        state="filling",
        holders=[claim.client.pid],
        keep=claim.keep,
    )


def _segment_entry(segment: Segment, now: float) -> pb.Entry:
    left = segment.deadline() - now
    return pb.Entry(
        segment=segment.message(),
        variant=segment.variant,
        uid=segment.user.uid,
        state=segment.state,
        holders=sorted(map(pid_of, segment.leases)),
        expires=left if left > 0 and not segment.held else None,
        keep=segment.keep,
        tickets=len(segment.tickets),
        parent=segment.parent.id if segment.parent else 0,
        removed=bool(segment.unnamed),
    )
