"""Deadlines by key."""

import heapq
import itertools
import math
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Timers(Generic[Key]):
    def __init__(self) -> None:
        self._current: dict[Key, tuple[float, int, Key]] = {}
        self._heap: list[tuple[float, int, Key]] = []
        self._order = itertools.count()

    def set(self, key: Key, deadline: float) -> None:
        self._current[key] = entry = (deadline, next(self._order), key)
        heapq.heappush(self._heap, entry)
        # Replaced entries stay in the heap, where a long timer that is set often would pile up.
        if len(self._heap) > 2 * len(self._current) + 64:
            self._heap = sorted(self._current.values())

    def cancel(self, key: Key) -> None:
        self._current.pop(key, None)

    def earliest(self) -> float:
        while self._heap and self._current.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop_due(self, now: float) -> Key | None:
        if self.earliest() > now:
            return None
        key = heapq.heappop(self._heap)[2]
        del self._current[key]
        return key
