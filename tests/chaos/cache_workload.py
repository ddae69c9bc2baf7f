"""Processes that fill and read one cache, and move on to another before it is long full."""

import time

import torch

_SIZES = (1, 1000, 70_000, 300_000)
_KEYS = 400


def samples(client, chooser, folder):
    while True:
        # By the clock, so that all who run this meet in one cache, and often in an empty one.
        period = int(time.time() / 2)
        with client.cache("samples", "12MiB", version=period, keep=0.2) as cache:
            seen = set()
            while period == int(time.time() / 2):
                for key in chooser.sample(range(_KEYS), 8):
                    expected = torch.full((_SIZES[key % len(_SIZES)],), key, dtype=torch.int32)
                    value, label = cache.get(key, lambda: (expected, key))  # noqa: B023
                    assert label == key and torch.equal(value, expected), f"{key} is damaged"
                # Counted before and after, since others go on adding.
                least, present = len(cache), {key for key in range(_KEYS) if key in cache}
                assert least <= len(present) <= len(cache), "the count of items is wrong"
                assert seen <= present, "a stored value has gone"
                assert cache.stats().used <= cache.capacity, "it is over its capacity"
                seen = present
                yield
