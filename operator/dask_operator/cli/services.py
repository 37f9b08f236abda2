"""The commands that keep running: `dask-autoscaler operator` and `dask-autoscaler adapt`."""

import re
from functools import partial, wraps
from typing import Any, cast

import click
import msgspec

from dask_autoscaler.kube.cache import ALL_NAMESPACES
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.objects import Json
from dask_autoscaler.observed import Protections
from dask_autoscaler.runtime.service import LOG_FORMATS, LOG_LEVELS, Health, configure_logging, run_service
from dask_autoscaler.scheduler.calls import MessageLevel
from dask_autoscaler.settings import AutoscalerSettings, InvalidSetting
from dask_autoscaler.sidecar.deployment import DEPLOYMENT
from dask_autoscaler.sidecar.loop import TargetKind
from dask_autoscaler.sidecar.service import AdaptOptions, endpoint_at, run_sidecar
from dask_autoscaler.units import parse_duration
from dask_operator.cli.common import F, OneLineError, checked_name, kubeconfig_option, run, setting
from dask_operator.controllers.workergroup.adapt_target import WORKER_GROUP
from dask_operator.options import SCHEDULER_ACCESS, Options
from dask_operator.resources.crds import schema_of
from dask_operator.resources.network import IngressRule, Selector, check_rules


def service_options(command: F) -> F:
    """Add the options of a long-running command, and set up logging before the command runs."""

    @wraps(command)
    def with_logging(log_format: str, log_level: str, **options: Any) -> None:
        configure_logging(log_format, log_level)
        command(**options)

    listen = "Where to serve /metrics, /healthz and /readyz. If unset: :8080 in a pod, else 127.0.0.1:8080."
    decorated = cast(F, with_logging)
    for option in (
        setting("--log-level", type=click.Choice(LOG_LEVELS), default="info", help="The lowest level that is logged."),
        setting("--log-format", type=click.Choice(LOG_FORMATS), default="text", help="The format of log lines."),
        setting("--listen", metavar="HOST:PORT", help=listen),
        kubeconfig_option,
    ):
        decorated = option(decorated)
    return decorated


def _parse_ingress(text: str) -> tuple[Json, ...]:
    try:
        rules = msgspec.json.decode(text, type=tuple[Json, ...])
        check_rules("rules", msgspec.convert(rules, tuple[IngressRule, ...]))
    except (msgspec.DecodeError, InvalidSetting) as error:
        raise ValueError(f"give a JSON list of a NetworkPolicy's ingress rules: {error}") from None
    return rules


def _parse_labels(text: str) -> dict[str, str]:
    try:
        labels = dict(pair.strip().split("=") for pair in text.split(","))
        Selector(labels).check_at("labels")
    except (ValueError, InvalidSetting):
        raise ValueError(f"{text!r} is not a list of labels: write it like app=operator,team=data") from None
    return labels


@click.command(short_help="Run the controllers.")
@setting("-n", "--namespace", "namespaces", multiple=True, help="Watch only this namespace. May be repeated.")
@setting("--leader-lease", metavar="NAME", help="Elect a leader with this Lease, so that replicas can stand by.")
@setting(
    "--scheduler-access",
    type=click.Choice(SCHEDULER_ACCESS),
    default="auto",
    help="How to reach schedulers. `auto` uses pod IPs when run in a pod or on their node, else port-forwards.",
)
@setting(
    "--worker-batch-size",
    type=click.IntRange(min=0),
    metavar="N",
    default=0,
    help="Create a group's workers this many at a time. 0 creates them all at once.",
)
@setting("--worker-batch-delay", type=parse_duration, metavar="DURATION", default="0", help="The wait between batches.")
@setting(
    "--quota-sharing/--no-quota-sharing",
    envvar="DASK_AUTOSCALER_QUOTA_SHARING",
    default=True,
    help="Even out the autoscaled groups that compete for a ResourceQuota, unless --no-quota-sharing is given.",
)
@setting(
    "--pin-pods/--no-pin-pods",
    envvar="DASK_AUTOSCALER_PIN_PODS",
    default=True,
    help="Ask node autoscalers to spare runners, busy schedulers and long tasks, unless --no-pin-pods is given.",
)
@setting(
    "--disruption-budgets/--no-disruption-budgets",
    envvar="DASK_AUTOSCALER_DISRUPTION_BUDGETS",
    default=True,
    help="Make node drains wait for runners and busy schedulers, unless --no-disruption-budgets is given.",
)
@setting(
    "--operator-labels",
    type=_parse_labels,
    metavar="KEY=VALUE,...",
    help="The labels by which clusters admit the operator's pods. If unset in a pod, they admit its whole namespace.",
)
@setting(
    "--cluster-ingress",
    type=_parse_ingress,
    metavar="JSON",
    help="Who else every cluster admits: a list of a NetworkPolicy's ingress rules.",
)
@setting(
    "--usage-retention",
    type=parse_duration,
    metavar="DURATION",
    default="90d",
    help="How long usage is kept for `report`. With 0 it goes with its cluster or job, and no run learns from another.",
)
@service_options
def operator(
    namespaces: tuple[str, ...],
    leader_lease: str | None,
    scheduler_access: str,
    worker_batch_size: int,
    worker_batch_delay: float,
    quota_sharing: bool,
    pin_pods: bool,
    disruption_budgets: bool,
    operator_labels: dict[str, str] | None,
    cluster_ingress: tuple[Json, ...] | None,
    usage_retention: float,
    kubeconfig: Source,
    listen: str | None,
) -> None:
    """Run the controllers for DaskClusters, DaskWorkerGroups, DaskAutoscalers and DaskJobs."""
    from dask_operator.manager import run_operator  # imported late, so that the other commands start faster

    names = {checked_name("--namespace", name) for given in namespaces for name in given.split(",")}
    watched = tuple(sorted(names)) or ALL_NAMESPACES
    lease = leader_lease and checked_name("--leader-lease", leader_lease)
    options = Options(
        kubeconfig,
        watched,
        lease,
        scheduler_access,
        worker_batch_size,
        worker_batch_delay,
        quota_sharing,
        pin_pods,
        usage_retention,
        disruption_budgets,
        operator_labels,
        cluster_ingress or (),
    )
    run(partial(run_service, listen, partial(run_operator, options)), use_uvloop=True)


