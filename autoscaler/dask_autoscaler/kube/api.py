"""Requests to the API server, and checks of our permissions. Each has a time limit, and fails with an `ApiError`."""

import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlencode

import anyio
import httpx
import msgspec

from dask_autoscaler.clock import ServerClock
from dask_autoscaler.kube.credentials import Credentials, Login
from dask_autoscaler.kube.decoding import Unreadable, decode_object
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.objects import Json, Key
from dask_autoscaler.kube.resources import Resource, T
from dask_autoscaler.runtime.queue import TransientError, for_each
from dask_autoscaler.runtime.service import SetupError
from dask_autoscaler.text import some_of

REQUEST_TIMEOUT = 20.0
CREDENTIALS_LIFETIME = 600.0
ATTEMPTS = 4
LONGEST_RETRY_AFTER = 10.0

Params = Mapping[str, str | int]


class ApiError(TransientError):
    """A failed request. `status` is 0 where no reply came."""

    def __init__(self, status: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason

    @property
    def routine(self) -> bool:
        """A conflict, a missing object or a terminating namespace only means that our cache is behind."""
        return self.status in (404, 409) or "being terminated" in str(self)

    @property
    def rejected(self) -> bool:
        """Whether the request itself is at fault, so that sending it again would not help."""
        return self.status in (400, 403, 413, 422)

    @classmethod
    def from_reply(cls, status: int, body: bytes) -> "ApiError":
        try:
            details = msgspec.json.decode(body, type=Json)
        except msgspec.DecodeError:
            details = {}
        message = details.get("message") or f"HTTP {status}: {body[:200].decode(errors='replace')}"
        return cls(status, message, details.get("reason", ""))


class UnreadableError(ApiError):
    """The object of a request does not fit its model, before a write or after it. Callers treat this as a conflict."""

    def __init__(self, kind: str, found: Unreadable) -> None:
        super().__init__(409, f"{kind} {found.name} cannot be read: {found.cause}", "Unreadable")


class Api:
    """Sends at most `connections` requests at once, and reads the credentials again as they age or after a 401."""

    def __init__(self, login: Login, credentials: Credentials, connections: int) -> None:
        self.clock = ServerClock(time.time)
        self._login = login
        self.credentials = credentials
        self.may_write: Callable[[], bool] = lambda: True
        self._read_at = anyio.current_time()
        self._renewing = anyio.Lock()
        self._slots = anyio.Semaphore(connections, fast_acquire=True)
        self._connections = connections
        self._transport = credentials.transport(connections)
        # The connection pools of earlier credentials. Each stays open until no request can be using it.
        self._old_transports: list[httpx.AsyncHTTPTransport] = []

    @classmethod
    @asynccontextmanager
    async def connect(cls, source: Source, connections: int = 8) -> AsyncIterator["Api"]:
        login = Login(source)
        api = cls(login, await login.read(), connections)
        try:
            yield api
        finally:
            await api.aclose()

    def with_own_connection(self) -> "Api":
        """A second `Api`, for requests that must not queue behind this one's. The caller closes it."""
        return Api(self._login, self.credentials, connections=1)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._close_old_transports()
            await self._transport.aclose()

    async def get(self, resource: Resource[T], key: Key) -> T | None:
        try:
            body = await self.request("GET", resource.path(*key))
        except ApiError as error:
            if error.status == 404:
                return None
            raise
        return _read(body, resource)

    async def create(self, resource: Resource[T], manifest: Json) -> T:
        path = resource.path(manifest["metadata"].get("namespace", ""))
        body = {"apiVersion": resource.api_version, "kind": resource.kind} | manifest
        return _read(await self.request("POST", path, body), resource)

    async def patch(self, resource: Resource[T], key: Key, change: Json | list[Json], subresource: str = "") -> T:
        """Apply a merge patch (a mapping) or a JSON patch (a list of operations)."""
        body = await self.request("PATCH", resource.path(*key, subresource), change)
        return _read(body, resource)

    async def request(
        self, method: str, path: str, body: Any = None, params: Params | None = None, *, retry: bool = True
    ) -> bytes:
        """Send a request, once more after a 401, and a few more times after a 429.

        A deletion, or a request without `retry`, fails on a 429: after the wait, the reason for it may no longer hold.
        """
        may_wait = retry and method != "DELETE"
        attempt = 0
        while True:
            attempt += 1
            credentials = await self._current_credentials()
            sent_at = self.clock.own()
            reply = await self._send(credentials, _build_request(credentials, method, path, params, body))
            self._set_clock(reply, sent_at)
            if reply.is_success:
                return reply.content
            if reply.status_code == 401 and attempt == 1:
                await self._renew(credentials)
            elif reply.status_code == 429 and may_wait and attempt < ATTEMPTS:
                await anyio.sleep(_retry_after(reply))
            else:
                raise ApiError.from_reply(reply.status_code, reply.content)

    @asynccontextmanager
    async def stream(self, path: str, params: Params) -> AsyncIterator[AsyncIterator[bytes]]:
        """A streamed reply, such as a watch, on a connection of its own. The caller sets the time limit."""
        credentials, sent_at = await self._current_credentials(), self.clock.own()
        request = _build_request(credentials, "GET", path, params)
        try:
            async with (
                credentials.transport() as transport,
                aclosing(await transport.handle_async_request(request)) as reply,
            ):
                self._set_clock(reply, sent_at)
                if reply.status_code == 401:
                    await self._renew(credentials)
                if not reply.is_success:
                    raise ApiError.from_reply(reply.status_code, await reply.aread())
                yield reply.aiter_bytes()
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise _unreachable(credentials, error) from error

    async def _send(self, credentials: Credentials, request: httpx.Request) -> httpx.Response:
        if self._slots.value == self._connections:  # no request is in flight
            await self._close_old_transports()
        async with self._slots:
            try:
                # Checked after the wait for a slot, during which the leader lease can expire.
                if request.method != "GET" and not self.may_write():
                    raise ApiError(0, "this replica no longer holds the leader lease")
                with anyio.fail_after(REQUEST_TIMEOUT):
                    async with aclosing(await self._transport.handle_async_request(request)) as reply:
                        await reply.aread()
                        return reply
            except (httpx.HTTPError, ssl.SSLError, TimeoutError) as error:
                raise _unreachable(credentials, error) from error

    def _set_clock(self, reply: httpx.Response, sent_at: float) -> None:
        with suppress(KeyError, ValueError):
            self.clock.note_reply(parsedate_to_datetime(reply.headers["Date"]).timestamp(), sent_at)

    async def _close_old_transports(self) -> None:
        closing, self._old_transports = self._old_transports, []
        for transport in closing:
            await transport.aclose()

    async def _current_credentials(self) -> Credentials:
        if anyio.current_time() - self._read_at > CREDENTIALS_LIFETIME:
            await self._renew(self.credentials)
        return self.credentials

    async def _renew(self, stale: Credentials) -> None:
        async with self._renewing:
            if self.credentials is not stale:
                return
            self._read_at = anyio.current_time()
            try:
                self.credentials = await self._login.read()
            except SetupError as error:
                raise ApiError(401, str(error)) from error
            self._old_transports.append(self._transport)
            self._transport = self.credentials.transport(self._connections)


def _read(body: bytes, resource: Resource[T]) -> T:
    found = decode_object(body, resource.model)
    if isinstance(found, Unreadable):
        raise UnreadableError(resource.kind, found)
    return found


def _build_request(
    credentials: Credentials, method: str, path: str, params: Params | None, body: Any = None
) -> httpx.Request:
    url = credentials.server + path + (f"?{urlencode(params)}" if params else "")
    if body is None:
        return httpx.Request(method, url, headers=credentials.headers)
    patch_type = "application/json-patch+json" if isinstance(body, list) else "application/merge-patch+json"
    headers = [*credentials.headers, ("Content-Type", patch_type if method == "PATCH" else "application/json")]
    return httpx.Request(method, url, headers=headers, content=msgspec.json.encode(body))


def _retry_after(reply: httpx.Response) -> float:
    header = reply.headers.get("Retry-After", "")
    return min(float(header), LONGEST_RETRY_AFTER) if header.isdecimal() else 1.0


def _unreachable(credentials: Credentials, error: Exception) -> ApiError:
    cause = str(error) or type(error).__name__
    return ApiError(0, f"no answer from the API server at {credentials.server}: {cause}")


READ = ("get", "list", "watch")


@dataclass(frozen=True)
class Permission:
    """Verbs on one resource; with `name`, on that object alone."""

    group: str
    resource: str
    verbs: tuple[str, ...]
    name: str = ""


async def is_allowed(api: Api, permission: Permission, namespace: str = "") -> bool:
    return not await _denied(api, [permission], namespace)


async def require(api: Api, permissions: Sequence[Permission], namespace: str, fix: str) -> None:
    if denied := await _denied(api, permissions, namespace):
        where = f"in namespace {namespace}" if namespace else "across all namespaces"
        raise SetupError(f"missing RBAC permission to {some_of(denied, 6)} {where}: {fix}")


async def _denied(api: Api, permissions: Sequence[Permission], namespace: str) -> list[str]:
    denied: list[str] = []

    async def review(question: tuple[Permission, str]) -> None:
        permission, verb = question
        resource, _, subresource = permission.resource.partition("/")
        attributes = {
            "namespace": namespace,
            "verb": verb,
            "group": permission.group,
            "resource": resource,
            "subresource": subresource,
            "name": permission.name,
        }
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        reply = await api.request("POST", path, {"spec": {"resourceAttributes": attributes}})
        if not msgspec.json.decode(reply)["status"]["allowed"]:
            denied.append(f"{verb} {permission.resource}")

    await for_each(((permission, verb) for permission in permissions for verb in permission.verbs), review)
    return sorted(denied)
