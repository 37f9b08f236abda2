import pytest
from distributed import Scheduler

from tests.support.in_process import LOOPBACK


@pytest.fixture
async def scheduler():
    async with Scheduler(port=0, **LOOPBACK) as started:
        yield started
