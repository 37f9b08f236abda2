"""Which namespaces a command reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import click

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.resources import Resource, T
from dask_autoscaler.kube.watch import list_objects
from dask_autoscaler.runtime.errors import SetupError
from dask_operator.cli.common import F, checked_name


def scope_options(command: F) -> F:
    every = click.option("-A", "--all-namespaces", is_flag=True, help="Every namespace.")
    return click.option("-n", "--namespace", help="The namespace. If unset: the kubeconfig's.")(every(command))


def check_scope(namespace: str | None, all_namespaces: bool) -> None:
    if namespace and all_namespaces:
        raise click.ClickException("give --namespace or --all-namespaces, not both")


@dataclass(frozen=True)
class Scope:
    """One namespace, or with "" all."""

    api: Api
    namespace: str

    @classmethod
    def chosen(cls, api: Api, namespace: str | None, all_namespaces: bool) -> "Scope":
        return cls(api, "" if all_namespaces else checked_name("--namespace", namespace or api.credentials.namespace))

    def __str__(self) -> str:
        return f"namespace {self.namespace}" if self.namespace else "any namespace"

    async def list(self, resource: Resource[T], labels: str = "") -> Sequence[T]:
        try:
            return (await list_objects(self.api, resource, self.namespace, labels))[0]
        except ApiError as error:
            if error.status == 404:
                raise SetupError(f"this cluster has no {resource.kind} CRD: install the chart first") from error
            raise
