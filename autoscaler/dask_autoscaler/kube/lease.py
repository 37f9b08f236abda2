"""Leader election on a Lease: only the holder writes."""

import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Any, NoReturn

import anyio

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.objects import Json, Key
from dask_autoscaler.kube.resources import LEASES

logger = logging.getLogger(__name__)

LEASE_SECONDS = 15
# The leader stops writing this long after its last renewal, well before another replica may take the lease.
RENEW_WITHIN = 10.0
RETRY_INTERVAL = 2.0
STANDBY_INTERVAL = 1.0


class Election:
    """While this replica does not hold the lease, every write through the `Api` fails."""

    def __init__(self, api: Api, lease: Key, identity: str) -> None:
        self._shared_api, self._api = api, api.with_own_connection()
        self._lease, self._identity = lease, identity
        self._renewed_at = -RENEW_WITHIN
        self._seen_version, self._seen_at = 0, 0.0

    def leading(self) -> bool:
        return time.monotonic() < self._renewed_at + RENEW_WITHIN

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
        """Run `lead` for as long as we hold the lease, and start it again each time that we regain the lease."""
        self._shared_api.may_write = self.leading
        async with aclosing(self._api):
            try:
                while True:
                    while not await self._claim():  # noqa: ASYNC110
                        await anyio.sleep(STANDBY_INTERVAL)
                    logger.info("leading as %s", self._identity)
                    await self._lead_while_held(lead)
                    logger.warning("lost the leader lease; standing by")
            finally:
                await self._release()

    async def _lead_while_held(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lead)
            await anyio.sleep(RETRY_INTERVAL)
            # Once the lease has lapsed another replica may have written, so `lead` must restart with new caches.
            while self.leading():
                await self._claim()
                await anyio.sleep(RETRY_INTERVAL)
            tasks.cancel_scope.cancel()

    async def _claim(self) -> bool:
        began = time.monotonic()
        with anyio.move_on_after(RENEW_WITHIN / 2), suppress(ApiError):
            if await self._write_claim():
                self._renewed_at = began
                return True
        return False

    async def _write_claim(self) -> bool:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec: Json = {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        lease = await self._api.get(LEASES, self._lease)
        if lease is None:
            await self._api.create(LEASES, {"metadata": self._lease._asdict(), "spec": spec | {"acquireTime": now}})
            return True
        if lease.version != self._seen_version:
            self._seen_version, self._seen_at = lease.version, time.monotonic()
        holder = lease.spec.get("holderIdentity")
        if holder != self._identity:
            self._renewed_at = -RENEW_WITHIN
            # Timed on our own clock from when the lease last changed, since the holder's clock may differ.
            expires_at = self._seen_at + lease.spec.get("leaseDurationSeconds", LEASE_SECONDS)
            if holder and time.monotonic() < expires_at:
                return False
            spec |= {"acquireTime": now, "leaseTransitions": lease.spec.get("leaseTransitions", 0) + 1}
        guard = {"resourceVersion": lease.metadata.resource_version}
        await self._api.patch(LEASES, self._lease, {"metadata": guard, "spec": spec})
        return True

    async def _release(self) -> None:
        if not self.leading():
            return
        self._renewed_at = -RENEW_WITHIN
        operations: list[Json] = [
            {"op": "test", "path": "/spec/holderIdentity", "value": self._identity},
            {"op": "replace", "path": "/spec/holderIdentity", "value": ""},
        ]
        with anyio.move_on_after(2, shield=True), suppress(ApiError):
            await self._api.patch(LEASES, self._lease, operations)
