"""What the commands share: options, error handling, and the namespace that `status` and `report` read."""

import functools
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import anyio
import click

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.cache import list_objects
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.resources import Resource, T
from dask_autoscaler.runtime.service import SetupError
from dask_autoscaler.text import plain

F = TypeVar("F", bound=Callable[..., Any])
Returned = TypeVar("Returned")


class OneLineError(click.ClickException):
    """Something that the user must fix. It is printed as one line, with no traceback and no usage text."""

    def __init__(self, message: str) -> None:
        super().__init__(plain(message))


class OneLineOption(click.Option):
    """An option that reports a bad value as a `OneLineError`."""

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        try:
            return super().type_cast_value(ctx, value)
        except click.BadParameter as error:
            raise OneLineError(f"{self.opts[-1]}: {error.message}") from None


def setting(*names: str, **attributes: Any) -> Callable[[F], F]:
    """An option that can also be set by the environment variable `DASK_AUTOSCALER_<OPTION_NAME>`."""
    flag = next(name for name in names if name.startswith("--"))
    variable = "DASK_AUTOSCALER_" + flag.removeprefix("--").replace("-", "_").upper()
    defaults: dict[str, Any] = {"cls": OneLineOption, "envvar": variable, "show_envvar": True, "show_default": True}
    return click.option(*names, **(defaults | attributes))


def kubeconfig_option(command: F) -> F:
    """Add `--kubeconfig` and `--context`, and pass them to the command as one argument, `kubeconfig`."""
    description = "A kubeconfig file. If unset: $KUBECONFIG, ~/.kube/config, or the pod's service account."
    existing_file = click.Path(exists=True, dir_okay=False, path_type=Path)

    @functools.wraps(command)
    def with_source(kubeconfig: Path | None, context: str | None, **options: Any) -> None:
        command(kubeconfig=Source(kubeconfig, context), **options)

    file_option = setting("--kubeconfig", type=existing_file, help=description)
    context_option = setting(
        "--context", metavar="NAME", help="The kubeconfig context. If unset: the one that is current at start-up."
    )
    return cast(F, file_option(context_option(with_source)))


def checked_name(what: str, name: str) -> str:
    """Refuse anything but a valid Kubernetes name, because names are put into URL paths and label selectors."""
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", name):
        raise OneLineError(f"{what} {name!r} is not a Kubernetes name: use a-z, 0-9, '-' and '.'")
    return name


def parse_pairs(source: str, text: str, example: str) -> Iterator[tuple[str, str]]:
    """Reads `a=1,b=2`. `source` says where the text is from, for the error message."""
    for pair in filter(str.strip, text.split(",")):
        name, _, value = (part.strip() for part in pair.partition("="))
        if not name or not value:
            raise OneLineError(f"{source}: {pair.strip()!r} is not NAME=VALUE: write it like {example}")
        yield name, value


def run(main: Callable[[], Awaitable[Returned]], *, use_uvloop: bool = False) -> Returned:
    """Run `main` on an event loop. The first error that the user can fix becomes a `OneLineError`."""
    try:
        return anyio.run(main, backend_options={"use_uvloop": use_uvloop})
    except* (SetupError, ApiError) as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
    raise OneLineError(str(first))


def scope_options(command: F) -> F:
    every = click.option("-A", "--all-namespaces", is_flag=True, help="Every namespace.")
    return click.option("-n", "--namespace", help="The namespace. If unset: the kubeconfig's.")(every(command))


@dataclass(frozen=True)
class Scope:
    """A connection to the API server, and the namespace to read. An empty `namespace` means all of them."""

    api: Api
    namespace: str

    def __str__(self) -> str:
        return f"namespace {self.namespace}" if self.namespace else "any namespace"

    async def list(self, resource: Resource[T], labels: str = "") -> Sequence[T]:
        try:
            return (await list_objects(self.api, resource, self.namespace, labels))[0]
        except ApiError as error:
            if error.status == 404:
                raise SetupError(f"this cluster has no {resource.kind} CRD: install the chart first") from error
            raise


@asynccontextmanager
async def open_scope(kubeconfig: Source, namespace: str | None, all_namespaces: bool) -> AsyncIterator[Scope]:
    if namespace and all_namespaces:
        raise OneLineError("give --namespace or --all-namespaces, not both")
    async with Api.connect(kubeconfig) as api:
        yield Scope(api, "" if all_namespaces else checked_name("--namespace", namespace or api.credentials.namespace))
