"""Answers Dask Gateway's server by writing DaskClusters and DaskAutoscalers, and by watching them.

The operator does the rest, so neither Gateway's controller nor its scheduler preload is needed.
"""

import asyncio
import json
import math
import secrets
import time
from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from dask_gateway_server import models
from dask_gateway_server.backends.base import PublicException
from dask_gateway_server.backends.kubernetes import KubeBackend, KubeClusterConfig
from dask_gateway_server.backends.kubernetes.utils import Informer, merge_json_objects, parse_k8s_timestamp
from dask_gateway_server.models import ClusterStatus
from dask_gateway_server.utils import Flag, timestamp
from dask_gateway_server.workqueue import WorkQueue
from kubernetes_asyncio import client, config
from kubernetes_asyncio.client.exceptions import ApiException
from msgspec.structs import replace
from traitlets import Float, List, default

from dask_autoscaler.kube.objects import Json
from dask_autoscaler.settings import DEFAULT_MAXIMUM, MOST_REPLICAS, InvalidSetting
from dask_autoscaler.text import plain
from dask_operator.gateway import limits, manifests
from dask_operator.gateway.record import RECORD, USER_LABEL, Record, find_delay, has_started, user_label
from dask_operator.manifests.scheduler import scheduler_key
from dask_operator.resources.autoscaler import AUTOSCALERS
from dask_operator.resources.cluster import CLUSTERS, Cluster
from dask_operator.resources.common import API_GROUP
from dask_operator.resources.workergroup import WORKER_GROUPS

_LONGEST_WAIT = 20
# Gateway's handlers leave a backend no way to warn, or to say why a cluster failed. So it swaps their reply for this.
_better_reply: ContextVar[web.Response | None] = ContextVar("better_reply", default=None)


