import contextlib

import pytest

from tests.harness.daemon import Daemon
from tests.harness.group import World


@pytest.fixture(scope="session")
def nodes(_shared_daemon):
    with Daemon() as second, Daemon() as third:
        yield {"a": _shared_daemon, "b": second, "c": third}


@pytest.fixture
def world(nodes):
    """world("aab") starts a group of three ranks, of which the first two share a daemon."""
    with contextlib.ExitStack() as stack:
        yield lambda layout, **options: stack.enter_context(
            World([nodes[letter] for letter in layout], **options)
        )
