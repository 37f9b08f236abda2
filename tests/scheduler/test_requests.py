"""A client's request for capacity ends, whatever the client or the scheduler says of when it began."""

import json
import math
import time
from contextlib import aclosing

import pytest
from distributed import Client

from dask_autoscaler.scheduler.calls import ProbeConfig
from dask_autoscaler.scheduler.client import SchedulerClient
from dask_autoscaler.scheduler.replies import read_requests
from dask_autoscaler.scheduler.snapshot import SchedulerView
from dask_autoscaler.scheduler.transport import Endpoint


@pytest.mark.anyio
async def test_a_since_that_is_no_past_time_is_replaced_once_by_when_the_request_was_first_seen(scheduler):
    began = time.time()
    odd = [began + 86400, began * 1000, 10**15, math.inf, -math.inf, math.nan, "now", None, True, [1]]
    async with (
        Client(scheduler.address, asynchronous=True) as client,
        aclosing(SchedulerClient(Endpoint("127.0.0.1", scheduler.port))) as ours,
    ):
        await client.set_metadata("dask-autoscaler", [{"pods": 1, "since": each} for each in (began - 5, *odd)])
        load = await ours.load(ProbeConfig(True), 0.01, SchedulerView)
        stamped = await client.get_metadata("dask-autoscaler")
        await ours.load(ProbeConfig(True), 0.01, SchedulerView)
        assert await client.get_metadata("dask-autoscaler") == stamped
    assert (len(load.requests), load.bad_request) == (len(stamped), "")
    kept, *replaced = (each["since"] for each in stamped)
    assert kept == began - 5
    assert all(began <= each <= time.time() for each in replaced)


@pytest.mark.parametrize("since", [1e6, math.nan, "now"])
def test_a_request_that_the_scheduler_dates_wrongly_is_ignored_with_a_warning(since):
    requests, complaint = read_requests(json.dumps([{"pods": 1, "since": since}]), scheduler_time=1000, now=50)
    assert requests == ()
    assert "is ignored" in complaint
