"""The `dask-autoscaler` command."""

import click

from dask_operator.cli.adapt import adapt
from dask_operator.cli.crds import crds
from dask_operator.cli.demo import demo
from dask_operator.cli.operator import operator
from dask_operator.cli.report import report
from dask_operator.cli.status import status


@click.group(
    commands=[operator, adapt, status, report, crds, demo],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="dask-autoscaler")
def main() -> None:
    """Run and autoscale Dask on Kubernetes without losing work."""
