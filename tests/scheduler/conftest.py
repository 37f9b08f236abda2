import pytest
from distributed import Scheduler

from tests.scheduler.versions import compile_each_module_once
from tests.support.in_process import LOOPBACK

compile_each_module_once()


@pytest.fixture
async def scheduler():
    async with Scheduler(port=0, **LOOPBACK) as started:
        yield started
