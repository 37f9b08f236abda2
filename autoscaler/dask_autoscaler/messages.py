"""Words a group's problems for someone who has a Dask client and no kubectl: what holds up the work, and what to do."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from dask_autoscaler.drain.state_machine import UNTRANSFERABLE
from dask_autoscaler.events import Event, Resize
from dask_autoscaler.kube.objects import Json
from dask_autoscaler.plan import Report
from dask_autoscaler.probe.contract import JOBLIB_THREADS, Advice
from dask_autoscaler.problems import GATED, PLUGIN_FAILED, QUOTA_EXCEEDED, UNSCHEDULABLE, Problem
from dask_autoscaler.scheduler.calls import ClientMessage, MessageLevel, MessageSet
from dask_autoscaler.sizing.decision import Decision
from dask_autoscaler.sizing.limits import TOO_MANY_REPLICAS
from dask_autoscaler.text import count, format_duration, plain, some_of

# News is repeated for this long, so that a poll is sure to carry it. Similar news within that time is not told again.
_NEWS_LASTS = 60.0
_MOST_NEWS = 10
# Long enough for a worker to restart, or for its memory to settle.
_BACKUP_EXPECTED_WITHIN = 10.0


class ClientNotifier:
    """Turns each of a group's reports into all that its scheduler's clients should know now."""

    def __init__(self, speaker: str) -> None:
        self._speaker = speaker
        # By topic, with the time until which each is repeated.
        self._news: dict[str, tuple[ClientMessage, float]] = {}

    def message_set(self, report: Report, level: MessageLevel) -> MessageSet:
        fresh = [_news_of_event(event) for event in report.news.events if event.tells_clients]
        if level is MessageLevel.ALL:
            fresh += (_news_of_resize(report.pool.name, resize, report.startup) for resize in report.news.resizes)
        known = self._news | {notice.topic: (notice, report.time + _NEWS_LASTS) for notice in fresh}
        current = [(topic, (notice, until)) for topic, (notice, until) in known.items() if report.time < until]
        self._news = dict(current[-_MOST_NEWS:])
        news = (notice for notice, _ in self._news.values())
        notices = [*_standing_notices(report), *_lack_of_backups(report), *news]
        if level is MessageLevel.NONE:
            return MessageSet(self._speaker, [], _status_of(report), report.outlook)
        advice = {occasion: ClientMessage.of(occasion, line).line for occasion, line in _advice_of(report).items()}
        return MessageSet(self._speaker, notices, _status_of(report), replace(report.outlook, advice=advice))


class _Wording(NamedTuple):
    """For one kind of problem. `normal` is for how many seconds it can last in a healthy cluster."""

    topic: str
    normal: float
    what: str
    remedy: str
    cleared: str


_NO_NODE = _Wording(
    "node",
    30,
    "no node can take the worker pods of {group}",
    "If no node is on its way, request less for each pod, or ask for more nodes",
    "no worker pod of {group} is waiting for a node any more",
)
_QUOTA = _Wording(
    "quota",
    10,
    "a quota holds back the worker pods of {group}",
    "Delete clusters that are not in use, or ask for a higher ResourceQuota",
    "the quota no longer holds back {group}",
)
_ADMISSION = _Wording(
    "admission",
    30,
    "the worker pods of {group} are in a queue",
    "They start once the queue admits them",
    "no worker pod of {group} is waiting for admission any more",
)
_FAILING = _Wording(
    "failing",
    15,
    "worker pods of {group} fail to start",
    "Check the image and the command in the worker spec",
    "no worker pod of {group} is failing any more",
)
_PLUGIN = _Wording(
    "plugin",
    0,
    "new workers of {group} cannot start",
    "Put what it imports in the workers' image, or call client.unregister_worker_plugin with its name",
    "no plugin keeps the workers of {group} from starting any more",
)
_CANCELLED = _Wording(
    "cancelled",
    0,
    "tasks wait behind cancelled ones in {group}",
    "Dask cannot stop a task that has begun, but client.restart_workers with that address ends it",
    "no task of {group} waits behind a cancelled one any more",
)
_SILENT = _Wording(
    "silent",
    120,
    "a worker of {group} does not answer",
    "If it is hung, Dask drops it after worker-ttl, and runs its tasks again",
    "all the workers of {group} answer again",
)
_AT_MAXIMUM = _Wording(
    "maximum",
    60,
    "tasks are queuing, and {group} cannot grow",
    "A higher maximum would finish them sooner",
    "the maximum of {group} no longer holds up the work",
)
_IDLE_PODS = _Wording("idle", 10, "work is not reaching the pods of {group}", "", "the pods of {group} get work again")
_KEPT_BY_RESULT = _Wording(
    "untransferable",
    0,
    "a pod of {group} should go, but one of its results cannot move",
    "Release that future when you are done with it",
    "the result that could not move no longer keeps a pod of {group}",
)
_NO_BACKUP = _Wording(
    "no-backup",
    5,
    "a result on a pod of {group} cannot be backed up",
    "It is lost if that pod goes",
    "the results of {group} that could not be copied no longer need a backup",
)
# These two concern the whole cluster, so several groups that notice them make one line.
_UNRUNNABLE = _Wording(
    "",
    15,
    "some tasks cannot run",
    "Cancel them, and submit them with other resources= or workers=, or with allow_other_workers=True",
    "every task has a worker that can run it now",
)
_NO_WORKERS = _Wording(
    "", 15, "tasks cannot run", "Scale the cluster up, or give it an autoscaler", "tasks can run now"
)
_HELD_SHUFFLE = _Wording(
    "shuffle",
    10,
    "a shuffle is waiting for the new pods of {group}",
    "To start shuffles at once, set the autoscaler's shuffleWait to 0",
    "the shuffle is no longer waiting",
)
_BY_REASON = {
    UNSCHEDULABLE: _NO_NODE,
    QUOTA_EXCEEDED: _QUOTA,
    GATED: _ADMISSION,
    PLUGIN_FAILED: _PLUGIN,
    "WorkerSilent": _SILENT,
}


def _standing_notices(report: Report) -> list[ClientMessage]:
    notices: dict[str, ClientMessage] = {}
    group, new_node = report.pool.name, report.stats.startup_times.on_new_node
    for problem, wording in _problems(report):
        topic = f"{group}/{wording.topic}" if wording.topic else problem.reason
        # Where pods are known to wait for new nodes, a wait of the usual length is no news.
        normal = max(wording.normal, 1.5 * new_node[-1].seconds if wording is _NO_NODE and new_node else 0)
        sentences = (f"{wording.what.format(group=group)}: {plain(problem.message, 400).rstrip('. ')}", wording.remedy)
        line = ". ".join(filter(None, sentences))
        notices.setdefault(topic, ClientMessage.of(topic, line, normal, wording.cleared.format(group=group)))
    return list(notices.values())


def _lack_of_backups(report: Report) -> Iterator[ClientMessage]:
    """This is the normal state of a cluster with one worker, so each client is told only once, whatever the group."""
    workers = (worker for pod in report.pods for worker in pod.workers if not worker.untransferable)
    if results := sum(worker.lacking_backup for worker in workers):
        line = (
            f"{count(results, 'result')} that cannot be computed again, such as scattered data, would be lost if a "
            f"worker of {report.pool.name} died: no other worker has room for a second copy. "
            "Add a worker, or load the data in a task"
        )
        yield replace(ClientMessage.of("lacking-backup", line, after=_BACKUP_EXPECTED_WITHIN), once=True)


def _status_of(report: Report) -> Json:
    problems = {problem.reason: problem for problem, _ in reversed(list(_problems(report)))}
    problems |= {problem.reason: problem for problem in (report.memory_problem, *report.deaths.values()) if problem}
    return {
        "name": report.pool.name,
        "replicas": report.replicas,
        "joined": report.joined,
        "desired": report.decision.desired if report.decision else None,
        "reason": plain(report.explanation),
        "problems": [{"reason": problem.reason, "message": plain(problem.message)} for problem in problems.values()],
    }


def _advice_of(report: Report) -> dict[str, str]:
    """The probe prints these by itself, when it sees a client do what they are about."""
    outlook, group = report.outlook, report.pool.name
    one_thread = "joblib found only one thread in the cluster, so it runs everything in the client"
    if outlook.obstacle:
        return {
            Advice.WAIT_FOR_WORKERS: f"no more workers are coming: {outlook.obstacle}",
            Advice.JOBLIB_TIMEOUT: f"joblib will find no worker: {outlook.obstacle}",
            Advice.JOBLIB_ONE_THREAD: f"{one_thread}: {outlook.obstacle}",
        }
    too_slow = "joblib waits only 10s for a first worker, and the pods are still starting. If it gives up, try again"
    if not (outlook.adapts and report.decision):
        return {
            Advice.JOBLIB_TIMEOUT: f"{too_slow}. Call client.wait_for_workers({max(report.replicas, 1)}) first",
            Advice.JOBLIB_ONE_THREAD: f"{one_thread}. Give {group} more pods or threads",
        }

    def request_for(pods: object) -> str:
        in_group = "" if outlook.is_default else f', "group": {json.dumps(group)}'
        return f'client.set_metadata("dask-autoscaler", {{"pods": {pods}{in_group}}})'

    maximum, shape = report.decision.target.maximum, report.pool.shape
    pods = min(-(-JOBLIB_THREADS // shape.slots({})), maximum)
    call_first = f"Call this first: {request_for(pods)}; client.wait_for_workers({pods * shape.processes})"
    return {
        Advice.WAIT_FOR_WORKERS: (
            "wait_for_workers does not say how many workers it waits for, so it starts only a first pod. "
            f"For N pods, up to {maximum}, call this before it: {request_for('N')}"
        ),
        Advice.JOBLIB_TIMEOUT: f"{too_slow}: they keep coming. {call_first}",
        Advice.JOBLIB_ONE_THREAD: f"{one_thread}. {call_first if pods > 1 else f'Raise the maximum of {group}'}",
    }


def _news_of_event(event: Event) -> ClientMessage:
    """Events that would be counted in one are told once."""
    return ClientMessage.of(f"{event.reason}/{plain(event.series or event.message, 300)}", event.message)


def _news_of_resize(group: str, resize: Resize, startup: float) -> ClientMessage:
    arrival = f"; they should be there in about {format_duration(startup)}" if resize.after > resize.before else ""
    change = f"{group} goes from {resize.before} to {count(resize.after, 'pod')}"
    return ClientMessage.of(f"{group}/{resize.time}/{resize.after}", f"{change}: {plain(resize.why, 500)}{arrival}")


def _problems(report: Report) -> Iterator[tuple[Problem, _Wording]]:
    for pod in sorted((pod for pod in report.pods if pod.staying), key=lambda pod: (pod.created, pod.uid)):
        if pod.problem and pod.problem.reason in _BY_REASON:
            yield pod.problem, _BY_REASON[pod.problem.reason]
        elif pod.problem and pod.problem.blocks_growth and not pod.joined:
            yield pod.problem, _FAILING
    yield from _cancelled_tasks(report)
    yield from _untransferable_results(report)
    if report.decision:
        yield from _problems_of_sizing(report, report.decision)
    elif report.pool.is_default and not report.cluster_adapts:
        yield from _problems_of_a_fixed_cluster(report)


def _cancelled_tasks(report: Report) -> Iterator[tuple[Problem, _Wording]]:
    for worker in (worker for pod in report.pods for worker in pod.workers):
        if worker.cancelled_threads and worker.backlog:
            threads = f"{worker.cancelled_threads} of the {count(worker.threads, 'thread')}"
            yield Problem("CancelledTaskRunning", f"they still run on {threads} of worker {worker.address}"), _CANCELLED


def _untransferable_results(report: Report) -> Iterator[tuple[Problem, _Wording]]:
    for wait in report.waits:
        if wait.blocker.reason == UNTRANSFERABLE:
            yield wait.blocker, _KEPT_BY_RESULT
    for worker in (worker for pod in report.pods for worker in pod.workers):
        if worker.untransferable and worker.needs_backup:
            yield Problem(UNTRANSFERABLE, str(worker.untransferable)), _NO_BACKUP


def _problems_of_sizing(report: Report, decision: Decision) -> Iterator[tuple[Problem, _Wording]]:
    if decision.limit and decision.limit.reason == QUOTA_EXCEEDED:
        yield decision.limit, _QUOTA
    is_held_up = (decision.load or 0) > 2 * report.replicas and not decision.has_one_size
    if decision.limit and decision.limit.reason == TOO_MANY_REPLICAS and is_held_up:
        yield decision.limit, _AT_MAXIMUM
    if decision.unservable:
        yield decision.unservable, _UNRUNNABLE
    if decision.idle_pods:
        yield decision.idle_pods, _IDLE_PODS
    if report.holds_shuffle:
        yield (
            Problem("ShuffleHeld", "it can use only the workers that have joined when it begins"),
            _HELD_SHUFFLE,
        )


def _problems_of_a_fixed_cluster(report: Report) -> Iterator[tuple[Problem, _Wording]]:
    """No autoscaler reads the load here, but the meter has a sample of the tasks that have no worker."""
    snapshot = report.scheduler.snapshot
    if snapshot is None or (meter := snapshot.meter) is None:
        return
    if meter.runnable and not snapshot.workers and not report.pods:
        yield Problem("NoWorkers", "the cluster has no workers"), _NO_WORKERS
    elif meter.unmet and snapshot.workers:
        yield Problem("NoGroupFits", f"no worker matches their restrictions: {some_of(meter.unmet)}"), _UNRUNNABLE
