"""Lets a group's ranks find each other in a store that earlier groups have written to.

torchrun keeps one store through every restart, and gives a new group the prefix of the one that it
replaces. Its restart count cannot tell them apart: that differs between nodes, and stays the same
when the job changes size. Nor can a rank that is killed delete its keys.

So rank 0 opens a numbered meeting, and the keys of a meeting are written only once it is open. A
rank that comes before rank 0 walks into an old one, and knows it by a roster that lacks it.
"""

import json
from typing import Any

from torch.distributed import Store  # type: ignore[attr-defined]

from shmd_client.link.link import new_id

_MEETINGS = "shmd/meetings"


def gather(store: Store, index: int, size: int, value: Any) -> list[Any]:
    """Every rank's value, as JSON carries it.

    Rank 0 must not come again until all have returned, since that erases what they are reading.
    """
    entry = [new_id(), value]
    roster = _lead(store, size, entry) if index == 0 else _attend(store, index, entry)
    return [value for _, value in roster]


def absent(store: Store, size: int) -> list[int]:
    """Who a `gather` that has timed out was waiting for. Without rank 0, nobody else can tell."""
    number = store.add(_MEETINGS, 0)
    if not number or store.check([_key(number, "roster")]):
        return [0]
    return [index for index in range(1, size) if not store.check([_key(number, index)])] or [0]


def _lead(store: Store, size: int, entry: list[Any]) -> list[Any]:
    number = store.add(_MEETINGS, 1)
    # Wakes those who wait in the last meeting, whose rank 0 may have died before its roster.
    store.set(_key(number - 1, "roster"), "[]")
    store.set(_key(number - 1, "over"), "1")
    keys = [_key(number, index) for index in range(1, size)]
    roster = [entry, *map(json.loads, store.multi_get(keys) if keys else [])]
    store.set(_key(number, "roster"), json.dumps(roster))
    return roster


def _attend(store: Store, index: int, entry: list[Any]) -> list[Any]:
    number = store.add(_MEETINGS, 0)
    while True:
        store.set(_key(number, index), json.dumps(entry))
        roster: list[Any] = json.loads(store.get(_key(number, "roster")))
        if index < len(roster) and roster[index][0] == entry[0]:
            return roster
        store.get(_key(number, "over"))
        number += 1


def _key(number: int, part: int | str) -> str:
    return f"shmd/meeting/{number}/{part}"
