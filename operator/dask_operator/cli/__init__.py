"""The `dask-autoscaler` command."""

import os
import sys

import click

from dask_operator.cli.report import report
from dask_operator.cli.services import adapt, operator
from dask_operator.cli.status import status
from dask_operator.resources.crds import DEFINITIONS


@click.group(
    commands=[operator, adapt, status, report],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="dask-autoscaler")
def main() -> None:
    """Run and autoscale Dask on Kubernetes without losing work."""


@main.command(short_help="Print the CustomResourceDefinitions.")
def crds() -> None:
    """Print the CustomResourceDefinitions, for `kubectl apply --server-side -f -`."""
    for definition in DEFINITIONS:
        click.echo(definition.as_yaml(), nl=False)


@main.command(short_help="Watch a cluster grow and shrink on a local Kubernetes.")
def demo() -> None:
    """Watch a real Dask cluster grow and shrink on a throw-away local Kubernetes. Needs no Docker and no root."""
    # The sandbox imports the operator, so importing the sandbox here would make a cycle between the packages.
    os.execv(sys.executable, [sys.executable, "-m", "dask_sandbox.demo"])
