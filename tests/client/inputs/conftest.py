import pytest

from shmd_client.pickling import handle


@pytest.fixture(autouse=True)
def _let_go_of_caches():
    yield
    handle._held.clear()
