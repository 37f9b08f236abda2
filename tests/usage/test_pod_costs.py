"""What a group's pods are recorded as costing, and what the report says of that."""

import msgspec
import pytest
from msgspec.structs import replace

from dask_autoscaler.kube.objects import PodSpec, PodStatus, instant
from dask_autoscaler.observed import FleetView, GroupConfig, Observed
from dask_autoscaler.plan import Report
from dask_autoscaler.runtime.metrics import Series
from dask_autoscaler.scheduler.snapshot import MeterReading, SchedulerView, Snapshot, Worker
from dask_autoscaler.sizing.allocation import Pool
from dask_autoscaler.sizing.stats import GroupStats
from dask_autoscaler.usage.accountant import Accountant
from dask_autoscaler.usage.ledger import with_entry
from dask_autoscaler.usage.record import Record, Setup, Use
from tests.support.usage import GIB, START, report_of, short_run, stored
from tests.support.values import joined, pod

# With these, a core or a GiB costs 1 a second.
PRICES = {"cpu": 3600, "memory": 3600}


def container(cpu, gib=0, **fields):
    return {"resources": {"requests": {"cpu": cpu, "memory": gib * GIB}}, **fields}


def spec(gib=1, **fields):
    return msgspec.convert({"containers": [container(1, gib)], "nodeName": "node"} | fields, PodSpec)


def idle(name, of, created=0, **fields):
    made = pod(name, spec=of, metadata={"creationTimestamp": instant(START + created)})
    return replace(joined(name), objects=(made,), **fields)


LARGER = idle("larger", spec(gib=4), created=9, size=4 * GIB)


def record_of_one_second(pods, first_snapshot=None, last_snapshot=None):
    stats, metrics = GroupStats(spec=spec()), Series("n", "c", "c-default")
    accountant = Accountant(metrics)
    report = Report(1, pods, SchedulerView(first_snapshot), stats, None, (), None, 0, Pool("g", stats.shape))
    accountant.observe(report, None, START)
    accountant.close(last_snapshot, START + 1)
    metrics.forget()
    return with_entry(Record(), accountant.ledger.take_entry())


def one_second_of(*pods):
    return report_of(stored(record_of_one_second(pods)), prices=PRICES)


@pytest.mark.parametrize(
    ("fields", "cost"),
    [
        ({"initContainers": [container(2, restartPolicy="Always")]}, 4),
        ({"initContainers": [container(5)]}, 6),
        ({"initContainers": [container(2, restartPolicy="Always"), container(5)]}, 8),
        ({"resources": {"requests": {"cpu": 3, "memory": "4Gi"}}}, 7),
        ({"overhead": {"cpu": "500m"}}, 2.5),
    ],
    ids=["sidecar", "init container", "init container beside a sidecar", "pod-level", "overhead"],
)
def test_a_pod_costs_what_kubernetes_reserves_for_it(fields, cost):
    assert one_second_of(idle("a", spec(**fields))).clusters[0].totals.cost == cost


@pytest.mark.parametrize("ordinary", [0, 1, 3])
@pytest.mark.parametrize("scaled_to_zero", [False, True])
def test_each_pod_costs_its_own_size_busy_or_idle(ordinary, scaled_to_zero):
    fleet = FleetView(
        0 if scaled_to_zero else 1, False, spec(), [LARGER, *(idle(str(each), spec()) for each in range(ordinary))]
    )
    report = one_second_of(*Observed.of(START, GroupConfig("g", None), fleet, SchedulerView()).fleet.pods)
    (cluster,) = report.clusters
    assert cluster.totals.cost == cluster.totals.idle_cost == 5 + 2 * ordinary
    assert cluster.groups[0].memory.requested_bytes == GIB
    assert "free" not in " ".join(report.notes)


def test_the_first_pod_of_a_rollout_does_not_price_the_rest():
    new = idle("new", spec(gib=64, nodeName=""), created=9, workers=())
    new = replace(new, objects=(replace(new.object, status=PodStatus()),))
    assert one_second_of(new, idle("old", spec())).clusters[0].totals.cost == 2
    report = one_second_of(idle("new", spec(gib=64), created=9), idle("a", spec()), idle("b", spec()))
    assert report.clusters[0].groups[0].memory.requested_bytes == GIB


@pytest.mark.parametrize(
    ("setups", "use", "words"),
    [
        ([Setup(START)], Use(busy=100), "so they count as free"),
        ([Setup(START)], Use(busy=100, extra_memory=400), None),
        ([Setup(START), Setup(START + 0.1, requests={"cpu": 1})], Use(busy=100), None),
        ([Setup(START), Setup(START + 50, requests={"cpu": 1})], Use(busy=100), "For part of the time"),
    ],
    ids=["no requests", "only larger pods", "before the first pod", "requests were added"],
)
def test_pods_are_called_free_only_for_the_time_that_they_cost_nothing(setups, use, words):
    report = report_of(stored(replace(short_run("c", START, use), setups=tuple(setups))), prices=PRICES)
    assert [words and words in note for note in report.notes if "free" in note] == ([True] if words else [])


@pytest.mark.parametrize("earlier_workers", [(), (Worker("tcp://10.0.0.1:9"),)], ids=["starting", "restarted"])
def test_the_last_reading_counts_a_worker_that_joined_after_the_last_reconcile(earlier_workers):
    last_seen = replace(joined("a"), workers=earlier_workers, objects=(pod("a", "10.0.0.1"),))
    ours = Worker("tcp://10.0.0.1:1", cpu_seconds=0.5, peak_bytes=GIB)
    other_groups = Worker("tcp://10.0.0.2:1", cpu_seconds=0.7, peak_bytes=2 * GIB)
    before = Snapshot(START, earlier_workers, meter=MeterReading(START))
    after = Snapshot(
        START + 1, (ours, other_groups), meter=MeterReading(START, {ours.address: 2, other_groups.address: 5})
    )

    record = record_of_one_second([last_seen], before, after)
    assert (record.totals.tasks, record.totals.cpu, record.peak_memory) == (2, 0.5, GIB)
