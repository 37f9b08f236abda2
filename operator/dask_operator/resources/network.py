"""A DaskCluster's `spec.networkPolicy`. Its rules have the fields of Kubernetes' own, and the operator's flag too."""

import ipaddress
import re
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, field

from dask_autoscaler.settings import InvalidSetting, doc, read_choice
from dask_autoscaler.text import plain
from dask_operator.resources.common import CrdModel

_LABEL_VALUE = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_LABEL_VALUE}"
_PORT_NAME = r"(?=.{1,15}$)(?=.*[a-z])[a-z0-9]+(-[a-z0-9]+)*"
_LAST_PORT = 65535


class _RulePart(CrdModel, frozen=True, forbid_unknown_fields=True):
    """A misspelt field must not be skipped: a selector that has lost its fields selects everything."""


class Requirement(_RulePart, frozen=True):
    """An item of `matchExpressions`."""

    key: str
    operator: str
    values: tuple[str, ...] = ()


class Selector(_RulePart, frozen=True):
    """A label selector. An empty one selects everything."""

    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()

    def check_at(self, path: str) -> None:
        for key, value in self.match_labels.items():
            _check_label(f"{path}.matchLabels", key, [value])
        for index, requirement in enumerate(self.match_expressions):
            at, operator = f"{path}.matchExpressions[{index}]", requirement.operator
            read_choice(f"{at}.operator", operator, ["In", "NotIn", "Exists", "DoesNotExist"])
            if bool(requirement.values) != (operator in ("In", "NotIn")):
                raise InvalidSetting(f"{at}.values", f"{operator} takes {'none' if requirement.values else 'some'}")
            _check_label(at, requirement.key, requirement.values)


class IpBlock(_RulePart, frozen=True):
    """A range of addresses, less some parts of it."""

    cidr: str
    excluded: tuple[str, ...] = field(default=(), name="except")

    def check_at(self, path: str) -> None:
        whole = _read_cidr(f"{path}.cidr", self.cidr)
        for part in (_read_cidr(f"{path}.except", text) for text in self.excluded):
            if part.network_address not in whole or part.prefixlen <= whole.prefixlen:
                raise InvalidSetting(f"{path}.except", f"{part} is not a part of {whole}")


class Peer(_RulePart, frozen=True):
    """Pods, or addresses, from which connections are admitted."""

    namespace_selector: Selector | None = None
    pod_selector: Selector | None = None
    ip_block: IpBlock | None = None

    def check_at(self, path: str) -> None:
        selectors = {"namespaceSelector": self.namespace_selector, "podSelector": self.pod_selector}
        if any(selectors.values()) == bool(self.ip_block):
            raise InvalidSetting(path, "give either a namespaceSelector, which may have a podSelector, or an ipBlock")
        for name, part in (*selectors.items(), ("ipBlock", self.ip_block)):
            if part:
                part.check_at(f"{path}.{name}")


class Port(_RulePart, frozen=True):
    """A port by number or name, or a range of them. With no `port` it is all those of the protocol."""

    port: Annotated[int | str | None, Meta(extra_json_schema={"maxLength": 15})] = None
    end_port: int | None = None
    protocol: str = "TCP"

    def check_at(self, path: str) -> None:
        read_choice(f"{path}.protocol", self.protocol, ["TCP", "UDP", "SCTP"])
        port, end = self.port, self.end_port
        if isinstance(port, str) and not re.fullmatch(_PORT_NAME, port):
            fix = "write a number without quotes, or a name like http-dashboard"
            raise InvalidSetting(f"{path}.port", f"{plain(port, 40)!r} is not a port: {fix}")
        if isinstance(port, int) and not 1 <= port <= _LAST_PORT:
            raise InvalidSetting(f"{path}.port", f"{port} is out of range: give a number from 1 to {_LAST_PORT}")
        if end is not None and not (isinstance(port, int) and port <= end <= _LAST_PORT):
            raise InvalidSetting(f"{path}.endPort", f"give `port` as a number, and an end from there to {_LAST_PORT}")


class IngressRule(_RulePart, frozen=True):
    """Admits some peers to some ports."""

    peers: Annotated[
        tuple[Peer, ...], doc("Each has a `namespaceSelector`, with or without a `podSelector`, or an `ipBlock`.")
    ] = field(name="from")
    ports: Annotated[
        tuple[Port, ...], doc("Each has a `port`: a number, or a name such as `http-dashboard`. All ports if empty.")
    ] = ()


class NetworkPolicySpec(CrdModel, frozen=True):
    """A DaskCluster's `spec.networkPolicy`."""

    enabled: Annotated[
        bool | None,
        doc(
            "Whether the cluster is closed to other namespaces. If unset it is, unless it was already running "
            "with no policy, or has pods on the host network."
        ),
    ] = None
    ingress: Annotated[
        tuple[IngressRule, ...], doc("Who else is admitted, written as in a NetworkPolicy.", maxItems=100)
    ] = ()


def check_rules(path: str, rules: Sequence[IngressRule]) -> None:
    for index, rule in enumerate(rules):
        if not rule.peers:  # Kubernetes would admit everyone, which a template that came out empty does not mean
            raise InvalidSetting(f"{path}[{index}].from", "give a peer; `namespaceSelector: {}` is every namespace")
        for number, peer in enumerate(rule.peers):
            peer.check_at(f"{path}[{index}].from[{number}]")
        for number, port in enumerate(rule.ports):
            port.check_at(f"{path}[{index}].ports[{number}]")


def _check_label(path: str, key: str, values: Sequence[str]) -> None:
    if not re.fullmatch(_LABEL_KEY, key):
        raise InvalidSetting(path, f"{plain(key, 80)!r} is not a label's key")
    for value in values:
        if value and not re.fullmatch(_LABEL_VALUE, value):
            fix = "use at most 63 letters, digits, '-', '_' and '.'"
            raise InvalidSetting(path, f"{plain(value, 80)!r} is not a label's value: {fix}")


def _read_cidr(path: str, text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        if re.fullmatch(r"[0-9a-fA-F.:]+/[0-9]+", text):
            return ipaddress.ip_network(text)
        problem = f"{plain(text, 60)!r} is not a range of addresses"
    except ValueError as error:
        problem = plain(str(error), 200)
    raise InvalidSetting(path, f"{problem}: write it like 10.0.0.0/8, or 10.1.2.3/32 for one address")
