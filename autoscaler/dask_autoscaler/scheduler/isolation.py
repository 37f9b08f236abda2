"""Workers that died, and the tasks that are isolated because of that: what the probe reports, and what it is told.

An isolated task runs alone on a worker, in a pod of at least some size. Sizes are bytes of the worker's container.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

# These values are decoded straight from a scheduler's replies, so they carry their own limits.
_Name = Annotated[str, Meta(max_length=1000)]
_Count = Annotated[int, Meta(ge=0, le=2**62)]


class Killer(StrEnum):
    """What ended a worker's process."""

    NANNY = "nanny"
    KERNEL = "kernel"
    # The kubelet evicted the pod, because its node was short of memory.
    KUBELET = "kubelet"
    # Something that has nothing to do with memory.
    OTHER = "other"
    UNKNOWN = "unknown"


class PluginFailure(NamedTuple):
    """Why a worker could not start. Dask does not say which plugin it was, so these are all that users registered."""

    plugins: Annotated[tuple[_Name, ...], Meta(max_length=100)]
    error: _Name
    # One of them has been unregistered or replaced since.
    is_withdrawn: bool


class Death(Struct, frozen=True):
    """A worker that the scheduler had not asked to leave."""

    address: _Name
    name: _Name
    time: Annotated[float, Meta(ge=0, le=1e12)]
    # It closed in good order, as it does on SIGTERM or at the end of its `--lifetime`.
    closed: bool = False
    # As far as the worker's nanny knows.
    killer: Killer = Killer.UNKNOWN
    memory_limit: _Count = 0
    # As the nanny saw it if that killed the worker, and otherwise at the last heartbeat.
    process_bytes: _Count = 0
    running: _Count = 0
    functions: Annotated[tuple[_Name, ...], Meta(max_length=100)] = ()
    # The results that went with it, if the scheduler says, and those that outlived it because we had copied them.
    lost_results: _Count | None = None
    saved_results: _Count = 0
    # One of its tasks was also running when an earlier worker died.
    repeated: bool = False
    # Tells apart the deaths at one address, as with a fixed `--worker-port`.
    number: _Count = 0
    plugin_failure: PluginFailure | None = None


class Need(NamedTuple):
    """Where an isolated task may run, and the group that provides such pods."""

    group: _Name
    memory: _Count


class Hold(Struct, frozen=True):
    """A dead worker's tasks, which wait for a verdict. The details are those of the first suspect."""

    task: _Name
    # How many tasks were running. It is 1 if the worker had been reserved for a task.
    suspects: _Count
    input_bytes: _Count = 0
    # The task had the worker to itself, because it had been running at an earlier death.
    was_retry: bool = False
    # The task had the worker to itself, for its own sake or its kind's.
    was_isolated: bool = False
    # The only suspect is restricted to particular workers, so it cannot move to a larger pod.
    is_pinned: bool = False
    like_tasks_finished: bool = False
    # How many similar tasks have been found to need more memory than the rest.
    other_outliers: _Count = 0


class Kind(Struct, frozen=True, array_like=True):
    """The tasks of one function, all of which are isolated."""

    name: _Name
    group: _Name
    memory: _Count
    # Rises with each death and each change of `memory`.
    revision: _Count = 0
    # How often its tasks have been moved back to less memory.
    eased: _Count = 0
    # What a worker takes with no task, and what each of the tasks since the last revision added to that.
    idle_bytes: _Count = 0
    uses: Annotated[tuple[_Count, ...], Meta(max_length=100)] = ()
    # Only an earlier run says that its tasks need this much.
    is_remembered: bool = False


class Failure(NamedTuple):
    """A task that the probe has failed, because it needs more than its group's ceiling."""

    number: _Count
    group: _Name
    task: _Name
    memory: _Count


class IsolationReport(Struct, frozen=True):
    """The probe's reply to the groups' orders."""

    # By the dead worker's address.
    holds: Annotated[dict[_Name, Hold], Meta(max_length=50_000)] = {}
    kinds: Annotated[tuple[Kind, ...], Meta(max_length=1000)] = ()
    # By kind: the pod that the largest inputs of its tasks have called for, where an ordinary one could not hold them.
    large_inputs: Annotated[dict[_Name, Need], Meta(max_length=1000)] = {}
    failures: Annotated[tuple[Failure, ...], Meta(max_length=100)] = ()
    # The groups whose orders are in force.
    groups: Annotated[tuple[_Name, ...], Meta(max_length=1000)] = ()
    # Whether the probe has a hand in placing tasks. If so, the load shows what they need.
    is_active: bool = False
    # Why tasks cannot be isolated on this scheduler, if that is so.
    unsupported: str = ""


class Verdict(NamedTuple):
    """The size that a death's suspects need, and that similar tasks get. 0 if the death was not for lack of memory."""

    task_memory: int = 0
    kind_memory: int = 0


class Orders(Struct, frozen=True):
    """What one group tells the probe. They lapse unless they are repeated, and the tasks then go back to Dask."""

    group: str
    # The largest pod that the group can provide: without `maxMemory`, an ordinary one. With 0 it isolates no task, but
    # its workers may run those of others.
    ceiling: int = 0
    # By address: the size of the pod of each worker that may run isolated tasks.
    workers: Mapping[str, int] = {}
    verdicts: Mapping[str, Verdict] = {}
    # By kind: the revision that was judged, and the smaller size to use from now on. With 0 its tasks share workers.
    eased: Mapping[str, tuple[int, int]] = {}
    # By kind: the size to begin with. It applies only to a kind of which this scheduler knows nothing yet.
    remembered: Mapping[str, int] = {}
    # The size of an ordinary pod, and the Dask resources of each worker if they are known.
    ordinary: int = 0
    resources: Mapping[str, float] | None = None
    # The needs, in bytes, for which the group has been unable to start any task. They pass to other pods.
    stalled: tuple[int, ...] = ()
