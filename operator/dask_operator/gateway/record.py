"""What the backend stores on a DaskCluster, and what that cluster's status means to Gateway."""

import hashlib
import math
import re
from typing import NamedTuple

import msgspec

from dask_autoscaler.kube.objects import Json, Model, find_condition
from dask_autoscaler.problems import GATED, UNSCHEDULABLE
from dask_operator.gateway.limits import Allowance, Amount
from dask_operator.resources.cluster import Cluster

# With this prefix the annotation is not handed down to the pods.
RECORD = "autoscaler.dask.org/gateway"
USER_LABEL = "dask.org/user"
_LONGEST_LABEL = 63


class GroupFields(Model, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How a further worker group, and its DaskAutoscaler, differ from the default ones."""

    worker: Json = {}
    autoscaler: Json = {}


class OwnFields(Model, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The setting `dask_autoscaler`: what a site adds to the specs that the backend writes."""

    cluster: Json = {}
    autoscaler: Json = {}
    groups: dict[str, GroupFields] = {}


class Record(Model, frozen=True, kw_only=True):
    """All that a server needs to take up a cluster, so that it keeps no state of its own."""

    username: str
    options: Json
    own_fields: OwnFields
    allowance: Allowance
    max_workers: int | None
    # A worker's memory limit over its request. Gateway's limits count requests, and the operator's count limits.
    memory_limit_ratio: float
    # The bounds that were last granted, and what they count for against the user's limits.
    minimum: int = 0
    maximum: int = 0
    reserved: Amount
    # Why the cluster could not start. It is set just before the cluster is deleted, for every server to see.
    failure: str = ""

    @classmethod
    def of(cls, cluster: Json) -> "Record":
        return msgspec.json.decode(cluster["metadata"]["annotations"][RECORD], type=cls)

    def annotation(self) -> str:
        return msgspec.json.encode(self).decode()


def user_label(username: str) -> str:
    """A label's value that no other name has, and that people can still read: `ada@example.org` is `ada_40example.org`.

    `_` and two hexadecimal digits stand for a byte of UTF-8. So `__` is free to mark what is added to fit a label.
    """

    def escaped(match: re.Match[str]) -> str:
        return "".join(f"_{byte:02x}" for byte in match[0].encode(errors="surrogatepass"))

    value = re.sub(r"[^-.A-Za-z0-9]|[-.]\Z", escaped, username)
    value = value if value[:1].isalnum() else f"u__{value}"
    if username and len(value) <= _LONGEST_LABEL:
        return value
    return f"{value[: _LONGEST_LABEL - 14]}__{hashlib.sha256(value.encode()).hexdigest()[:12]}"


def has_started(cluster: Cluster) -> bool:
    """Whether its scheduler has ever answered. One that is busy or being replaced still counts as running."""
    return bool(cluster.status.scheduler.instance or cluster.status.scheduler.lost_time)


class Delay(NamedTuple):
    """Why a cluster has not started, and for how many seconds that may last before it counts as failed."""

    cause: str
    patience: float


def find_delay(cluster: Cluster, start_timeout: float, problem_timeout: float) -> Delay:
    """Even a problem gets some time: a registry may fail once, and a quota be freed by the user's last cluster."""
    ready = find_condition(cluster.status.conditions, "Ready")
    if ready is None:
        cause = f"no dask-autoscaler operator has reconciled it: check that one runs, and watches {cluster.namespace}"
        return Delay(cause, 2 * problem_timeout)
    cause = f"{ready.reason}: {ready.message}"
    if ready.reason in (UNSCHEDULABLE, GATED, "Suspended"):
        return Delay(cause, math.inf)
    tls = cluster.spec.scheduler.tls
    lacks_secret = tls is not None and f"Secret {tls.secret_name}" in ready.message
    return Delay(cause, start_timeout if ready.reason.startswith("Scheduler") and not lacks_secret else problem_timeout)
