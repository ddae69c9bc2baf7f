"""Processes that fill and read one cache, cut it, and move on to another before long."""

import time

import torch

_SIZES = (1, 1000, 70_000, 300_000)
_KEYS = 400


def samples(client, chooser, folder):
    while True:
        # By the clock, so that all who run this meet in one cache, and often in an empty one.
        period = int(time.time() / 2)
        with client.cache("samples", "12MiB", version=period, keep=0.2) as cache:
            seen, seen_in = set(), 0
            while period == int(time.time() / 2):
                for key in chooser.sample(range(_KEYS), 8):
                    expected = torch.full((_SIZES[key % len(_SIZES)],), key, dtype=torch.int32)
                    value, label = cache.get(key, lambda: (expected, key))  # noqa: B023
                    assert label == key and torch.equal(value, expected), f"{key} is damaged"
                if chooser.random() < 0.05:
                    client._link.shrink(0, chooser.randrange(1, 8 << 20), 0)
                epoch = _epoch_of(cache)
                # Counted before and after, since others go on adding.
                least, present = len(cache), {key for key in range(_KEYS) if key in cache}
                most = len(cache)
                if _epoch_of(cache) == epoch:
                    assert least <= len(present) <= most, "the count of items is wrong"
                    assert seen <= present or seen_in != epoch, "a value has gone with no cut"
                assert cache.stats().used <= cache.capacity, "it is over its capacity"
                seen, seen_in = present, epoch
                yield


def _epoch_of(cache):
    return cache._growth._bounds()[0]
