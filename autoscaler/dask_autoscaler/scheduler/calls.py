"""What is asked of a scheduler and its probe, and what comes of it."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from dask_autoscaler.kube.objects import Json
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.scheduler.isolation import Orders
from dask_autoscaler.scheduler.load import Outlook, ShuffleVerdict
from dask_autoscaler.scheduler.snapshot import Transport
from dask_autoscaler.text import plain

_PREFIX = "dask-autoscaler: "


class MessageLevel(StrEnum):
    """The values of `clientMessages`."""

    PROBLEMS = "Problems"
    ALL = "All"
    NONE = "None"


class ClientMessage(Struct, frozen=True):
    """Each client gets the `line` once for each `topic`, when that has stood for `after` seconds."""

    topic: str
    line: str
    after: float = 0.0
    # The line for when the topic no longer stands. Without one it is news, which a client that connects later misses.
    cleared: str = ""
    # A client that has had this line does not get it again when the topic returns.
    once: bool = False

    @classmethod
    def of(cls, topic: str, message: str, after: float = 0.0, cleared: str = "") -> "ClientMessage":
        return cls(topic, _PREFIX + plain(message, 700), after, cleared and _PREFIX + plain(cleared, 300))


class MessageSet(Struct, frozen=True):
    """All that one speaker has to say now. A group's `status` has the fields that docs/reference/clients.md lists."""

    speaker: str
    notices: Sequence[ClientMessage] = ()
    status: Json | None = None
    outlook: Outlook | None = None


class Action(StrEnum):
    """What a call does to workers."""

    # Copy their results elsewhere and give them no new task. A cordon cannot be undone.
    CORDON = "cordon"
    RETIRE = "retire"
    # Retire `count` workers of the scheduler's own choosing.
    CHOOSE = "choose"
    # Drop them whatever they hold, so that the scheduler counts the loss and their preStop hooks do not wait.
    FORCE_RETIRE = "force-retire"


class Call(Struct, frozen=True):
    """A call can take minutes, so it runs in the background of the reconciles. Repeating one is safe."""

    action: Action
    # For `CHOOSE`, every pod that the scheduler has a worker in.
    pods: tuple[WorkerPod, ...]
    count: int = 0
    # The workers to copy the results to first. If empty, the scheduler chooses.
    recipients: tuple[str, ...] = ()
    # The workers that were silent when the call began. A copy on one of them does not make a result safe.
    silent: tuple[str, ...] = ()
    # The workers that are to be retired even though they hold results that cannot be copied.
    abandoned: tuple[str, ...] = ()

    @property
    def addresses(self) -> list[str]:
        return [address for pod in self.pods for address in pod.addresses]


class Reply(Struct, frozen=True):
    """How a call ended."""

    call: Call
    # The workers that the scheduler did not refuse, or None if it neither accepted nor refused any.
    accepted: frozenset[str] | None = None
    transport: Transport = Transport.RPC
    # Why the scheduler could not be used. Empty where the scheduler was only slow, or has been replaced.
    error: str = ""
    # Workers that were left uncordoned, because a shuffle or a seceded task began while their results were copied.
    protected: frozenset[str] = frozenset()
    # The scheduler's error reply to a cordon, and why results could not be copied to the call's `recipients`.
    cordon_error: str = ""
    copy_error: str = ""


class Site(NamedTuple):
    """Where a worker runs, and whether its results may have backups."""

    pod: str
    node: str
    is_preemptible: bool = False
    has_backups: bool = True


class ProbeConfig(Struct, frozen=True):
    """What a cluster's planner wants from its scheduler, beyond the usual snapshots."""

    load: bool = False
    # For Dask's own `adaptive_target`, where that has to stand in for the probe.
    target_duration: float = 5.0
    # None where no shuffle has to wait for a verdict.
    verdict: ShuffleVerdict | None = None
    # Whether the probe should move waiting tasks to free workers, and the workers that it must give none.
    steals: bool = False
    spared: tuple[str, ...] = ()
    # Until this time, workers are about to join, so snapshots are taken more often.
    arrivals_until: float = 0.0
    # The rest is sent to the probe with each snapshot.
    # The evicted workers that we are draining. Their preStop hooks are told so, and leave the drain to us.
    draining: tuple[str, ...] = ()
    # The workers whose results must be copied away at once.
    going: tuple[str, ...] = ()
    # By address. The probe assumes nothing of a worker that no group lists.
    sites: Mapping[str, Site] = {}
    # At most one for each group.
    orders: tuple[Orders, ...] = ()

    @property
    def awaits_deaths(self) -> bool:
        """Whether a worker's tasks would wait for our verdict if it died."""
        return any(orders.ceiling and orders.workers for orders in self.orders)

    @property
    def urgent(self) -> object:
        """The parts whose change should reach the probe at once."""
        return self.going, self.sites, self.orders
