"""`dask-autoscaler adapt`."""

import re
from functools import partial
from typing import Any

import click
import msgspec

from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.model.bulletin import ClientMessages
from dask_autoscaler.model.settings import AutoscalerSettings, InvalidSetting
from dask_autoscaler.runtime.service import Health, run_service
from dask_autoscaler.sidecar.address import endpoint_at
from dask_autoscaler.sidecar.deployment import DEPLOYMENT
from dask_autoscaler.sidecar.service import AdaptOptions, run_sidecar
from dask_autoscaler.sidecar.target import TargetKind
from dask_operator.cli.common import F, OneLineError, checked_name, run, service_options, setting
from dask_operator.controllers.workergroup.adapt_target import WORKER_GROUP
from dask_operator.resources.schema import schema_of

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
    type=click.Choice([each.value for each in ClientMessages]),
    default="Problems",
    help="What Dask clients are told on their standard error. `All` adds each resize.",
)
@_setting_options
@service_options
def adapt(
    scheduler: str,
    target: str | None,
    namespace: str | None,
    dry_run: bool,
    client_messages: str,
    kubeconfig: Source,
    listen: str | None,
    **fields: Any,
) -> None:
    """Autoscale one Deployment or DaskWorkerGroup, as a sidecar of its scheduler."""
    kind, name = _parse_target(target or "")
    settings = _parse_settings(fields | ({"mode": "Recommend"} if dry_run else {}))
    namespace = namespace and checked_name("--namespace", namespace)

    async def main(health: Health) -> None:
        endpoint, messages = endpoint_at(scheduler), ClientMessages(client_messages)
        await run_sidecar(AdaptOptions(endpoint, kind, name, namespace, settings, kubeconfig, messages), health)

    run(partial(run_service, listen, main))


def _parse_target(target: str) -> tuple[TargetKind[Any], str]:
    spelling, _, name = target.partition("/")
    kind = next((kind for kind in _KINDS if spelling.lower() in kind.names), None)
    if kind is None or not name:
        problem = f"--target {target!r} is not supported" if target else "--target is missing"
        supported = " or ".join(f"{each.names[0]}/NAME" for each in _KINDS)
        raise OneLineError(f"{problem}: give {supported}")
    return kind, checked_name("--target", name)


def _parse_settings(fields: dict[str, Any]) -> AutoscalerSettings:
    settings = AutoscalerSettings(**{name: value for name, value in fields.items() if value is not None})
    try:
        settings.sizing_policy()
    except InvalidSetting as error:
        raise OneLineError(f"{_flag_for(error.field)}: {error.problem}") from None
    return settings
