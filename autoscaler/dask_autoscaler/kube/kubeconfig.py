"""Chooses one context from the kubeconfig files, by kubectl's rules.

kr8s is given only the result. Left to merge the files itself, it lets the last definition of a name win where kubectl
takes the first, and follows `current-context` to another cluster whenever it reads the credentials again.
"""

import base64
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import Struct, field

from dask_autoscaler.kube.objects import Json, Model
from dask_autoscaler.runtime.service import SetupError
from dask_autoscaler.text import some_of

E = TypeVar("E")

_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class _KubeconfigEntry(Struct, frozen=True, kw_only=True, rename="kebab", omit_defaults=True):
    """Unknown fields are skipped. Empty ones are left out for kr8s, which takes any key that is present as set."""

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if name.endswith("_data") and "-----" not in value:  # kr8s takes plain PEM too
                try:
                    base64.b64decode(value)
                except ValueError as error:
                    raise ValueError(f"{name.replace('_', '-')} is not base64: {error}") from None


class ClusterEntry(_KubeconfigEntry, frozen=True):
    """A kubeconfig's `cluster`."""

    server: str
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: tuple[Json, ...] = ()


class EnvEntry(Model, frozen=True):
    """An item of a plugin's `env`."""

    name: str
    value: str = ""


class ExecEntry(Model, frozen=True):
    """A user's `exec`."""

    api_version: str
    command: str
    args: tuple[str, ...] = ()
    env: tuple[EnvEntry, ...] = ()
    install_hint: str = ""
    interactive_mode: str = "IfAvailable"
    provide_cluster_info: bool = False


class UserEntry(_KubeconfigEntry, frozen=True):
    """A kubeconfig's `user`."""

    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    exec: ExecEntry | None = None
    auth_provider: Json = {}
    username: str = ""
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()


class _ContextEntry(_KubeconfigEntry, frozen=True):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class KubeContext(Struct, frozen=True):
    """The chosen context, with the cluster and the user that it names."""

    context: str
    namespace: str
    cluster: ClusterEntry
    user: UserEntry


@dataclass(frozen=True)
class Source:
    """`--kubeconfig` and `--context`."""

    path: Path | None = None
    context: str | None = None

    @property
    def files(self) -> Sequence[Path]:
        if self.path:
            return [self.path]
        listed = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
        return [path for name in listed if name and (path := Path(name).expanduser()).exists()]


def select(source: Source) -> KubeContext | None:
    """The first file to define a name, or `current-context`, wins. Returns None if no context names a cluster."""
    files = [_read(path) for path in source.files]
    entries = {address: entry for _, in_file in reversed(files) for address, entry in in_file.items()}

    def names_of(kind: str) -> list[str]:
        return sorted(name for its_kind, name in entries if its_kind == kind)

    def entry(kind: str, name: str, model: type[E]) -> E:
        if (kind, name) not in entries:
            raise SetupError(f"the kubeconfig has no {kind} {name!r}: it has {some_of(names_of(kind), 10) or 'none'}")
        try:
            return msgspec.convert(entries[kind, name], model)
        except msgspec.ValidationError as error:
            raise SetupError(f"{kind} {name!r} of the kubeconfig is not valid: {error}") from None

    name = source.context or next((current for current, _ in files if current), "")
    candidates = [name] if name else names_of("context")
    if len(candidates) > 1:
        raise SetupError(f"the kubeconfig has no current-context: give --context, one of {some_of(candidates, 10)}")
    if not candidates:
        return None
    context = entry("context", candidates[0], _ContextEntry)
    if not context.cluster:
        return None
    user = entry("user", context.user, UserEntry) if context.user else UserEntry()
    cluster = entry("cluster", context.cluster, ClusterEntry)
    return KubeContext(candidates[0], context.namespace or "default", cluster, user)


def _read(path: Path) -> tuple[str, dict[tuple[str, str], Json]]:
    """A file's `current-context`, and its entries by kind and name."""
    try:
        config = msgspec.convert(_without_nulls(yaml.safe_load(path.read_bytes()) or {}), Json)
        entries = {
            (kind, str(item["name"])): _with_absolute_paths(msgspec.convert(item.get(kind, {}), Json), path)
            for kind in ("cluster", "user", "context")
            for item in msgspec.convert(config.get(f"{kind}s", []), list[Json])
            if "name" in item
        }
    except (OSError, yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise SetupError(f"cannot read the kubeconfig {path}: {' '.join(str(error).split())}") from None
    return str(config.get("current-context", "")), entries


def _without_nulls(value: Any) -> Any:
    """kubectl writes `null` for what is unset."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _with_absolute_paths(entry: Json, file: Path) -> Json:
    """A relative path in an entry starts from the folder of the file that has the entry."""
    folder = file.absolute().parent
    paths: Json = {key: str(folder / str(entry[key])) for key in _PATH_FIELDS if entry.get(key)}
    if isinstance(plugin := entry.get("exec"), dict) and os.sep in str(plugin.get("command")):
        paths["exec"] = plugin | {"command": str(folder / str(plugin["command"]))}
    return entry | paths
