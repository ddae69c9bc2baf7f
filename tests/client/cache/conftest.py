import pytest

from shmd_client.sharing import cache
from shmd_client.sync import handle


@pytest.fixture(autouse=True)
def _let_go_of_caches():
    yield
    handle._held.clear()
    cache._held.clear()
