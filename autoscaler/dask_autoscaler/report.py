"""Publishes a reconcile's report: as Kubernetes Events and Prometheus metrics, in the usage ledger, and to clients."""

from collections import Counter
from collections.abc import Callable

from dask_autoscaler.drain.progress import Departure, Dropped, Outcome
from dask_autoscaler.events import Event
from dask_autoscaler.memory.deaths import Diagnosis
from dask_autoscaler.messages import ClientNotifier
from dask_autoscaler.plan import Report
from dask_autoscaler.pods import PodPhase
from dask_autoscaler.runtime.metrics import (
    BYTES_AT_RISK,
    DECISIONS,
    DESIRED_PODS,
    DRAIN,
    PODS_BY_STATE,
    RETIREMENTS,
    STARTUP,
    WORKER_DEATHS,
    Series,
)
from dask_autoscaler.scheduler.calls import MessageLevel, MessageSet
from dask_autoscaler.scheduler.isolation import Killer
from dask_autoscaler.usage.accountant import Accountant
from dask_autoscaler.usage.record import Use

_STATES = {phase.state for phase in PodPhase}


class GroupReporter:
    """For one group. It never waits and never fails."""

    def __init__(self, metrics: Series, speaker: str, tell_clients: Callable[[MessageSet], None]) -> None:
        self.metrics, self.accountant = metrics, Accountant(metrics)
        self._notifier, self._tell_clients = ClientNotifier(speaker), tell_clients

    def publish(self, report: Report, post: Callable[[Event], None], client_messages: MessageLevel) -> None:
        news, ledger = report.news, self.accountant.ledger
        for event in news.events:
            post(event)
            if event.incident:
                ledger.note_incident(Use(**{event.incident: 1}))
        for resize in news.resizes:
            ledger.note_resize(resize)
        if news.decision_reason:
            self.metrics.of(DECISIONS, news.decision_reason).inc()
        for seconds in news.startups:
            self.metrics.of(STARTUP).observe(seconds)
        for diagnosis in news.deaths:
            self._count_death(diagnosis)
        for departure in news.departures:
            self._count_departure(departure, report.time)
        self._count_pods(report)
        self._tell_clients(self._notifier.message_set(report, client_messages))

    def _count_death(self, diagnosis: Diagnosis) -> None:
        death, out_of_memory = diagnosis.death, diagnosis.exceeded_limit or diagnosis.killer is Killer.KUBELET
        self._count_dropped(Dropped(death.running, death.lost_results or 0))
        if diagnosis.shut_down:
            return
        self.metrics.of(WORKER_DEATHS).inc()
        incident = Use(preemptions=1) if diagnosis.vanished else Use(deaths=1, out_of_memory=int(out_of_memory))
        self.accountant.ledger.note_incident(incident)

    def _count_departure(self, departure: Departure, now: float) -> None:
        self.metrics.of(RETIREMENTS, departure.transport, departure.outcome, departure.cause.name).inc()
        if departure.cause.terminating:
            self.accountant.ledger.note_incident(Use(preemptions=1))
        if departure.dropped and any(departure.dropped):
            self._count_dropped(departure.dropped)
        if departure.pod.drain and departure.outcome is not Outcome.REFUSED:
            self.metrics.of(DRAIN).observe(max(now - departure.pod.drain.since, 0))

    def _count_dropped(self, dropped: Dropped) -> None:
        incident = Use(tasks_redone=min(dropped.tasks, 10**9), results_lost=min(dropped.results, 10**9))
        self.accountant.ledger.note_incident(incident)

    def _count_pods(self, report: Report) -> None:
        pods = report.pods
        self.metrics.of(WORKER_DEATHS)  # exports the counter even while it is 0
        self.metrics.of(DESIRED_PODS).set(report.desired)
        self.metrics.of(BYTES_AT_RISK).set(sum(worker.bytes_at_risk for pod in pods for worker in pod.workers))
        by_state = Counter(pod.phase.state for pod in pods)
        for state in _STATES:
            self.metrics.of(PODS_BY_STATE, state).set(by_state[state])
