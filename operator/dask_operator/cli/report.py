"""`dask-autoscaler report`."""

import re
from collections.abc import Iterator

import click
import msgspec

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.model.objects import Json
from dask_autoscaler.model.settings import AutoscalerSettings, InvalidSetting
from dask_autoscaler.model.text import plain
from dask_autoscaler.model.units import parse_duration
from dask_autoscaler.runtime.errors import SetupError
from dask_autoscaler.usage.record import Record
from dask_operator.cli.common import OneLineOption, checked_name, kubeconfig_option, run
from dask_operator.cli.scope import Scope, check_scope, scope_options
from dask_operator.manifests.metadata import CLUSTER_LABEL
from dask_operator.resources.schema import schema_of
from dask_operator.resources.usage import USAGE_RECORDS, UnreadableRecord, UsageRecord

REPLAYED_SETTINGS = (
    *("minimum", "maximum", "optimizeFor", "targetDuration", "scaleDownDelay", "dataScaleDownDelay"),
    *("shuffleWait", "maxStepUp", "maxStepDown"),
)


def _pairs(flag: str, text: str, example: str) -> Iterator[tuple[str, str]]:
    for pair in filter(str.strip, text.split(",")):
        name, _, value = (part.strip() for part in pair.partition("="))
        if not name or not value:
            raise click.ClickException(plain(f"{flag}: {pair.strip()!r} is not NAME=VALUE: write it like {example}"))
        yield name, value


def _prices(text: str) -> dict[str, float]:
    prices = {}
    for name, value in _pairs("--price", text, "cpu=0.04,memory=0.005"):
        if name not in ("cpu", "memory", "ephemeral-storage") and "/" not in name and not name.startswith("hugepages-"):
            raise click.ClickException(
                plain(f"--price: {name!r} is no resource: give cpu, memory, or one like nvidia.com/gpu")
            )
        if not re.fullmatch(r"[0-9]{0,12}\.?[0-9]{1,12}", value):
            raise click.ClickException(plain(f"--price: {value!r} for {name} is not an amount: write it like 0.04"))
        prices[name] = float(value)
    return prices


def _changes(text: str) -> Json:
    known, changes = schema_of(AutoscalerSettings)["properties"], Json()
    for name, value in _pairs("--what-if", text, "maximum=20,optimizeFor=Speed"):
        if name not in REPLAYED_SETTINGS:
            raise click.ClickException(
                plain(f"--what-if: {name!r} is unknown: choose from {', '.join(REPLAYED_SETTINGS)}")
            )
        is_number = known[name].get("type") == "integer"
        if is_number and not re.fullmatch("[0-9]{1,9}", value):
            raise click.ClickException(plain(f"--what-if: {name} must be a whole number, not {value!r}"))
        changes[name] = int(value) if is_number else value
    try:
        msgspec.convert(changes, AutoscalerSettings).sizing_policy()
    except InvalidSetting as error:
        raise click.ClickException(plain(f"--what-if: {error}")) from None
    return changes


@click.command(short_help="Show what clusters and jobs cost, and why they scaled.")
@click.argument("name", required=False)
@scope_options
@click.option(
    "--since",
    cls=OneLineOption,
    type=parse_duration,
    metavar="DURATION",
    help="How far back to look, up to 7d. If unset: 24h, or the whole of a job that is named.",
)
@click.option(
    "-o", "--output", type=click.Choice(["text", "json", "html"]), default="text", help="HTML is one whole file."
)
@click.option(
    "--price",
    metavar="RESOURCE=N,...",
    multiple=True,
    help="What an hour of a request costs: a core of `cpu`, a GiB of `memory`, or one of any other resource.",
)
@click.option(
    "--what-if", metavar="SETTING=VALUE,...", multiple=True, help="Replay NAME's work under these autoscaler settings."
)
@kubeconfig_option
def report(
    name: str | None,
    namespace: str | None,
    all_namespaces: bool,
    since: float | None,
    output: str,
    price: tuple[str, ...],
    what_if: tuple[str, ...],
    kubeconfig: Source,
) -> None:
    """Show what the cluster or job NAME cost, what was idle and why it scaled. With no NAME, list them all by cost."""
    from dask_operator.report import page, summary, text  # the operator has no use for a simulation or for charts

    check_scope(namespace, all_namespaces)
    prices, changes = _prices(",".join(price)), _changes(",".join(what_if))
    if changes and not name:
        raise click.ClickException("--what-if replays one cluster or job: give its name")
    labels = f"{CLUSTER_LABEL}={checked_name('NAME', name)}" if name else ""
    records: list[tuple[UsageRecord, Record]] = []
    now = 0.0

    async def read() -> None:
        nonlocal now
        async with Api.connect(kubeconfig) as api:
            scope = Scope.chosen(api, namespace, all_namespaces)
            for found in await scope.list(USAGE_RECORDS, labels):
                try:
                    records.append((found, found.read()))
                except UnreadableRecord as error:
                    click.echo(plain(f"Left out: {error}"), err=True)
            now = api.clock()
            if name and not records:
                why = "a record begins a minute after the first worker pod, and goes with its cluster or job"
                raise SetupError(f"nothing is recorded of {name!r} in {scope}: {why}; check the name, or try -A")

    run(read)
    made = summary.make_report(records, summary.Question(now, since, prices, changes, detailed=bool(name)))
    if output == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(made)))
    else:
        click.echo(page.as_html(made) if output == "html" else text.as_text(made))
