"""DaskCluster: a scheduler, its Service, and a default group of workers."""

from datetime import datetime
from typing import Annotated

from dask_autoscaler.kube.objects import Json, Object
from dask_autoscaler.kube.resources import Resource
from dask_autoscaler.scheduler.calls import MessageLevel
from dask_autoscaler.settings import COUNT, DURATION, InvalidSetting, doc, read_choice, read_duration
from dask_operator.resources.common import (
    API_VERSION,
    CLUSTER_NAME,
    OBJECT_NAME,
    ChildMetadata,
    CrdModel,
    PodSpecJson,
    Status,
    kubernetes_schema,
    read_pod_spec,
)
from dask_operator.resources.network import NetworkPolicySpec, check_rules
from dask_operator.resources.workergroup import WorkerSpec

UPDATE_POLICIES = ["WhenIdle", "WhenDisconnected", "Immediate"]
SHUTDOWN_ACTIONS = ["Restart", "Suspend", "Delete"]
CLIENT_MESSAGES = [choice.value for choice in MessageLevel]
IDLE_ACTIONS = ["Delete", "Suspend"]


class SchedulerTls(CrdModel, frozen=True):
    """The client certificate with which the operator connects to the scheduler."""

    secret_name: Annotated[
        str,
        doc(
            "A Secret in this namespace with `ca.crt`, `tls.crt` and `tls.key`, for the operator to connect with.",
            **OBJECT_NAME,
        ),
    ]


class SchedulerSpec(CrdModel, frozen=True, kw_only=True):
    """A DaskCluster's `spec.scheduler`."""

    metadata: Annotated[ChildMetadata, doc("Added to the scheduler's Deployment, pod and Service.")] = ChildMetadata()
    spec: PodSpecJson
    service: Annotated[
        Json, kubernetes_schema("ServiceSpec", "A Kubernetes Service spec. The selector and port names are filled in.")
    ] = {}
    http_api: Annotated[bool, doc("Turn on the scheduler's HTTP API, which has no authentication.")] = False
    update_policy: Annotated[
        str,
        doc(
            "When the scheduler is replaced after an edit: `WhenIdle` (it has no tasks or results), "
            "`WhenDisconnected` (it has no clients either) or `Immediate`.",
            enum=UPDATE_POLICIES,
        ),
    ] = "WhenIdle"
    tls: Annotated[SchedulerTls | None, doc("For a scheduler that requires TLS.")] = None


class ClusterSpec(CrdModel, frozen=True, kw_only=True):
    """A DaskCluster's `spec`. `check_at` raises `InvalidSetting` for errors that the CRD's schema cannot catch."""

    scheduler: Annotated[SchedulerSpec, doc("The scheduler.")]
    worker: Annotated[WorkerSpec, doc("The default worker group.")]
    idle_timeout: Annotated[
        int | str,
        doc("Take `idleAction` after this long with no running or waiting task. 0 disables it.", default=0, **DURATION),
    ] = 0
    idle_action: Annotated[
        str, doc("Whether `idleTimeout` deletes the cluster, or sets `suspend`.", enum=IDLE_ACTIONS)
    ] = "Delete"
    suspend: Annotated[
        bool, doc("While true, the cluster has no pods. Its tasks and results are lost; `replicas` is kept.")
    ] = False
    scale: Annotated[
        int | None, doc("The default group's `replicas`, mirrored for `kubectl scale`. Leave it unset.", **COUNT)
    ] = None
    shutdown_grace_period: Annotated[
        int | str,
        doc("How long deleting or suspending the cluster waits for running work. 0 does not wait.", **DURATION),
    ] = 0
    on_shutdown: Annotated[
        str,
        doc(
            "What follows `client.shutdown()`, or the scheduler's own `--idle-timeout`. A job's cluster ignores it.",
            enum=SHUTDOWN_ACTIONS,
        ),
    ] = "Restart"
    client_messages: Annotated[
        str, doc("What Dask clients are told on their standard error. `All` adds each resize.", enum=CLIENT_MESSAGES)
    ] = "Problems"
    network_policy: Annotated[
        NetworkPolicySpec, doc("Who can reach the scheduler and the workers, besides this namespace and the operator.")
    ] = NetworkPolicySpec()

    @property
    def messages(self) -> MessageLevel:
        """A wrong value is reported by `check_at`, and must not stop the groups meanwhile."""
        return MessageLevel(self.client_messages if self.client_messages in CLIENT_MESSAGES else "Problems")

    @property
    def idle_seconds(self) -> float:
        return read_duration("idleTimeout", self.idle_timeout)

    @property
    def shutdown_seconds(self) -> float:
        return read_duration("shutdownGracePeriod", self.shutdown_grace_period)

    def check_at(self, path: str) -> None:
        try:
            read_duration("idleTimeout", self.idle_timeout)
            read_duration("shutdownGracePeriod", self.shutdown_grace_period)
            read_choice("idleAction", self.idle_action, IDLE_ACTIONS)
            read_choice("onShutdown", self.on_shutdown, SHUTDOWN_ACTIONS)
            read_choice("clientMessages", self.client_messages, CLIENT_MESSAGES)
            read_choice("scheduler.updatePolicy", self.scheduler.update_policy, UPDATE_POLICIES)
            read_pod_spec("scheduler.spec", self.scheduler.spec)
            self.worker.policy_at("worker")
            check_rules("networkPolicy.ingress", self.network_policy.ingress)
        except InvalidSetting as error:
            raise error.under(path) from None


class SchedulerInstance(CrdModel, frozen=True):
    """The last known scheduler process. It is stored so that a loss is noticed even if the operator was down."""

    instance: Annotated[str, doc("The scheduler's pod and restart count. Empty once that process has ended.")] = ""
    spec_hash: Annotated[str, doc("The hash of the spec that the scheduler was created from.")] = ""
    lost_time: Annotated[datetime | None, doc("When a scheduler was last lost. Cleared after a day.")] = None
    loss: Annotated[str, doc("A description of the tasks and results that were lost with it.")] = ""


class ClusterStatus(Status, frozen=True, kw_only=True):
    """Written only by the cluster's controller."""

    phase: Annotated[str, doc("`Pending`, then `Running` once the children exist; `Error` for an invalid spec.")] = ""
    replicas: Annotated[int | None, doc("The number of worker Deployments in the default group.")] = None
    joined_replicas: Annotated[int | None, doc("The number of pods, in all groups, whose workers have joined.")] = None
    selector: Annotated[str, doc("Selects the default group's pods, for the scale subresource.")] = ""
    idle_deletion_time: Annotated[datetime | None, doc("When `idleTimeout` will delete or suspend the cluster.")] = None
    scheduler: Annotated[SchedulerInstance, doc("The scheduler that last answered.")] = SchedulerInstance()


class Cluster(Object, frozen=True, kw_only=True):
    """A DaskCluster."""

    spec: ClusterSpec
    status: ClusterStatus = ClusterStatus()

    def check(self) -> None:
        CLUSTER_NAME.check(self.name)
        self.spec.check_at("spec")


CLUSTERS = Resource(API_VERSION, "DaskCluster", "daskclusters", Cluster)
