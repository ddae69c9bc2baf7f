import contextlib
import gc
import uuid

import pytest

from shmd_client.pickling import handle
from tests.harness.daemon import Daemon
from tests.harness.rank import Rank


@pytest.fixture(scope="session")
def _clean_daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def client(_clean_daemon):
    """In a namespace of its own, on a daemon where no other test has left anything."""
    client = _clean_daemon.client(namespace=uuid.uuid4().hex, timeout=30)
    if client.list():
        gc.collect()  # an exception that an earlier test caught refers to that test's frame
    yield client
    for segment in client.list():
        if segment.name and not segment.removed:
            client.remove(segment.name, missing_ok=True)


@pytest.fixture(autouse=True)
def _let_go_of_everything():
    yield
    handle._held.clear()


@pytest.fixture
def peer(client):
    """Starts processes that share `client`'s namespace."""
    with contextlib.ExitStack() as stack:

        def start(**env):
            rank = Rank(client.address, env={"SHMD_NAMESPACE": client.namespace, **env})
            return stack.enter_context(contextlib.closing(rank))

        yield start