_KINDS: tuple[TargetKind[Any], ...] = (DEPLOYMENT, WORKER_GROUP)


def _flag_for(field: str) -> str:
    return "--" + re.sub("[A-Z]", lambda capital: "-" + capital[0].lower(), field)


def _parse_resources(text: str) -> dict[str, float]:
    try:
        return {name: float(amount) for name, amount in (pair.split("=") for pair in text.replace(",", " ").split())}
    except ValueError:
        raise ValueError(f"{text!r} is not a list of resources: write it like GPU=1,MEMORY=4e9") from None


def _setting_options(command: F) -> F:
    """Add an option for each setting of a DaskAutoscaler, so that the flags and the CRD cannot drift apart."""
    schemas = schema_of(AutoscalerSettings)["properties"]
    kinds = {"integer": (int, "N"), "object": (_parse_resources, "NAME=N,...")}
    for field in reversed(msgspec.structs.fields(AutoscalerSettings)):
        schema = schemas[field.encode_name]
        kind, metavar = kinds.get(schema.get("type"), (str, "TEXT"))
        command = setting(_flag_for(field.encode_name), type=kind, metavar=metavar, help=schema["description"])(command)
    return command


@click.command(short_help="Autoscale a Deployment, as a sidecar of its scheduler.")
@setting("--scheduler", default="tcp://localhost:8786", help="The scheduler's address.")
@setting("--target", metavar="KIND/NAME", help="What to scale: deployment/NAME or daskworkergroup/NAME.")
@setting("-n", "--namespace", help="The target's namespace. If unset: the pod's own, or the kubeconfig's.")
@setting("--dry-run", is_flag=True, help="Log decisions and change nothing, as --mode Recommend does.")
@setting(
    "--client-messages",
    type=click.Choice([choice.value for choice in MessageLevel]),
    default="Problems",
    help="What Dask clients are told on their standard error. `All` adds each resize.",
)
@setting("--no-backups", is_flag=True, help="For a Deployment: keep no second copy of what cannot be computed again.")
@setting("--no-memory-recovery", is_flag=True, help="For a Deployment: leave tasks that run out of memory to Dask.")
@_setting_options
@service_options
def adapt(
    scheduler: str,
    target: str | None,
    namespace: str | None,
    dry_run: bool,
    client_messages: str,
    no_backups: bool,
    no_memory_recovery: bool,
    kubeconfig: Source,
    listen: str | None,
    **fields: Any,
) -> None:
    """Autoscale one Deployment or DaskWorkerGroup, as a sidecar of its scheduler."""
    kind, name = _parse_target(target or "")
    settings = _parse_settings(fields | ({"mode": "Recommend"} if dry_run else {}))
    namespace = namespace and checked_name("--namespace", namespace)
    protections = Protections(backups=not no_backups, memory_recovery=not no_memory_recovery)
    if kind is WORKER_GROUP and protections != Protections():
        raise OneLineError("the operator protects a DaskWorkerGroup: set its backups or memoryRecovery, and not a flag")

    async def main(health: Health) -> None:
        endpoint, messages = endpoint_at(scheduler), MessageLevel(client_messages)
        options = AdaptOptions(endpoint, kind, name, namespace, settings, kubeconfig, messages, protections)
        await run_sidecar(options, health)

    run(partial(run_service, listen, main))


def _parse_target(target: str) -> tuple[TargetKind[Any], str]:
    spelling, _, name = target.partition("/")
    kind = next((kind for kind in _KINDS if spelling.lower() in kind.names), None)
    if kind is None or not name:
        problem = f"--target {target!r} is not supported" if target else "--target is missing"
        supported = " or ".join(f"{known.names[0]}/NAME" for known in _KINDS)
        raise OneLineError(f"{problem}: give {supported}")
    return kind, checked_name("--target", name)


def _parse_settings(fields: dict[str, Any]) -> AutoscalerSettings:
    settings = AutoscalerSettings(**{name: value for name, value in fields.items() if value is not None})
    try:
        settings.sizing_policy()
    except InvalidSetting as error:
        raise OneLineError(f"{_flag_for(error.field)}: {error.problem}") from None
    return settings