class Backend(KubeBackend):
    """Its settings, and those of Gateway's own backend, are written as `c.KubeBackend.NAME`."""

    start_timeout = Float(600, min=0, config=True, help="Seconds for a scheduler that has a node to start and answer.")
    problem_timeout = Float(30, min=0, config=True, help="Seconds that a bad image, a crash or a quota may last.")
    proxy_peers: Any = List(config=True, help="The NetworkPolicy peers that select Traefik's pods.")

    @default("proxy_peers")
    def _traefik_of_gateways_chart(self) -> list[Json]:
        own_namespace = KubeClusterConfig().namespace
        labels = {"app.kubernetes.io/component": "traefik", "gateway.dask.org/instance": self.gateway_instance}
        namespace = {"kubernetes.io/metadata.name": own_namespace}
        return [{"namespaceSelector": {"matchLabels": namespace}, "podSelector": {"matchLabels": labels}}]

    async def setup(self, app: web.Application) -> None:
        await super(KubeBackend, self).setup(app)  # KubeBackend's own would watch Gateway's CRD
        app.middlewares.append(_swap_reply)
        # A site may have a class of its own, to which ours only adds settings.
        sites_class: type = self.cluster_config_class  # type: ignore[has-type]
        self.cluster_config_class = type("ClusterConfig", (manifests.ClusterConfig, sites_class), {})
        self._manifests = manifests.Manifests(
            config=self.config, gateway_instance=self.gateway_instance, api_url=self.api_url
        )
        try:
            config.load_incluster_config()
        except config.ConfigException:
            await config.load_kube_config()
        self.api_client = client.ApiClient()
        self.core_client = client.CoreV1Api(self.api_client)
        self.custom_client: Any = client.CustomObjectsApi(self.api_client)

        # KubeBackend lists clusters from these. Their keys are Gateway's names, NAMESPACE.NAME.
        self.clusters: dict[str, models.Cluster] = {}
        self.username_to_clusters: defaultdict[str, dict[str, models.Cluster]] = defaultdict(dict)
        self.cluster_waiters: dict[str, Flag] = {}
        self._failures: dict[str, str] = {}
        # For each cluster that is starting: the patience that its present delay gets, and when that delay began.
        self._delays: dict[str, tuple[float, float]] = {}
        self._user_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

        selector = f"{self.label_selector},{USER_LABEL}"
        await self._list_clusters(selector)  # the informer would retry a refusal for ever, with no pause
        self.queue = WorkQueue()
        self.informer = Informer(
            parent=self,
            name="cluster",
            client=self.custom_client,
            method="list_cluster_custom_object",
            method_kwargs=_kind(CLUSTERS.plural) | {"label_selector": selector},
            on_update=self.on_cluster_event,
            on_delete=self._on_deletion,
        )
        await self.informer.start()
        # No user must find their cluster missing after a restart. The queue tries again whatever fails here.
        await asyncio.gather(*map(self.sync_cluster, self.informer.cache), return_exceptions=True)
        self.sync_task = asyncio.ensure_future(self.sync_clusters_loop())

    # What users ask for

    async def start_cluster(self, user: models.User, cluster_options: Json) -> str:
        options, cluster_config = await self.process_cluster_options(user, cluster_options)
        with _telling_the_user():
            record = manifests.new_record(user.name, options, cluster_config)
            cluster = self._manifests.cluster(record, cluster_config, self.proxy_peers)
            common = {"labels": self.common_labels, "annotations": self.common_annotations}
            cluster = merge_json_objects(cluster, {"metadata": common})
            async with self._user_locks[user.name]:
                limits.admit(record.allowance, [each.reserved for each in (await self._records(user.name)).values()])
                cluster = await self._create(cluster_config.namespace, cluster)
            name: str = self.get_cluster_name(cluster)
            self.log.info("Created cluster %s for user %r", name, user.name)
            model = self._model_of(name, cluster)
            try:
                await self._complete(model, cluster)
            except ApiException:
                await self.stop_cluster(name)
                raise
        return name

    async def stop_cluster(self, cluster_name: str, failed: bool = False) -> None:
        namespace, name = cluster_name.split(".")
        self.log.info("Stopping cluster %s", cluster_name)
        with _unless_status(404):
            await self.custom_client.delete_namespaced_custom_object(**_kind(CLUSTERS.plural, namespace), name=name)
        self._mark_stopped(cluster_name)

    async def get_cluster(self, cluster_name: str, wait: bool = False) -> models.Cluster | None:
        """Only a client that waits for a start passes `wait`."""
        if wait and cluster_name not in self.clusters:
            await asyncio.sleep(1)  # another server may have created it a moment ago
        if wait and (waiter := self.cluster_waiters.get(cluster_name)):
            with suppress(TimeoutError):
                await asyncio.wait_for(waiter, _LONGEST_WAIT)
        if wait and (failure := self._failures.get(cluster_name)):
            error = {"error": f"Cluster {cluster_name} failed to start: {failure}"}
            _better_reply.set(web.json_response(error, status=web.HTTPConflict.status_code))
        return self.clusters.get(cluster_name)

    async def forward_message_to_scheduler(self, cluster: models.Cluster, msg: Json) -> None:
        """`cluster.scale` and `cluster.adapt`, which Gateway has already held to the limits for one cluster."""
        namespace, name = cluster.name.split(".")
        async with self._user_locks[cluster.username]:
            with _telling_the_user():
                others = await self._records(cluster.username)
                record = others.pop(cluster.name, None)
                if record is None or cluster.status != ClusterStatus.RUNNING:
                    raise PublicException(f"cluster {cluster.name} is not running")
                if not msg.get("active", True):
                    size = await self._replicas(namespace, name)
                    msg = {"count": min(max(size, record.minimum), record.maximum)}
                minimum, maximum = _bounds_of(msg)
                grant = limits.grant(record.allowance, maximum, [each.reserved for each in others.values()])
                record = replace(
                    record, minimum=min(minimum, grant.workers), maximum=grant.workers, reserved=grant.reserved
                )
                await self._store(cluster.name, record)
                for autoscaler, bounds in manifests.autoscaler_bounds(name, record, grant).items():
                    await self._set(AUTOSCALERS.plural, namespace, autoscaler, "/spec", bounds)
        # A user who named no maximum expects to get whatever there is, unless that is less than they asked for.
        is_expected = msg.get("count", msg.get("maximum")) is None and grant.workers >= max(minimum, 1)
        if grant.why_lowered and not is_expected:
            _better_reply.set(web.json_response({"ok": False, "msg": grant.why_lowered}))

    async def on_cluster_heartbeat(self, cluster_name: str, msg: Json) -> None:
        raise PublicException("dask-autoscaler sizes this cluster: take Gateway's preload out of the scheduler")

    # Following the clusters

    async def sync_cluster(self, cluster_name: str) -> None:
        stored = self.informer.get(cluster_name)
        if stored is None:
            return
        model, record = self._model_of(cluster_name, stored), Record.of(stored)
        cluster = msgspec.convert(stored, Cluster)
        if record.failure:
            self._failures[cluster_name] = record.failure
        if cluster.deleting:
            self._mark_stopped(cluster_name)
        elif record.failure:
            await self.stop_cluster(cluster_name)
        elif model.status == ClusterStatus.PENDING:
            if has_started(cluster):
                await self._complete(model, stored)
                self._mark_running(model, cluster)
            elif failure := self._failure_of(cluster_name, cluster):
                self.log.warning("Cluster %s failed to start: %s", cluster_name, failure)
                await self._store(cluster_name, replace(record, failure=failure))
            else:
                await self._complete(model, stored)

    def _failure_of(self, name: str, cluster: Cluster) -> str:
        """Empty while there is still hope."""
        delay, now = find_delay(cluster, self.start_timeout, self.problem_timeout), time.monotonic()
        patience, since = self._delays.get(name, (None, now))
        self._delays[name] = patience, since = delay.patience, since if patience == delay.patience else now
        if now < since + patience < math.inf:
            self.queue.put_after(name, since + patience - now)
        return plain(delay.cause) if now >= since + patience else ""

    async def _complete(self, model: models.Cluster, cluster: Json) -> None:
        """Creates what the cluster owns, and gives the model its credentials."""
        async with self._user_locks[model.username]:  # the request and the watch both come here for a new cluster
            if not model.tls_cert:
                data = await self._ensure_children(cluster)
                model.tls_cert, model.tls_key = b64decode(data["dask.crt"]), b64decode(data["dask.pem"])
                model.token = b64decode(data["api-token"]).decode()

    async def _ensure_children(self, cluster: Json) -> dict[str, str]:
        """Returns the Secret's data. The Secret is created last, so that it shows all the rest to be there."""
        namespace, name = cluster["metadata"]["namespace"], cluster["metadata"]["name"]
        secret_name, secret = self._manifests.make_secret_name(name), None
        with _unless_status(404):
            secret = await self.core_client.read_namespaced_secret(secret_name, namespace)
        if secret is None:
            children = (*manifests.groups_and_autoscalers(cluster), *self._manifests.routes(cluster))
            for child in (*children, await asyncio.to_thread(self._manifests.secret, cluster)):
                with _unless_status(409):
                    await self._create(namespace, manifests.owned_by(cluster, child))
            secret = await self.core_client.read_namespaced_secret(secret_name, namespace)
        return dict(secret.data)

    def _model_of(self, name: str, cluster: Json) -> models.Cluster:
        if name not in self.clusters:
            record = Record.of(cluster)
            self.cluster_waiters[name] = Flag()
            self.clusters[name] = self.username_to_clusters[record.username][name] = models.Cluster(
                name=name,
                username=record.username,
                token=secrets.token_hex(),  # until the Secret's is known: an empty one would let anyone in
                options=record.options,
                config={"cluster_max_workers": record.max_workers},
                status=ClusterStatus.PENDING,
                start_time=parse_k8s_timestamp(cluster["metadata"]["creationTimestamp"]),
            )
        return self.clusters[name]

    def _mark_running(self, model: models.Cluster, cluster: Cluster) -> None:
        if model.status == ClusterStatus.PENDING:  # it may have been stopped while its Secret was read
            host = f"{scheduler_key(cluster.key).name}.{cluster.namespace}"
            model.scheduler_address, model.dashboard_address = f"tls://{host}:8786", f"http://{host}:8787"
            model.status = ClusterStatus.RUNNING
            self._end_wait(model.name)

    def _on_deletion(self, cluster: Json) -> None:
        name = self.get_cluster_name(cluster)
        if name in self.clusters and (failure := Record.of(cluster).failure):
            self._failures[name] = failure
        self._mark_stopped(name)

    def _mark_stopped(self, name: str) -> None:
        """The cluster is still listed for as long as Gateway's controller would keep it, or until a restart."""
        model = self.clusters.get(name)
        if model and model.status < ClusterStatus.STOPPED:
            model.status = ClusterStatus.FAILED if name in self._failures else ClusterStatus.STOPPED
            model.stop_time, model.tls_cert, model.tls_key = timestamp(), b"", b""
            self._end_wait(name)
            asyncio.get_running_loop().call_later(self._manifests.completed_cluster_max_age, self._forget, name)

    def _end_wait(self, name: str) -> None:
        self._delays.pop(name, None)
        if waiter := self.cluster_waiters.pop(name, None):
            waiter.set()

    def _forget(self, name: str) -> None:
        self._failures.pop(name, None)
        del self.username_to_clusters[self.clusters.pop(name).username][name]

    # Kubernetes

    async def _list_clusters(self, selector: str) -> list[Json]:
        found = await self.custom_client.list_cluster_custom_object(**_kind(CLUSTERS.plural), label_selector=selector)
        return list(found["items"])

    async def _records(self, username: str) -> dict[str, Record]:
        """The user's clusters, from the API server: the watch may not show their last request yet."""
        clusters = await self._list_clusters(f"{self.label_selector},{USER_LABEL}={user_label(username)}")
        live = (cluster for cluster in clusters if "deletionTimestamp" not in cluster["metadata"])
        return {self.get_cluster_name(cluster): Record.of(cluster) for cluster in live}

    async def _replicas(self, namespace: str, name: str) -> int:
        groups = await self.custom_client.list_namespaced_custom_object(**_kind(WORKER_GROUPS.plural, namespace))
        return sum(each["spec"]["worker"]["replicas"] for each in groups["items"] if each["spec"]["cluster"] == name)

    async def _create(self, namespace: str, manifest: Json) -> Any:
        if manifest["kind"] == "Secret":
            return await self.core_client.create_namespaced_secret(namespace, manifest)  # type: ignore[arg-type]
        group, version = manifest["apiVersion"].split("/")
        plural = f"{manifest['kind'].lower()}s"
        return await self.custom_client.create_namespaced_custom_object(
            group, version, namespace, plural, manifest, field_validation="Strict"
        )

    async def _store(self, cluster_name: str, record: Record) -> None:
        namespace, name = cluster_name.split(".")
        await self._set(CLUSTERS.plural, namespace, name, "/metadata/annotations", {RECORD: record.annotation()})

    async def _set(self, plural: str, namespace: str, name: str, path: str, fields: Json) -> None:
        patch = [{"op": "add", "path": f"{path}/{key.replace('/', '~1')}", "value": fields[key]} for key in fields]
        await self.custom_client.patch_namespaced_custom_object(**_kind(plural, namespace), name=name, body=patch)


