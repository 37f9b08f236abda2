"""Why a worker died."""

import pytest
from msgspec.structs import replace

from dask_autoscaler.kube.objects import instant
from dask_autoscaler.memory.deaths import STATUS_WAIT, DeathTracker, death_event, diagnose
from dask_autoscaler.nodes import NodeState
from dask_autoscaler.observed import FleetView, GroupConfig, Observed
from dask_autoscaler.planner import Planner
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.scheduler.isolation import Death, Hold, IsolationReport, Killer, Verdict
from dask_autoscaler.scheduler.snapshot import SchedulerView, Snapshot, Worker
from dask_autoscaler.settings import DrainPolicy
from tests.support.values import GB, NOW, pod, pod_spec, reconcile

SPEC = pod_spec("dask", "worker", limits={"memory": GB})
WITH_LIVENESS_PROBE = pod_spec("dask", "worker", limits={"memory": GB}, livenessProbe={"tcpSocket": {"port": 1}})
GROUP = GroupConfig("g", DrainPolicy())
DEATH = Death("tcp://10.0.0.1:1", "a", NOW, memory_limit=GB, process_bytes=GB // 10, running=1, functions=("f",))
NEAR_LIMIT, REPEATED = replace(DEATH, process_bytes=GB * 9 // 10), replace(DEATH, repeated=True)


def ended(reason="Error", code=137, name="main", state="lastState"):
    """A container's status, by default after its restart."""
    return {"name": name, state: {"terminated": {"reason": reason, "exitCode": code, "finishedAt": instant(NOW)}}}


def fleet_with(*statuses, spec=SPEC, preemptible=False, size=0, **fields):
    objects = (pod("a", "10.0.0.1", spec, containerStatuses=statuses, **fields),)
    pods = [WorkerPod("a", "a", 0, objects, size=size, node_state=NodeState(is_preemptible=preemptible))]
    return FleetView(1, False, spec, pods, max_memory=4 * GB)


def diagnosed(death, fleet, after=1):
    return diagnose(death, fleet.pods[0], fleet, NOW + after)


@pytest.mark.parametrize(("created", "vanished"), [(NOW - 60, False), (NOW, True)])
def test_a_worker_that_is_put_down_to_a_pod_made_as_it_died_went_with_an_earlier_pod(created, vanished):
    objects = (pod("a", metadata={"creationTimestamp": instant(created)}),)
    placed = WorkerPod("a", "a", created, objects)
    fleet = FleetView(1, False, pod_spec(), [placed])
    assert (
        diagnose(Death("tcp://10.0.0.1:1", "a", NOW + 0.5), placed, fleet, NOW + 2 * STATUS_WAIT).vanished == vanished
    )


def test_the_end_of_a_container_overrules_a_nanny_that_saw_nothing():
    assert diagnosed(replace(DEATH, killer=Killer.OTHER), fleet_with(ended("OOMKilled"))).killer is Killer.KERNEL
    assert diagnosed(replace(DEATH, killer=Killer.OTHER), fleet_with()).killer is Killer.OTHER


def test_neither_another_container_nor_a_later_crash_hides_a_kill():
    crashed_since = ended("OOMKilled") | ended(code=1, state="state")
    for fleet in (fleet_with(ended(code=1, name="log"), ended("OOMKilled")), fleet_with(crashed_since)):
        assert diagnosed(DEATH, fleet).killer is Killer.KERNEL


@pytest.mark.parametrize(
    ("death", "fleet", "for_memory"),
    [
        (NEAR_LIMIT, fleet_with(ended()), True),
        (REPEATED, fleet_with(ended()), True),
        (NEAR_LIMIT, fleet_with(ended(), preemptible=True), True),
        (replace(NEAR_LIMIT, memory_limit=0), fleet_with(ended()), True),
        (NEAR_LIMIT, fleet_with(ended(), spec=WITH_LIVENESS_PROBE), True),
        (REPEATED, fleet_with(ended(), spec=WITH_LIVENESS_PROBE), False),
        (DEATH, fleet_with(ended()), False),
        (NEAR_LIMIT, fleet_with(ended(code=139)), False),
        (NEAR_LIMIT, fleet_with(ended(name="log")), False),
        (replace(NEAR_LIMIT, closed=True), fleet_with(ended()), False),
        (NEAR_LIMIT, fleet_with(ended(), metadata={"deletionTimestamp": instant(NOW)}), False),
        (NEAR_LIMIT, fleet_with(ended(), phase="Failed"), False),
        (NEAR_LIMIT, fleet_with(ended(), conditions=[{"type": "DisruptionTarget", "status": "True"}]), False),
    ],
)
def test_a_sigkill_is_put_down_to_memory_only_on_evidence_and_with_no_other_cause(death, fleet, for_memory):
    diagnosis = diagnosed(death, fleet, STATUS_WAIT)
    assert diagnosis.exceeded_limit == ("probably ran out" in death_event(diagnosis, "").message) == for_memory


def test_a_sigkill_with_no_evidence_is_not_said_to_have_had_another_cause():
    assert diagnosed(DEATH, fleet_with(ended())).killer is Killer.UNKNOWN
    assert diagnosed(DEATH, fleet_with(ended(), preemptible=True)).vanished


def test_a_sigkill_is_not_put_down_to_memory_before_the_pod_is_seen_to_have_outlived_it():
    not_restarted = fleet_with(ended(state="state"))
    assert diagnosed(NEAR_LIMIT, not_restarted) is None
    assert diagnosed(NEAR_LIMIT, not_restarted, STATUS_WAIT).exceeded_limit
    assert diagnosed(NEAR_LIMIT, fleet_with(ended())).exceeded_limit


@pytest.mark.parametrize(
    ("size", "verdict"), [(0, Verdict(2 * GB, 2 * GB)), (2 * GB, Verdict(4 * GB, 4 * GB)), (4 * GB, Verdict())]
)
def test_sigkills_raise_a_task_to_the_largest_pod_and_are_then_left_to_dask(size, verdict):
    fleet, report = fleet_with(ended(), size=size), IsolationReport({DEATH.address: Hold("f-1", 1, was_retry=True)})
    scheduler = SchedulerView(snapshot=Snapshot(NOW, (), deaths=(REPEATED,), isolation=report))
    plan, _ = reconcile(Planner(), Observed.of(NOW, GROUP, fleet, scheduler))
    assert plan.probe.orders[0].verdicts == {DEATH.address: verdict}


def test_each_death_at_one_address_has_its_own_diagnosis():
    planner, killers = Planner(), []
    for death in (replace(DEATH, killer=Killer.OTHER), replace(DEATH, time=NOW + 5, killer=Killer.NANNY)):
        for _ in range(2):
            scheduler = SchedulerView(Snapshot(NOW, (), deaths=(death,)))
            _, report = reconcile(planner, Observed.of(death.time, GROUP, fleet_with(), scheduler))
            killers += [diagnosis.killer for diagnosis in report.news.deaths]
    assert killers == [Killer.OTHER, Killer.NANNY]


@pytest.mark.parametrize(("died_at", "is_reported"), [(NOW - 6, False), (NOW - 4, True)])
def test_a_death_before_the_first_snapshot_is_reported_unless_it_came_before_we_started(died_at, is_reported):
    planner, death = Planner(), replace(DEATH, time=died_at, killer=Killer.NANNY)
    reconcile(planner, Observed.of(NOW - 5, GROUP, fleet_with(), SchedulerView()))
    scheduler = SchedulerView(Snapshot(NOW, (), deaths=(death,)))
    _, report = reconcile(planner, Observed.of(NOW, GROUP, fleet_with(), scheduler))
    assert [event.reason for event in report.news.events] == ["WorkerDied"] * is_reported


def test_a_worker_with_no_limit_of_its_own_is_said_to_have_had_its_containers():
    diagnosis = diagnosed(replace(DEATH, memory_limit=0), fleet_with(ended("OOMKilled")))
    assert "a limit of 1.0 GB" in death_event(diagnosis, "").message


def test_a_worker_whose_pod_vanished_before_the_scheduler_missed_it_is_not_put_down_to_the_replacement():
    def fleet_of(*objects):
        return FleetView(1, False, SPEC, [WorkerPod("a", "a", 0, objects)])

    alive = Snapshot(NOW, (Worker(DEATH.address, "a"),))
    names_itself = pod_spec("dask", "worker", "--name", "a")
    replacement = pod("new", "", names_itself, metadata={"creationTimestamp": instant(NOW)})
    steps = [
        (fleet_of(pod("old", "10.0.0.1", names_itself)), alive),
        (fleet_of(), alive),
        (fleet_of(replacement), Snapshot(NOW, (), deaths=(DEATH,))),
    ]
    tracker = DeathTracker()
    found = [
        each for fleet, seen in steps for each in tracker.follow(Observed.of(NOW, GROUP, fleet, SchedulerView(seen)))
    ]
    assert [(diagnosis.pod.name, diagnosis.vanished) for diagnosis in found] == [("old", True)]
