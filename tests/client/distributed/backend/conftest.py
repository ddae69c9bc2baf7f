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


@pytest.fixture(scope="module")
def _kept_worlds():
    kept = {}
    yield kept
    _close_all(kept)


@pytest.fixture
def kept_world(nodes, _kept_worlds, request):
    """As `world`, but a module's tests share the group, so each must leave it idle and usable."""

    def get(layout):
        if layout not in _kept_worlds:
            _kept_worlds[layout] = World([nodes[letter] for letter in layout])
        return _kept_worlds[layout]

    failures = request.session.testsfailed
    yield get
    if request.session.testsfailed > failures:
        _close_all(_kept_worlds)


def _close_all(worlds):
    while worlds:
        worlds.popitem()[1].close()
