"""`dask-autoscaler crds`."""

import click

from dask_operator.resources.crds import DEFINITIONS


@click.command(short_help="Print the CustomResourceDefinitions.")
def crds() -> None:
    """Print the CustomResourceDefinitions, for `kubectl apply --server-side -f -`."""
    for definition in DEFINITIONS:
        click.echo(definition.as_yaml(), nl=False)
