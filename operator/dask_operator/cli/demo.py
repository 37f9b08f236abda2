"""`dask-autoscaler demo`."""

import importlib.util
import signal
import sys

import click

from dask_autoscaler.errors import SetupError


@click.command()
def demo() -> None:
    """Watch a real Dask cluster grow and shrink on a throw-away local Kubernetes. Needs no Docker and no root."""
    if sys.platform != "linux":
        raise click.ClickException("the demo runs only on Linux: try it in a Linux VM or container")
    if importlib.util.find_spec("rattler") is None:
        raise click.ClickException(
            "the demo needs the `demo` extra: install again with [demo] after the package's name"
        )
    from dask_operator.demo.story import run_demo  # it imports Dask, which is slow and large

    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        run_demo()
    except SetupError as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        click.echo("Interrupted; everything has been stopped.", err=True)
        sys.exit(130)
