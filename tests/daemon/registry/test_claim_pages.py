import itertools

from shmd.daemon.registry.listing import PAGE, list_page
from shmd.daemon.registry.registry import Registry
from shmd.daemon.registry.state import Client, Limits, Pool
from shmd_protos.v1 import shmd_pb2 as pb


def test_claims_without_memory_are_paged_like_segments():
    pools = [Pool("cpu", "cpu", 1 << 30, 4096)]
    registry = Registry(pools, Limits(), itertools.count(1).__next__, lambda *_: None)
    client = Client(1, "token", registry.user(1))
    registry.add_client(client)
    names = [f"/{number}" for number in range(2 * PAGE + 200)]
    for number, name in enumerate(names):
        spec = pb.Spec(kind="object", pool="cpu", nbytes=None if number % 4 else 1)
        request = pb.AcquireRequest(request_id=name, name=name, spec=spec, create=True)
        registry.acquire(client, request, 0)
    pages = [list_page([client.user], pb.ListRequest(), 0)]
    while token := pages[-1].next_page_token:
        pages.append(list_page([client.user], pb.ListRequest(page_token=token), 0))
    assert [len(page.entries) for page in pages] == [PAGE, PAGE, 200]
    assert sorted(entry.segment.name for page in pages for entry in page.entries) == sorted(names)
