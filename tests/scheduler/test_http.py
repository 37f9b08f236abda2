"""The HTTP client, against canned replies."""

import gzip
import json

import httpx
import pytest

from dask_autoscaler.scheduler.transport import BadReply, HttpApi, SchedulerError, Unsupported

pytestmark = pytest.mark.anyio
BASE = "http://127.0.0.1:8787/prefix"
API = HttpApi(BASE, timeout=30)


@pytest.mark.parametrize(("choice", "body"), [(["a"], {"workers": ["a"]}), ([], {"workers": []}), (2, {"n": 2})])
async def test_retiring_names_addresses_or_a_count_and_never_null(respx_mock, choice, body):
    route = respx_mock.post(f"{BASE}/api/v1/retire_workers").respond(json={"a": {"name": "x"}})
    assert await API.retire(choice, 30) == {"a"}
    assert json.loads(route.calls.last.request.content) == body


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (httpx.Response(404), Unsupported),
        (httpx.Response(302, headers={"Location": "http://127.0.0.1:1/elsewhere"}), Unsupported),
        (httpx.Response(200, text="<html>"), BadReply),
        (httpx.Response(200, json={"workers": -1}), BadReply),
        (httpx.Response(200, text='{"x":' + "[" * 100_000), BadReply),
        (httpx.Response(200, headers={"Content-Length": str(2**30)}), BadReply),
        (httpx.Response(200, content=gzip.compress(b'{"workers": 1}'), headers={"Content-Encoding": "gzip"}), BadReply),
        (httpx.ConnectError("refused"), SchedulerError),
    ],
    ids=["off", "redirect", "garbage", "negative", "deep", "huge", "compressed", "refused"],
)
async def test_a_bad_reply_is_an_error_and_leads_nowhere(respx_mock, reply, error):
    respx_mock.get(f"{BASE}/api/v1/adaptive_target").mock(side_effect=[reply])
    with pytest.raises(error):
        await API.adaptive_target()
    assert respx_mock.calls.call_count == 1


async def test_an_endless_reply_is_cut_off(respx_mock):
    async def endless():
        while True:
            yield bytes(2**20)

    respx_mock.get(f"{BASE}/json/identity.json").mock(side_effect=[httpx.Response(200, content=endless())])
    with pytest.raises(BadReply, match="over the limit"):
        await API.workers()
