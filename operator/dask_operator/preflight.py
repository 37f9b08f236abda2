"""Checks the CRDs and permissions before the operator starts. Each failure is one line that names the fix."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import anyio
import msgspec

from dask_autoscaler.kube.api import READ, Api, ApiError, Permission, is_allowed, require
from dask_autoscaler.kube.objects import Json, Untyped
from dask_autoscaler.kube.resources import DISRUPTION_BUDGETS, NETWORK_POLICIES, Resource
from dask_autoscaler.runtime.service import SetupError
from dask_autoscaler.text import some_of
from dask_operator.options import Options
from dask_operator.resources.common import API_GROUP, API_VERSION
from dask_operator.resources.crds import DEFINITIONS

logger = logging.getLogger(__name__)

APPLY_CRDS = "dask-autoscaler crds | kubectl apply --server-side --force-conflicts -f -"
# The API server publishes a CRD's schema a moment after it is applied.
PUBLICATION_DELAYS = (0.25, 0.5, 1, 2)
# A failed request is retried after these delays before the operator exits.
RETRY_DELAYS = (0.5, 1)

_WATCH = ("list", "watch")
_MANAGE = (*READ, "create", "patch", "delete")
_GUARD = (*_WATCH, "create", "patch", "delete")
_OWNER_KINDS = ("daskclusters", "daskworkergroups", "daskjobs")
PERMISSIONS = (
    *(Permission(API_GROUP, kind, _MANAGE) for kind in ("daskclusters", "daskworkergroups", "daskautoscalers")),
    Permission(API_GROUP, "daskjobs", (*READ, "patch", "delete")),
    Permission(API_GROUP, "daskusagerecords", ("get", "list", "create", "patch", "delete")),
    *(Permission(API_GROUP, f"{crd.resource.plural}/status", ("patch",)) for crd in DEFINITIONS if crd.has_status),
    # With OwnerReferencesPermissionEnforcement on, `blockOwnerDeletion` needs these.
    *(Permission(API_GROUP, f"{kind}/finalizers", ("update",)) for kind in _OWNER_KINDS),
    Permission("apps", "deployments", _MANAGE),
    Permission("apps", "replicasets", _WATCH),
    Permission("autoscaling", "horizontalpodautoscalers", _WATCH),
    Permission("", "resourcequotas", _WATCH),
    Permission("", "pods", _MANAGE),
    Permission("", "services", (*READ, "create", "patch")),
    Permission("", "events", ("create", "patch")),
)


class _Schema(msgspec.Struct):
    properties: "dict[str, _Schema]" = {}


class _Components(msgspec.Struct):
    schemas: dict[str, _Schema] = {}


class _OpenApi(msgspec.Struct):
    components: _Components


async def check_cluster(api: Api, options: Options) -> None:
    for delay in (*RETRY_DELAYS, None):
        try:
            await _check_crds(api)
            await _check_permissions(api, options)
            return
        except ApiError as error:
            if delay is None:
                raise SetupError(f"{error}: check that the cluster is up, and that KUBECONFIG is current") from error
            await anyio.sleep(delay)


@dataclass(frozen=True)
class Grants:
    """The permissions that the operator can run without."""

    # Only a ClusterRole can grant this.
    reads_nodes: bool
    # The namespaces in which it may manage NetworkPolicies, and PodDisruptionBudgets.
    policies: tuple[str, ...]
    budgets: tuple[str, ...]


async def find_grants(api: Api, options: Options) -> Grants:
    async def namespaces_for(resource: Resource[Untyped], without: str) -> tuple[str, ...]:
        permission = Permission(resource.api_version.partition("/")[0], resource.plural, _GUARD)
        permitted = tuple([name for name in options.namespaces if await is_allowed(api, permission, name)])
        if without and (lacking := [name or "all namespaces" for name in options.namespaces if name not in permitted]):
            needed = f"{', '.join(_GUARD)} {resource.plural}"
            logger.warning("missing RBAC permission to %s in %s, so %s", needed, some_of(lacking), without)
        return permitted

    no_waiting = "node drains do not wait for work" if options.disruption_budgets else ""
    return Grants(
        await is_allowed(api, Permission("", "nodes", READ)),
        await namespaces_for(NETWORK_POLICIES, "clusters are open to other namespaces"),
        await namespaces_for(DISRUPTION_BUDGETS, no_waiting),
    )


async def _check_permissions(api: Api, options: Options) -> None:
    for namespace in options.namespaces:
        fix = "install the chart with rbac.create=true, or choose namespaces with --namespace"
        await require(api, PERMISSIONS, namespace, fix)
    if options.lease:
        lease = [
            Permission("coordination.k8s.io", "leases", ("create",)),
            Permission("coordination.k8s.io", "leases", ("get", "patch"), options.lease),
        ]
        await require(api, lease, api.credentials.namespace, "grant it, or leave out --leader-lease")


async def _check_crds(api: Api) -> None:
    for delay in (0, *PUBLICATION_DELAYS):
        await anyio.sleep(delay)
        if not (problem := await _find_crd_problem(api)):
            return
    raise SetupError(f"{problem}: run `{APPLY_CRDS}`")


async def _find_crd_problem(api: Api) -> str:
    """Reads the published schemas, which unlike the CRDs themselves need no cluster-wide permission."""
    try:
        published = await api.request("GET", f"/openapi/v3/apis/{API_VERSION}")
    except ApiError as error:
        if error.status != 404:
            raise
        return f"the {API_GROUP} CRDs are not installed"
    schemas = msgspec.json.decode(published, type=_OpenApi).components.schemas
    for definition in DEFINITIONS:
        served = schemas.get(f"org.dask.kubernetes.v1.{definition.resource.kind}")
        if served is None:
            return f"the CRD {definition.name} is not installed"
        if missing := list(_missing_fields(definition.schema(), served)):
            return f"the CRD {definition.name} is outdated (it lacks {some_of(missing)}), and Helm never upgrades CRDs"
    return ""


def _missing_fields(wanted: Json, served: _Schema, path: str = "") -> Iterator[str]:
    """Only our own fields count, which are those with descriptions. An older pod schema is no reason not to start."""
    for name, field in wanted.get("properties", {}).items():
        if name in served.properties:
            yield from _missing_fields(field, served.properties[name], f"{path}{name}.")
        elif "description" in field:
            yield path + name
