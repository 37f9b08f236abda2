"""The scheduler's HTTP routes."""

from collections.abc import Sequence
from typing import Any

import anyio
import httpx
import msgspec

from dask_autoscaler.scheduler.endpoint import CONNECT_TIMEOUT
from dask_autoscaler.scheduler.errors import BadReply, SchedulerError, Slow, Unsupported, decoding
from dask_autoscaler.scheduler.replies import MOST_BYTES, HttpIdle, HttpTarget, HttpWorkers, Identity, Retired
from dask_autoscaler.scheduler.snapshot import Worker


class HttpApi:
    """Each call opens a connection of its own: HTTP serves retirements and fallbacks, not the usual poll."""

    def __init__(self, base_url: str, timeout: float) -> None:
        self._base_url, self._timeout = base_url, timeout

    async def require_api(self) -> None:
        """Raise unless the optional `distributed.http.scheduler.api` routes are on."""
        if await self._fetch("GET", "/api/v1", None, self._timeout) != b"API V1":
            raise BadReply(f"{self._base_url}/api/v1 is not Dask's HTTP API")

    async def workers(self) -> tuple[Worker, ...]:
        """`identity.json` fails whenever a task has just completed, and the fallback gives only names."""
        try:
            identity: Identity = await self._get("/json/identity.json", Identity)
        except Unsupported:
            named: HttpWorkers = await self._get("/api/v1/get_workers", HttpWorkers)
            return named.as_workers()
        return tuple(each.as_worker(address) for address, each in identity.workers.items())

    async def adaptive_target(self) -> int:
        target: HttpTarget = await self._get("/api/v1/adaptive_target", HttpTarget)
        return target.workers

    async def idle_since(self) -> float | None:
        idle: HttpIdle = await self._get("/api/v1/check_idle", HttpIdle)
        return idle.idle_since

    async def retire(self, choice: Sequence[str] | int, timeout: float) -> frozenset[str]:
        """Retire these addresses, or this many workers of the scheduler's choosing."""
        # Never send {"workers": null}, which retires every idle worker.
        body = {"n": choice} if isinstance(choice, int) else {"workers": list(choice)}
        reply = await self._fetch("POST", "/api/v1/retire_workers", body, timeout)
        with decoding("retire_workers"):
            return frozenset(msgspec.json.decode(reply, type=Retired))

    async def _get(self, path: str, shape: Any) -> Any:
        reply = await self._fetch("GET", path, None, self._timeout)
        with decoding(path):
            return msgspec.json.decode(reply, type=shape)

    async def _fetch(self, method: str, path: str, body: object, timeout: float) -> bytes:
        url = self._base_url + path
        try:
            with anyio.move_on_after(timeout):
                async with (
                    _open_client() as client,
                    client.stream(method, url, json=body, headers={"Accept-Encoding": "identity"}) as reply,
                ):
                    if reply.status_code != 200:
                        raise Unsupported(f"{url} replied {reply.status_code}")
                    return await _read_bounded(reply)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise SchedulerError(f"{url}: {str(error) or type(error).__name__}") from error
        raise Slow(f"{url} did not reply within {timeout:.0f}s")


def _open_client() -> httpx.AsyncClient:
    # The URL is always plain HTTP; `verify=False` only saves loading the CA bundle.
    return httpx.AsyncClient(
        verify=False, trust_env=False, follow_redirects=False, timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT)
    )


async def _read_bounded(reply: httpx.Response) -> bytes:
    too_large = BadReply(f"the reply of {reply.url} is over the limit of {MOST_BYTES >> 20} MiB")
    declared = reply.headers.get("Content-Length", "")
    if declared.isdecimal() and int(declared) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in reply.aiter_raw():  # raw, because a compressed reply could expand without limit
        body += chunk
        if len(body) > MOST_BYTES:
            raise too_large
    return bytes(body)
