"""The memory step: (state, inputs, now) -> (state, plan).

Each death is diagnosed, and gets a verdict on the memory that its tasks need. Larger pods are sized to those needs.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dask_autoscaler import events
from dask_autoscaler.events import Event
from dask_autoscaler.memory.deaths import Diagnosis, death_event
from dask_autoscaler.memory.inputs import MemoryInputs
from dask_autoscaler.memory.inquest import Inquests
from dask_autoscaler.memory.provision import Provision, ProvisionState, provide
from dask_autoscaler.memory.sizes import pod_sizes
from dask_autoscaler.memory.verdicts import ease, judge
from dask_autoscaler.model.memory import Failure, IsolationReport, Kind, MemoryPolicy, Orders, Verdict
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.text import format_duration, format_memory

DEATH_SHOWN_FOR = 600.0
_LOWER_THREADS = "raise the workers' memory limit, or give them fewer threads"


class Shortage(Struct, frozen=True):
    """No pod of `size` came in time. Until this is forgotten, tasks that need one fail without waiting again."""

    size: int
    until: float
    why: str


class MemoryState(Struct, frozen=True):
    """What tasks need is kept in the probe, so losing this costs only some waiting."""

    inquests: Inquests = Inquests()
    provision: ProvisionState = ProvisionState()
    shortage: Shortage | None = None
    # The dead workers whose verdicts have been announced, and the probe's failures as last seen.
    judged: frozenset[str] = frozenset()
    failures: Sequence[Failure] | None = None
    # The Events about tasks with large inputs that have been sent.
    told_of_inputs: frozenset[Event] = frozenset()
    # By pod name: until when its latest death is shown, and what is said of it.
    deaths: Mapping[str, tuple[float, Problem]] = {}


class MemoryPlan(Struct, frozen=True):
    """What to tell the probe, what to do about larger pods, and what to report."""

    orders: Orders | None = None
    provision: Provision = Provision()
    events: Sequence[Event] = ()
    # The deaths that `events` report.
    deaths: Sequence[Diagnosis] = ()
    # Why `maxMemory` has no effect, if it is set and has none.
    problem: Problem | None = None
    review_at: float = math.inf


def manage_memory(state: MemoryState, inputs: MemoryInputs, now: float) -> tuple[MemoryState, MemoryPlan]:
    policy, snapshot = inputs.policy, inputs.scheduler.snapshot
    report = (snapshot and snapshot.isolation) or IsolationReport()
    sizes, problem = pod_sizes(inputs.fleet.pod_spec, policy.max_memory)
    if inputs.sizing and not inputs.sizing.policy.maximum:
        sizes = ()  # no pod will come, so no task may wait for one
    if sizes and report.unsupported:
        problem = Problem("ProbeUnavailable", f"maxMemory has no effect for now: {report.unsupported}")
    shortage = _shortage(state, inputs, policy.pending_timeout, now)
    sizes = tuple(size for size in sizes if not shortage or size < shortage.size or size == sizes[0])

    remedy = _remedy(inputs, sizes, problem)
    state, deaths = _note_deaths(replace(state, shortage=shortage), inputs, remedy, now)
    diagnoses = {address: each for address, each in state.inquests.diagnoses.items() if address in report.holds}
    verdicts = {address: _verdict(each, report, inputs, sizes) for address, each in diagnoses.items()}
    raises = _raises({each: verdicts[each] for each in verdicts.keys() - state.judged}, diagnoses, report, sizes)
    for_inputs = [each for each in _raises_for_inputs(inputs.group, report, sizes) if each not in state.told_of_inputs]
    failures = [each for each in report.failures if state.failures is not None and each not in state.failures]
    warnings = [_failure_event(each, policy, shortage) for each in failures if each.group == inputs.group]

    provision_state, provision = provide(state.provision, inputs, sizes, now)
    seen = report.failures if snapshot and snapshot.isolation else state.failures
    state = replace(state, provision=provision_state, judged=frozenset(verdicts), failures=seen)
    state = replace(state, told_of_inputs=state.told_of_inputs.union(for_inputs) if sizes else frozenset())
    review_at = min(
        state.inquests.review_at,
        provision.review_at,
        shortage.until if shortage else math.inf,
        *(each.deadline for each in provision_state.awaited.values()),
    )
    orders = _orders(inputs, report, sizes, verdicts, provision)
    news = [*(death_event(each, remedy) for each in deaths), *raises, *for_inputs, *warnings]
    return state, MemoryPlan(orders, provision, news, deaths, problem, review_at)


def _shortage(state: MemoryState, inputs: MemoryInputs, timeout: float, now: float) -> Shortage | None:
    overdue = [size for size, each in state.provision.awaited.items() if now >= each.deadline]
    if not overdue:
        return state.shortage if state.shortage and now < state.shortage.until else None
    cause = next((pod.problem for pod in inputs.larger_pods if pod.memory == min(overdue) and pod.problem), None)
    why = f"no pod with {format_memory(min(overdue))} came within the pendingTimeout of {format_duration(timeout)}"
    return Shortage(min(overdue), now + timeout, f"{why} ({cause.message})" if cause else why)


def _remedy(inputs: MemoryInputs, sizes: Sequence[int], problem: Problem | None) -> str:
    if inputs.fleet.memory is None:
        return f"To prevent this, {_LOWER_THREADS}"
    if problem:
        return problem.message
    if sizes:
        return "As maxMemory is set, such tasks are tried again one at a time, and on larger pods if need be"
    return f"Set spec.worker.maxMemory to have such tasks tried again alone and on larger pods; or {_LOWER_THREADS}"


def _note_deaths(
    state: MemoryState, inputs: MemoryInputs, remedy: str, now: float
) -> tuple[MemoryState, list[Diagnosis]]:
    shown = {pod: each for pod, each in state.deaths.items() if now < each[0]}
    if (snapshot := inputs.scheduler.snapshot) is None:
        return replace(state, deaths=shown, inquests=replace(state.inquests, review_at=math.inf)), []
    inquests, diagnoses = state.inquests.after_seeing(snapshot, inputs.pods, inputs.fleet, now)
    deaths = list(filter(_is_worth_reporting, diagnoses))
    for diagnosis in (each for each in deaths if not each.vanished):
        event = death_event(diagnosis, remedy)
        shown[diagnosis.pod.name] = now + DEATH_SHOWN_FOR, Problem(event.reason, event.message, blocks_growth=False)
    return replace(state, inquests=inquests, deaths=shown), deaths


def _is_worth_reporting(diagnosis: Diagnosis) -> bool:
    """A drain reports the end of its own pod. A worker that closed itself is news only if its pod was evicted."""
    return diagnosis.pod.staying and (not diagnosis.death.closed or bool(diagnosis.detail))


def _verdict(diagnosis: Diagnosis, report: IsolationReport, inputs: MemoryInputs, sizes: Sequence[int]) -> Verdict:
    hold = report.holds[diagnosis.death.address]
    if not diagnosis.exceeded_limit:
        return Verdict()
    if not sizes:  # another group may have isolated the task, and can then give it more than this group's pod had
        return Verdict(inputs.ordinary_size + 1) if hold.was_isolated and not hold.is_pinned else Verdict()
    size = diagnosis.pod.memory or sizes[0]
    if diagnosis.presumed and hold.suspects == 1 and size >= sizes[-1]:
        return Verdict()  # there is no more room to give, and a guess must not fail a task sooner than Dask would
    return judge(hold, diagnosis.death, size, sizes)


def _raises(
    verdicts: Mapping[str, Verdict], diagnoses: Mapping[str, Diagnosis], report: IsolationReport, sizes: Sequence[int]
) -> Iterator[Event]:
    for address, (memory, of_like_tasks) in verdicts.items():
        if memory not in sizes:
            continue
        hold, before = report.holds[address], diagnoses[address].pod.memory or sizes[0]
        if hold.is_pinned:
            yield events.pinned_task_out_of_memory(hold.task, before)
        elif memory > before:
            yield events.memory_raised(hold.task, before, memory, for_similar_tasks=of_like_tasks == memory)


def _raises_for_inputs(group: str, report: IsolationReport, sizes: Sequence[int]) -> Iterator[Event]:
    for kind, need in report.large_inputs.items():
        if need.group == group and (size := next((each for each in sizes if each >= need.memory), None)):
            yield events.memory_raised_for_inputs(kind, size)


def _failure_event(failure: Failure, policy: MemoryPolicy, shortage: Shortage | None) -> Event:
    if shortage:
        return events.larger_pod_did_not_come(failure.task, shortage.why)
    return events.task_exceeds_max_memory(failure.task, policy.max_memory)


def _orders(
    inputs: MemoryInputs,
    report: IsolationReport,
    sizes: Sequence[int],
    verdicts: Mapping[str, Verdict],
    provision: Provision,
) -> Orders | None:
    if not (sizes or report.groups):
        return None
    staying = (pod for pod in inputs.pods if pod.staying)
    workers = {address: pod.memory or inputs.ordinary_size for pod in staying for address in pod.addresses}
    if not sizes:  # another group has `maxMemory`, or this one had until now
        return Orders(inputs.group, workers=workers, verdicts=verdicts)

    def smaller_size(kind: Kind) -> int | None:
        holds_up_tasks = kind.is_remembered and kind.memory in provision.stalled_hints
        return 0 if holds_up_tasks else ease(kind, inputs.shape, sizes)

    smaller = ((kind, smaller_size(kind)) for kind in report.kinds if kind.group == inputs.group)
    return Orders(
        inputs.group,
        ceiling=sizes[-1],
        workers=workers,
        verdicts=verdicts,
        eased={kind.name: (kind.revision, size) for kind, size in smaller if size is not None},
        remembered={kind: min(memory, sizes[-1]) for kind, memory in inputs.remembered.items()},
        ordinary=sizes[0],
        resources=None if inputs.shape.may_have_more_resources else inputs.shape.resources,
        stalled=provision.stalled,
    )
