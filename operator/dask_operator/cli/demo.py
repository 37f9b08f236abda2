"""`dask-autoscaler demo`."""

import os
import sys

import click


@click.command(short_help="Watch a cluster grow and shrink on a local Kubernetes.")
def demo() -> None:
    """Watch a real Dask cluster grow and shrink on a throw-away local Kubernetes. Needs no Docker and no root."""
    # A program of its own: the sandbox runs the operator, and the operator knows nothing of the sandbox.
    os.execv(sys.executable, [sys.executable, "-m", "dask_sandbox.demo"])
