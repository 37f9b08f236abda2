import pytest

from tests.support.api_proxy import ApiProxy


@pytest.fixture
def proxy(space):
    return space.enter_context(ApiProxy(space.sandbox))


@pytest.fixture
def operator(start_operator, proxy):
    """One whose requests all pass through the proxy."""
    service = start_operator(server=proxy.url)
    service.wait_until_ready()
    return service
