"""`dask-autoscaler report`."""

import json
import re
from collections.abc import Callable, Mapping, Sequence

import click
import msgspec
from msgspec.structs import replace

from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.objects import Json
from dask_autoscaler.kube.resources import LABEL_KEY, parse_selector
from dask_autoscaler.runtime.service import SetupError
from dask_autoscaler.settings import AutoscalerSettings, InvalidSetting
from dask_autoscaler.text import plain
from dask_autoscaler.units import parse_duration
from dask_operator.cli.common import (
    OneLineError,
    OneLineOption,
    checked_name,
    kubeconfig_option,
    open_scope,
    parse_pairs,
    run,
    scope_options,
)
from dask_operator.cli.prices import parse_prices, read_site_prices
from dask_operator.report.views import UsageReport
from dask_operator.resources.crds import schema_of
from dask_operator.resources.usage import STORED_RECORDS

REPLAYED_SETTINGS = (
    *("minimum", "maximum", "optimizeFor", "targetDuration", "scaleDownDelay", "dataScaleDownDelay"),
    *("shuffleWait", "maxStepUp", "maxStepDown"),
)


def _parse_what_if(text: str) -> Json:
    known, changes = schema_of(AutoscalerSettings)["properties"], Json()
    for name, value in parse_pairs("--what-if", text, "maximum=20,optimizeFor=Speed"):
        if name not in REPLAYED_SETTINGS:
            raise OneLineError(f"--what-if: {name!r} is unknown: choose from {', '.join(REPLAYED_SETTINGS)}")
        is_number = known[name].get("type") == "integer"
        if is_number and not re.fullmatch("[0-9]{1,9}", value):
            raise OneLineError(f"--what-if: {name} must be a whole number, not {value!r}")
        changes[name] = int(value) if is_number else value
    try:
        msgspec.convert(changes, AutoscalerSettings).sizing_policy()
    except InvalidSetting as error:
        raise OneLineError(f"--what-if: {error}") from None
    return changes


def _parse_selector(given: Sequence[str]) -> Callable[[Mapping[str, str]], bool]:
    try:
        return parse_selector(",".join(given))
    except ValueError as error:
        raise OneLineError(f"--selector: {error}") from None


def _parse_keys(given: Sequence[str]) -> list[str]:
    keys = list(dict.fromkeys(key.strip() for text in given for key in text.split(",")))
    if wrong := [key for key in keys if not re.fullmatch(LABEL_KEY, key)]:
        raise OneLineError(f"--by: {wrong[0]!r} is not the key of a label: write it like team, with no value")
    return keys


@click.command(short_help="Show what clusters and jobs cost, and why they scaled.")
@click.argument("name", required=False)
@scope_options
@click.option(
    "--since",
    cls=OneLineOption,
    type=parse_duration,
    metavar="DURATION",
    help="How far back to report. If unset: 24h, or the whole job if NAME is a job.",
)
@click.option(
    "-o",
    "--output",
    type=click.Choice(["text", "json", "html", "csv"]),
    default="text",
    help="HTML is one self-contained file. CSV has a row for each cluster or job, or for each value of --by.",
)
@click.option("-l", "--selector", multiple=True, metavar="SELECTOR", help="Only clusters and jobs with these labels.")
@click.option("--by", multiple=True, metavar="LABEL", help="Add up the usage for each value of this label.")
@click.option(
    "--price",
    metavar="RESOURCE=N,...",
    multiple=True,
    help="The hourly price of a requested resource: a core of `cpu`, a GiB of `memory`, or one unit of any other. "
    "It overrides the site's price, which is the chart's `usage.prices`.",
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
    selector: tuple[str, ...],
    by: tuple[str, ...],
    price: tuple[str, ...],
    what_if: tuple[str, ...],
    kubeconfig: Source,
) -> None:
    """Show what the cluster or job NAME cost, what was idle and why it scaled. With no NAME, list them all by cost."""
    # Imported late, so that the operator's process does not load the simulation and the charting library.
    from dask_operator.report import formats, summary

    prices, changes = parse_prices("--price", ",".join(price)), _parse_what_if(",".join(what_if))
    if changes and not name:
        raise OneLineError("--what-if replays one cluster or job: give its name")
    wanted = checked_name("NAME", name) if name else ""
    options = summary.ReportOptions(0, since, prices, changes, wanted, _parse_selector(selector), _parse_keys(by))

    async def make_report() -> UsageReport:
        async with open_scope(kubeconfig, namespace, all_namespaces) as scope:
            stored = await scope.list(STORED_RECORDS)
            site_prices, unusable_prices = await read_site_prices(scope.api)
            at_server_time = options._replace(now=scope.api.clock(), prices=site_prices | prices)
            by_cluster, left_out = summary.read_usage(stored, at_server_time)
            left_out += unusable_prices
            for line in left_out:
                click.echo(plain(line), err=True)
            if name and not by_cluster:
                why = (
                    "a record is written a minute after the first worker pod, and only the latest runs keep their names"
                )
                raise SetupError(f"nothing is recorded of {name!r} in {scope}: {why}; check the name, or try -A")
        usage = summary.make_report(by_cluster, at_server_time)
        return replace(usage, notes=[*usage.notes, *left_out])

    renderers = {"text": formats.as_text, "json": _as_json, "html": formats.as_html, "csv": formats.as_csv}
    click.echo(renderers[output](run(make_report)))


def _as_json(usage: UsageReport) -> str:
    """In ASCII, so that no bidi character from a record reaches a terminal."""
    return json.dumps(msgspec.to_builtins(usage), indent=2)
