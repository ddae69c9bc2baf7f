"""How many calls each way of getting a segment makes, as the daemon counts them."""

import mmap
import os

import pytest

import shmd
from shmd_client.memory import segments
from shmd_protos.v1 import shmd_pb2 as pb

CALLS = ["Hello", "Open", "Reuse", "Acquire", "Allocate", "Redeem", "Publish", "Remove"]
SPEC = pb.Spec(kind="bytes", pool="cpu", nbytes=1)


def calls_of(daemon, work):
    def counts():
        daemon.status()  # a call is counted after its reply
        return [daemon.metric("shmd_rpc_duration_seconds_count", method=call) for call in CALLS]

    before = counts()
    work()
    pairs = zip(CALLS, before, counts(), strict=True)
    return [call for call, earlier, later in pairs for _ in range(int(later - earlier))]


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda c: c.acquire("x", 16), ["Acquire"]),
        (lambda c: c.acquire("x", 16, init=len), ["Acquire", "Publish"]),
        (lambda c: c.acquire("x", 1 << 20), ["Acquire", "Publish"]),
        (lambda c: c.attach("held"), ["Open"]),
        (lambda c: [c.acquire("held", 1) for _ in range(3)], ["Open", "Open", "Acquire"]),
        (lambda c: segments.allocate(c._link, SPEC), ["Allocate"]),
    ],
)
def test_after_a_first_name_was_created(module_daemon, work, expected):
    client = module_daemon.client()
    held = client.acquire("held", 1)
    assert calls_of(module_daemon, lambda: work(client)) == expected
    del held


def test_a_name_that_is_published_at_once_is_backed_when_acquire_returns(daemon):
    held = daemon.client().acquire("x", 8 * mmap.PAGESIZE, "uint8")
    daemon.status()  # by now the server has closed its copy of the lease
    assert daemon.backed_bytes() == held.nbytes


@pytest.mark.parametrize("keep", [None, "forever"])
def test_a_small_name_that_cannot_be_backed_is_free_again(daemon, monkeypatch, keep):
    def refuse(*_):
        raise OSError("no room")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(shmd.OutOfMemory):
        daemon.client().acquire("x", 1, keep=keep)
    daemon.wait_until_empty()


def test_a_refusal_costs_no_connection(daemon):
    def refused():
        with pytest.raises(shmd.NotFound):
            client.attach("x", timeout=0)

    client = daemon.client()
    refused()
    assert "Hello" not in calls_of(daemon, refused)
