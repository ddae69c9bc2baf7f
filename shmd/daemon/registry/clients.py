"""Who the clients are, what each has, and what becomes of that when it lets go or ends."""

import itertools
from collections.abc import Iterable

from shmd.daemon.registry.checks import check_id
from shmd.daemon.registry.lifetimes import Lifetimes
from shmd.daemon.registry.state import Claim, Client, Pool, Reason, Receipt, Segment, Ticket, User

ORPHAN_TICKET_SECONDS = 600.0
_MAX_RECEIPTS = 256
_ENDED_DESCRIPTIONS = 1024


class Clients(Lifetimes):
    def __init__(self, pools: Iterable[Pool]) -> None:
        super().__init__(pools)
        self.users: dict[int, User] = {}
        self.clients: dict[int, Client] = {}
        self.tokens: dict[str, Client] = {}

    def user(self, uid: int) -> User:
        if uid not in self.users:
            self.users[uid] = User(uid)
        return self.users[uid]

    def add_client(self, client: Client, description: str = "") -> None:
        if description and not client.pid:
            known = client.user.descriptions
            if len(known) > len(client.user.clients) + _ENDED_DESCRIPTIONS:
                del known[next(key for key in known if key not in self.clients)]
            known[client.key] = description
        client.user.clients.add(client)
        self.clients[client.key] = self.tokens[client.token] = client
        self.effects.changed[client] = True

    def say_goodbye(self, client: Client) -> None:
        client.said_goodbye = True
        self.effects.changed[client] = True

    def end_client(self, client: Client, now: float) -> None:
        """Its leases are not touched: the kernel reports those, and a child may have them."""
        client.user.clients.remove(client)
        del self.clients[client.key], self.tokens[client.token]
        self.effects.changed.update(dict.fromkeys((client, *client.receipts.values()), False))
        for pool in self.pools.values():
            self.discard(entry for entry in pool.cache if entry.cache_for is client)
        loose = []
        for claim in [claim for claim in client.user.claims.values() if claim.client is client]:
            loose += self.drop_claim(claim)
        loose += [self._orphan(ticket, now) for ticket in list(client.carried)]
        self.settle(loose, now, "released", client.key)

    def wind_down(self, client: Client, now: float) -> bool:
        """Takes a dead client's tickets, within the budget. True once it has none left."""
        while client.carried and self.within_budget:
            loose = [self._orphan(t, now) for t in list(itertools.islice(client.carried, 16))]
            self.settle(loose, now, "released", client.key)
        return not client.carried

    def _orphan(self, ticket: Ticket, now: float) -> Segment:
        """Returns its segment, to be settled."""
        if not ticket.lent:
            return self.drop_ticket(ticket)
        self.time_ticket(ticket, now + ORPHAN_TICKET_SECONDS)
        return ticket.segment

    def time_ticket(self, ticket: Ticket, expires: float) -> None:
        self.drop_ticket(ticket)
        ticket.bound = expires
        self.add_ticket(ticket)

    def end_ticket(self, client: Client, ticket_id: str, now: float) -> None:
        if ticket := client.user.tickets.get(ticket_id):
            self.settle([self.drop_ticket(ticket)], now, "released", client.key)

    def add_lease(self, segment: Segment, key: int) -> None:
        segment.leases.add(key)
        self.stop_keep_timer(segment)

    def drop_lease(self, segment: Segment, key: int, now: float) -> None:
        segment.leases.remove(key)
        self.settle([segment], now, "released", key)

    def add_claim(self, claim: Claim) -> None:
        claim.client.user.claims[claim.id] = claim
        self.bind(claim.client.user, claim)
        if claim.segment:
            claim.segment.claim, claim.segment.copy = claim, claim.copy
            claim.segment.name, claim.segment.variant = claim.name, claim.variant

    def drop_claim(self, claim: Claim, reason: Reason = "released") -> list[Segment]:
        """Returns its segment, if it has one, to be settled."""
        del claim.client.user.claims[claim.id]
        self.unbind(claim.client.user, claim)
        self.effects.changed[claim] = False
        if claim.segment is None:
            return []
        claim.segment.claim, claim.segment.unnamed = None, reason
        self.effects.changed[claim.segment] = True
        return [claim.segment]

    def add_receipt(self, receipt: Receipt) -> None:
        receipts = receipt.client.receipts
        receipts[receipt.id] = receipt
        self.effects.changed[receipt] = True
        if len(receipts) > _MAX_RECEIPTS:
            self.effects.changed[receipts.pop(next(iter(receipts)))] = False

    def abandon(self, client: Client, request_id: str, now: float) -> bool:
        check_id(request_id)
        # The request may still be on its way, on another connection: the receipt turns it back.
        if request_id not in client.receipts:
            self.add_receipt(Receipt(request_id, client, 0))
        claim = client.user.claims.get(request_id)
        found = request_id in client.user.tickets
        if claim and claim.client is client:
            found = True
            self.settle(self.drop_claim(claim), now, "released", client.key)
        self.end_ticket(client, request_id, now)
        return found
