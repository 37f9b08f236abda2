"""The sizing and drain settings: as the DaskAutoscaler's fields and `adapt`'s flags declare them, and as parsed."""

import math
from enum import Enum
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from dask_autoscaler.kube.objects import Model
from dask_autoscaler.sizing.shape import ShapeOverride
from dask_autoscaler.text import plain
from dask_autoscaler.units import (
    BYTES_PATTERN,
    DURATION_PATTERN,
    LONGEST_DURATION,
    LONGEST_VALUE,
    parse_bytes,
    parse_duration,
)

LONGEST_AUTO_DELAY = 300.0
# With a quicker start than this, retiring a pod and the variation between starts cost more than the start itself.
_SHORTEST_STARTUP = 10.0
# Moving results off a pod and back keeps a user waiting, so a pod is kept for a hundred times as long as that takes.
_BYTES_PER_SECOND_KEPT = 1e6
_RESULTS_PER_SECOND_KEPT = 100
MOST_REPLICAS = 10_000
DEFAULT_MAXIMUM = 100

# Only the API server enforces these constraints. Decoding does not, so that the operator can still read an object
# that was stored under a looser schema, report the error in its status, and let it be deleted.
COUNT: dict[str, Any] = {"minimum": 0, "maximum": MOST_REPLICAS}
POSITIVE: dict[str, Any] = COUNT | {"minimum": 1}


class DrainPolicy(Struct, frozen=True):
    """How long a requested removal may wait, and whether it may go ahead when the scheduler cannot be reached."""

    timeout: float = 600.0
    lifo: bool = True
    # For each pod of a rollout, in place of `timeout`.
    rollout_timeout: float = math.inf


class Guess(Enum):
    """A point in the range of an estimate, from 0 at its low end to 1 at its high end."""

    LOW = 0.0
    LIKELY = 0.5
    HIGH = 1.0


class SizingProfile(NamedTuple):
    """What one value of `optimizeFor` means. The numbers are multiples of the time that a pod takes to start."""

    # Which duration to plan with, for tasks that have not been timed.
    guess: Guess
    # How long a new pod must be busy for to be added, and how long an idle pod is kept.
    least_busy: float
    keep_idle: float
    # How long tasks must have queued before pods are added for work that keeps coming.
    least_queuing: float


OPTIMIZE_FOR = {
    "Cost": SizingProfile(Guess.LOW, least_busy=2, keep_idle=0.5, least_queuing=2),
    "Balanced": SizingProfile(Guess.LIKELY, least_busy=0.75, keep_idle=1, least_queuing=1),
    "Speed": SizingProfile(Guess.HIGH, least_busy=0.2, keep_idle=2, least_queuing=0.5),
}


