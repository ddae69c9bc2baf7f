"""Pairs the oldest offer that some receive accepts with the oldest receive that accepts it."""

import heapq
import itertools
from collections import deque
from collections.abc import Container
from typing import Generic, NamedTuple, TypeVar

R = TypeVar("R")


class Offer(NamedTuple):
    sender: int
    serial: int
    tag: int
    nbytes: int
    signature: int


class Matching(Generic[R]):
    """No step searches the waiting offers or receives, so thousands may be pending."""

    def __init__(self) -> None:
        self._clock = itertools.count()
        # In order of arrival, for each tag and sender. A sender of None is any. Empty ones go.
        self._offers: dict[int, dict[int, deque[tuple[int, Offer]]]] = {}
        self._receives: dict[tuple[int, int | None], deque[tuple[int, R]]] = {}
        # A heap of offers that may have a receive. `take` skips those that turn out not to.
        self._candidates: list[tuple[int, Offer]] = []

    @property
    def wanted(self) -> bool:
        return bool(self._receives)

    def senders(self) -> set[int]:
        return {sender for by_sender in self._offers.values() for sender in by_sender}

    def add_offer(self, offer: Offer) -> None:
        line = self._offers.setdefault(offer.tag, {}).setdefault(offer.sender, deque())
        line.append((next(self._clock), offer))
        if len(line) == 1:
            heapq.heappush(self._candidates, line[0])

    def add_receive(self, receive: R, tag: int, peer: int | None) -> None:
        line = self._receives.setdefault((tag, peer), deque())
        line.append((next(self._clock), receive))
        if len(line) == 1:
            for sender, offers in self._offers.get(tag, {}).items():
                if peer in (sender, None):
                    heapq.heappush(self._candidates, offers[0])

    def withdraw(self, receive: R, tag: int, peer: int | None) -> bool:
        """False if it was not waiting."""
        line = self._receives.get((tag, peer), deque())
        for place, (_, waiting) in enumerate(line):
            if waiting is receive:
                del line[place]
                if not line:
                    del self._receives[tag, peer]
                return True
        return False

    def forget(self, senders: Container[int]) -> None:
        """Drops their offers."""
        self._offers = {
            tag: kept
            for tag, by_sender in self._offers.items()
            if (kept := {s: line for s, line in by_sender.items() if s not in senders})
        }

    def take(self) -> tuple[R, Offer] | None:
        while self._candidates:
            _, offer = candidate = heapq.heappop(self._candidates)
            tag, sender = offer.tag, offer.sender
            offers = self._offers.get(tag, {}).get(sender)
            lines = [(self._receives.get((tag, peer)), peer) for peer in (sender, None)]
            fitting = [(*line[0], peer) for line, peer in lines if line]
            if not (offers and offers[0] is candidate and fitting):
                continue
            _, receive, peer = min(fitting)
            self.withdraw(receive, tag, peer)
            offers.popleft()
            if offers:
                heapq.heappush(self._candidates, offers[0])
            elif len(self._offers[tag]) > 1:
                del self._offers[tag][sender]
            else:
                del self._offers[tag]
            return receive, offer
        return None
