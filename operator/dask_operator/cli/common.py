"""Options and error handling that the commands share."""

import functools
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import anyio
import click

from dask_autoscaler.kube.api import ApiError
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.model.text import plain
from dask_autoscaler.runtime.errors import SetupError
from dask_autoscaler.runtime.logs import FORMATS, LEVELS

F = TypeVar("F", bound=Callable[..., Any])


class OneLineOption(click.Option):
    """A bad value is one line, without the usage text around it."""

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        try:
            return super().type_cast_value(ctx, value)
        except click.BadParameter as error:
            raise click.ClickException(plain(f"{self.opts[-1]}: {error.message}")) from None


def setting(*names: str, **attributes: Any) -> Callable[[F], F]:
    """An option that `DASK_AUTOSCALER_<ITS_NAME>` can give too."""
    flag = next(name for name in names if name.startswith("--"))
    variable = "DASK_AUTOSCALER_" + flag.removeprefix("--").replace("-", "_").upper()
    defaults: dict[str, Any] = {"cls": OneLineOption, "envvar": variable, "show_envvar": True, "show_default": True}
    return click.option(*names, **(defaults | attributes))


def kubeconfig_option(command: F) -> F:
    """The command gets `--kubeconfig` and `--context` as one `Source`."""
    description = "A kubeconfig file. If unset: $KUBECONFIG, ~/.kube/config, or the pod's service account."
    existing_file = click.Path(exists=True, dir_okay=False, path_type=Path)

    @functools.wraps(command)
    def with_source(kubeconfig: Path | None, context: str | None, **options: Any) -> None:
        command(kubeconfig=Source(kubeconfig, context), **options)

    in_context = setting(
        "--context", metavar="NAME", help="The kubeconfig's context. If unset: the current one, at the start."
    )
    return cast(F, setting("--kubeconfig", type=existing_file, help=description)(in_context(with_source)))


def service_options(command: F) -> F:
    listen = "Where to serve /metrics, /healthz and /readyz. If unset: :8080 in a pod, else 127.0.0.1:8080."
    for option in (
        setting("--log-level", type=click.Choice(LEVELS), default="info", help="The least that is logged."),
        setting("--log-format", type=click.Choice(FORMATS), default="text", help="How log lines are written."),
        setting("--listen", metavar="HOST:PORT", help=listen),
        kubeconfig_option,
    ):
        command = option(command)
    return command


def checked_name(what: str, name: str) -> str:
    """Names go into paths and selectors, so only what Kubernetes allows in one is let through."""
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", name):
        raise click.ClickException(plain(f"{what} {name!r} is not a Kubernetes name: use a-z, 0-9, '-' and '.'"))
    return name


def run(main: Callable[[], Awaitable[None]], *, use_uvloop: bool = False) -> None:
    """Run to the end. What a person must fix is one line, and not a traceback."""
    try:
        anyio.run(main, backend_options={"use_uvloop": use_uvloop})
    except* (SetupError, ApiError) as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        failure = click.ClickException(plain(str(first)))
    else:
        return
    raise failure