class SizingPolicy(Struct, frozen=True):
    """One autoscaler's settings. A duration that is None is derived from the start-up time and `profile`."""

    minimum: int
    maximum: int
    minimum_while_connected: int = 0
    profile: SizingProfile = OPTIMIZE_FOR["Balanced"]
    target_duration: float | None = None
    scale_down_delay: float | None = None
    data_scale_down_delay: float | None = None
    # The start-up time to assume until one has been measured.
    startup: float | None = None
    shuffle_wait: float = 300.0
    hold_for_clients: float = 1800.0
    max_step_up: int | None = None
    max_step_down: int | None = None
    shape: ShapeOverride = ShapeOverride()
    recommends_only: bool = False
    priority: int = 0
    # Bounds on the pods and the bytes of this group, together with the cluster's groups of equal or higher priority.
    cluster_maximum: float = math.inf
    cluster_memory: float = math.inf
    # 0 is never.
    provision_timeout: float = 180.0

    def within_bounds(self, pods: int) -> int:
        return min(max(pods, self.minimum), self.maximum)

    def least_busy(self, startup: float) -> float:
        """How long a pod must be busy to be worth paying for its start-up, and for its idle time at the end."""
        return self.profile.least_busy * (startup + max(startup, _SHORTEST_STARTUP)) / 2

    def delay(self, startup: float) -> float:
        """How long an idle pod is kept. Matching the start-up time bounds the cost of guessing wrong either way."""
        if self.scale_down_delay is not None:
            return self.scale_down_delay
        return min(self.profile.keep_idle * max(startup, _SHORTEST_STARTUP), LONGEST_AUTO_DELAY)

    def data_delay(self, startup: float, held_bytes: int, results: int) -> float:
        """How long an idle pod is kept if it holds this many bytes and results."""
        delay = self.delay(startup)
        if self.data_scale_down_delay is not None:
            return max(delay, self.data_scale_down_delay) if held_bytes or results else delay
        extra = self.profile.keep_idle * (held_bytes / _BYTES_PER_SECOND_KEPT + results / _RESULTS_PER_SECOND_KEPT)
        return max(delay, min(delay + extra // 1, LONGEST_AUTO_DELAY))


def int_or_pattern(maximum: int | None, pattern: str, advice: str, but_not: str = "") -> dict[str, Any]:
    """A CEL rule and not an OpenAPI `pattern`, because only a rule can give the user `advice` as its error message.

    A value that is already stored passes, so that its object can still be edited and get a status. The API server
    limits the cost of a CRD's rules, which grows with the length of their patterns, and a DaskJob is near that limit.
    """
    is_valid = f"self.matches(r'^({pattern})$')" + (f" && !self.matches(r'^({but_not})$')" if but_not else "")
    rule = f"type(self) == int || (oldSelf.hasValue() && oldSelf.value() == self) || ({is_valid})"
    validation = {"rule": rule, "message": advice, "optionalOldSelf": True}
    bounds = {"minimum": 0, "maxLength": LONGEST_VALUE} | ({"maximum": maximum} if maximum else {})
    return bounds | {"x-kubernetes-validations": [validation]}


DURATION = int_or_pattern(LONGEST_DURATION, DURATION_PATTERN, "write a duration like 90, 90s, 5m or 1h30m")
AUTO_DURATION = int_or_pattern(
    LONGEST_DURATION, f"auto|{DURATION_PATTERN}", "write auto, or a duration like 90, 90s, 5m or 1h30m"
)
# Dask's `--memory-limit` takes a fraction of the machine's memory, but here a number with no unit is bytes.
MEMORY = int_or_pattern(None, BYTES_PATTERN, "write a size like 4GB or 4Gi", but_not=r"0*\.0*[1-9][0-9]* *[bB]?")
FALLBACKS = ["LIFO", "Never"]
MODES = ["Auto", "Recommend"]


def doc(description: str, **schema: Any) -> Meta:
    """A field's description and extra schema keywords, for the CRDs, `--help` and the reference pages."""
    return Meta(description=description, extra_json_schema=schema)


class InvalidSetting(Exception):
    """A setting that cannot be used. `field` is its path, as the user wrote it."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem

    def under(self, path: str) -> "InvalidSetting":
        return InvalidSetting(f"{path}.{self.field}", self.problem)


def read_duration(field: str, value: str | int) -> float:
    try:
        return parse_duration(value)
    except ValueError as error:
        raise InvalidSetting(field, str(error)) from None


def read_bytes(field: str, value: str | int | None) -> int | None:
    try:
        return None if value is None else parse_bytes(value)
    except ValueError as error:
        raise InvalidSetting(field, str(error)) from None


def read_count(field: str, value: int, least: int = 0) -> int:
    if not least <= value <= MOST_REPLICAS:
        raise InvalidSetting(field, f"{value} is out of range: give a number from {least} to {MOST_REPLICAS}")
    return value


def read_choice(field: str, value: str, choices: list[str]) -> str:
    if value not in choices:
        raise InvalidSetting(field, f"{plain(value, 40)!r} is unknown: choose {' or '.join(choices)}")
    return value


class DrainSettings(Model, frozen=True, kw_only=True, omit_defaults=True):
    """The drain settings as the user wrote them. `drain_policy` parses them, and raises `InvalidSetting`."""

    drain_timeout: Annotated[
        int | str | None,
        doc(
            "How long a scale-down, or each pod of a rollout, waits for tasks, shuffles and results. If unset, a "
            "scale-down waits 10m, and a rollout has no deadline.",
            **DURATION,
        ),
    ] = None
    fallback: Annotated[
        str | None,
        doc(
            "What a removal with a deadline does once the scheduler has been unusable for 30s: `LIFO` (if unset) "
            "removes the newest pods, `Never` waits.",
            enum=FALLBACKS,
        ),
    ] = None

    def drain_policy(self, base: DrainPolicy | None = None) -> DrainPolicy:
        """These settings, with those of `base` for any that are unset."""
        base = base or DrainPolicy()
        timeout = None if self.drain_timeout is None else read_duration("drainTimeout", self.drain_timeout)
        fallback = self.fallback
        return DrainPolicy(
            timeout=base.timeout if timeout is None else timeout,
            rollout_timeout=base.rollout_timeout if timeout is None else timeout,
            lifo=base.lifo if fallback is None else read_choice("fallback", fallback, FALLBACKS) == "LIFO",
        )


class AutoscalerSettings(DrainSettings, frozen=True, kw_only=True):
    """The autoscaler's settings as the user wrote them. `sizing_policy` parses them, and raises `InvalidSetting`."""

    minimum: Annotated[int, doc("The fewest pods.", default=0, **COUNT)] = 0
    maximum: Annotated[
        int | None, doc("The most pods, up to 10,000. If unset: 100, or `minimum` if that is more.", minimum=0)
    ] = None
    minimum_while_connected: Annotated[int, doc("The fewest pods while a client is connected.", **COUNT)] = 0
    optimize_for: Annotated[
        str, doc("How readily pods are added, and how long idle ones are kept.", enum=[*OPTIMIZE_FOR])
    ] = "Balanced"
    target_duration: Annotated[
        int | str,
        doc(
            "Add pods until the remaining work would take this long. `auto` adds a pod if it would be busy for most "
            "of the time that it takes to start.",
            **AUTO_DURATION | {"minimum": 1},
        ),
    ] = "auto"
    scale_down_delay: Annotated[
        int | str,
        doc(
            "How long a pod must be unneeded before it is removed. `auto` is about its start-up time, from 10s to 5m.",
            **AUTO_DURATION,
        ),
    ] = "auto"
    data_scale_down_delay: Annotated[
        int | str,
        doc(
            "The scale-down delay of a pod that holds results. `auto` adds a second for each MB, up to 5m in all.",
            **AUTO_DURATION,
        ),
    ] = "auto"
    startup_time: Annotated[
        int | str | None, doc("How long a pod takes to start and join. Used until that has been measured.", **DURATION)
    ] = None
    provision_timeout: Annotated[
        int | str,
        doc("How long a pod may wait for a node before its work passes to another group. 0 is never.", **DURATION),
    ] = "3m"
    shuffle_wait: Annotated[
        int | str, doc("The longest that a P2P shuffle waits for pods that are starting. 0 disables it.", **DURATION)
    ] = "5m"
    hold_for_clients: Annotated[
        int | str,
        doc(
            "The longest that a `scatter` waits for a pod, and that pods are kept for joblib, `wait_for_workers` or "
            "results that a client has located. 0 disables all of these.",
            **DURATION,
        ),
    ] = "30m"
    max_step_up: Annotated[int | None, doc("The most pods added in 5s. No cap if unset.", **POSITIVE)] = None
    max_step_down: Annotated[int | None, doc("The most pods removed in 5s. No cap if unset.", **POSITIVE)] = None
    mode: Annotated[str, doc("`Recommend` reports decisions and changes nothing.", enum=MODES)] = "Auto"
    worker_processes: Annotated[
        int | None, doc("Worker processes in a pod. Overrides the detected number.", **POSITIVE)
    ] = None
    worker_threads: Annotated[
        int | None, doc("Threads in each worker process. Overrides the detected number.", **POSITIVE)
    ] = None
    worker_memory: Annotated[
        int | str | None, doc("Memory of each worker process, such as `4GB`. Overrides the detected limit.", **MEMORY)
    ] = None
    worker_resources: Annotated[
        dict[str, Annotated[float, Meta(extra_json_schema={"minimum": 0})]] | None,
        doc("Dask resources of each worker process. Overrides the detected ones.", maxProperties=1000),
    ] = None

    @property
    def recommends_only(self) -> bool:
        return self.mode == "Recommend"

    def sizing_policy(self) -> SizingPolicy:
        """Checks every setting, the drain settings too, so that no caller can accept what another would refuse."""
        self.drain_policy()
        read_choice("mode", self.mode, MODES)
        minimum = read_count("minimum", self.minimum)
        maximum = max(DEFAULT_MAXIMUM, minimum) if self.maximum is None else min(self.maximum, MOST_REPLICAS)
        read_count("maximum", maximum)
        if minimum > maximum:
            raise InvalidSetting("minimum", f"{minimum} is above the maximum of {maximum}: change one of them")
        target_duration = _automatic_duration("targetDuration", self.target_duration)
        if target_duration is not None and target_duration < 0.001:
            raise InvalidSetting("targetDuration", "it must be at least 1ms")
        return SizingPolicy(
            minimum=minimum,
            maximum=maximum,
            minimum_while_connected=read_count("minimumWhileConnected", self.minimum_while_connected),
            profile=OPTIMIZE_FOR[read_choice("optimizeFor", self.optimize_for, [*OPTIMIZE_FOR])],
            target_duration=target_duration,
            scale_down_delay=_automatic_duration("scaleDownDelay", self.scale_down_delay),
            data_scale_down_delay=_automatic_duration("dataScaleDownDelay", self.data_scale_down_delay),
            startup=None if self.startup_time is None else read_duration("startupTime", self.startup_time),
            shuffle_wait=read_duration("shuffleWait", self.shuffle_wait),
            hold_for_clients=read_duration("holdForClients", self.hold_for_clients),
            provision_timeout=read_duration("provisionTimeout", self.provision_timeout),
            max_step_up=_optional_count("maxStepUp", self.max_step_up),
            max_step_down=_optional_count("maxStepDown", self.max_step_down),
            shape=self._shape_override(),
            recommends_only=self.recommends_only,
        )

    def _shape_override(self) -> ShapeOverride:
        if not all(0 <= amount < math.inf for amount in (self.worker_resources or {}).values()):
            raise InvalidSetting("workerResources", "each amount must be a number from 0 up")
        return ShapeOverride(
            processes=_optional_count("workerProcesses", self.worker_processes),
            threads=_optional_count("workerThreads", self.worker_threads),
            memory=read_bytes("workerMemory", self.worker_memory),
            resources=self.worker_resources,
        )


def _automatic_duration(field: str, value: str | int) -> float | None:
    return None if value == "auto" else read_duration(field, value)


def _optional_count(field: str, value: int | None) -> int | None:
    return None if value is None else read_count(field, value, least=1)