def _kind(plural: str, namespace: str = "") -> Json:
    return {"group": API_GROUP, "version": "v1", "plural": plural} | ({"namespace": namespace} if namespace else {})


def _bounds_of(request: Json) -> tuple[int, int]:
    """As in Gateway, a maximum wins over a higher minimum."""
    minimum = _workers(request, "count" if "count" in request else "minimum") or 0
    maximum = _workers(request, "count" if "count" in request else "maximum")
    maximum = max(DEFAULT_MAXIMUM, minimum) if maximum is None else maximum
    return min(minimum, maximum), maximum


def _workers(request: Json, field: str) -> int | None:
    number = request.get(field)
    if number is not None and not (isinstance(number, int | float) and number >= 0):
        raise PublicException(f"{field} must be a number of workers from 0 up, and not {plain(repr(number), 40)}")
    return None if number is None else int(min(number, MOST_REPLICAS))


@web.middleware
async def _swap_reply(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Only a success is swapped, so Gateway has by then checked that the cluster is the user's."""
    _better_reply.set(None)
    reply = await handler(request)
    better = _better_reply.get()
    return better if better is not None and reply.status == web.HTTPOk.status_code else reply


@contextmanager
def _telling_the_user() -> Iterator[None]:
    """Gateway shows a user no other kind of exception."""
    try:
        yield
    except limits.OverLimit as error:
        raise PublicException(str(error)) from None
    except InvalidSetting as error:
        raise PublicException(plain(f"This Gateway's settings for the cluster are invalid: {error}")) from None
    except ApiException as error:
        cause = str(error.reason)
        with suppress(ValueError, KeyError):
            cause = json.loads(error.body or "")["message"]
        raise PublicException(plain(f"Kubernetes refused the request: {cause}")) from error


@contextmanager
def _unless_status(status: int) -> Iterator[None]:
    try:
        yield
    except ApiException as error:
        if error.status != status:
            raise
