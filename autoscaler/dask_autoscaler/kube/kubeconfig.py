"""Reads and merges kubeconfig files by kubectl's rules."""

import base64
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct, field

from dask_autoscaler.model.objects import Json, Model
from dask_autoscaler.model.text import some_of
from dask_autoscaler.runtime.errors import SetupError

_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class _Entry(Struct, frozen=True, kw_only=True, rename="kebab"):
    """Unknown fields are skipped."""


class ClusterEntry(_Entry, frozen=True):
    """A kubeconfig's `cluster`."""

    server: str
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None
    extensions: tuple[Json, ...] = ()


class ExecEntry(Model, frozen=True):
    """A user's `exec`."""

    api_version: str
    command: str
    args: tuple[str, ...] = ()
    env: tuple[dict[str, str], ...] = ()
    install_hint: str = ""
    interactive_mode: str = "IfAvailable"
    provide_cluster_info: bool = False


class UserEntry(_Entry, frozen=True):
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


class _ContextEntry(_Entry, frozen=True):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class Selection(Struct, frozen=True):
    """One context, with what it refers to."""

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
        return [path for each in listed if each and (path := Path(each).expanduser()).exists()]


def select(source: Source) -> Selection | None:
    """The first file to define a name or the current context wins. None where no context names a cluster."""
    sections: dict[str, dict[str, Json]] = {"cluster": {}, "user": {}, "context": {}}
    name = source.context or ""
    for path in source.files:
        current, entries = _read(path)
        name = name or current
        for kind, found in entries.items():
            sections[kind] = found | sections[kind]

    def entry(kind: str, name: str, shape: Any) -> Any:
        if name not in sections[kind]:
            known = some_of(sorted(sections[kind]), 10) or "none"
            raise SetupError(f"the kubeconfig has no {kind} {name!r}: it has {known}")
        try:
            return msgspec.convert(sections[kind][name], shape)
        except msgspec.ValidationError as error:
            raise SetupError(f"{kind} {name!r} of the kubeconfig is not valid: {error}") from None

    if not name and len(sections["context"]) > 1:
        choices = some_of(sorted(sections["context"]), 10)
        raise SetupError(f"the kubeconfig has no current-context: give --context, one of {choices}")
    name = name or next(iter(sections["context"]), "")
    if not name or not (context := entry("context", name, _ContextEntry)).cluster:
        return None
    user = entry("user", context.user, UserEntry) if context.user else UserEntry()
    return Selection(name, context.namespace or "default", entry("cluster", context.cluster, ClusterEntry), user)


def pem(data: str, path: str) -> bytes:
    """A certificate or a key, from its `-data` field or else from its file."""
    if data:
        return data.encode() if "-----" in data else base64.b64decode(data)
    return Path(path).read_bytes() if path else b""


def _read(path: Path) -> tuple[str, dict[str, dict[str, Json]]]:
    try:
        config = msgspec.convert(_without_blanks(yaml.safe_load(path.read_bytes()) or {}), Json)
        lists = {
            kind: msgspec.convert(config.get(f"{kind}s", []), list[Json]) for kind in ("cluster", "user", "context")
        }
        return str(config.get("current-context", "")), {
            kind: {
                str(each["name"]): _anchored(msgspec.convert(each.get(kind, {}), Json), path.absolute().parent)
                for each in listed
                if "name" in each
            }
            for kind, listed in lists.items()
        }
    except (OSError, yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise SetupError(f"cannot read the kubeconfig {path}: {' '.join(str(error).split())}") from None


def _without_blanks(value: Any) -> Any:
    """kubectl writes `null` for what is unset."""
    if isinstance(value, dict):
        return {key: _without_blanks(each) for key, each in value.items() if each is not None}
    return [_without_blanks(each) for each in value] if isinstance(value, list) else value


def _anchored(entry: Json, folder: Path) -> Json:
    """A relative path is relative to the file that gives it."""
    paths: Json = {key: str(folder / str(entry[key])) for key in _PATHS if entry.get(key)}
    if isinstance(plugin := entry.get("exec"), dict) and os.sep in str(plugin.get("command")):
        paths["exec"] = plugin | {"command": str(folder / str(plugin["command"]))}
    return entry | paths
