"""What releases have stored on users' objects. Add to these examples; never change one."""

import json

import msgspec

from dask_autoscaler.drain.causes import ROLLOUT, SCALE_DOWN, Drain, ScaleDownTarget, recorded_drain
from dask_autoscaler.events import Resize
from dask_autoscaler.kube.objects import Metadata, Object, ResourceRequirements
from dask_autoscaler.kube.workloads import size_of, stored_defaults
from dask_autoscaler.probe.tally import short_hash
from dask_autoscaler.scheduler.load import Load, Stage
from dask_autoscaler.scheduler.snapshot import Batch
from dask_autoscaler.usage.history import profile_of
from dask_autoscaler.usage.record import Period, Record, Setup, Use
from dask_operator.controllers.workergroup.counts import PublishedTarget
from dask_operator.controllers.workergroup.status import stored_request
from dask_operator.manifests.guards import BUDGETS, POLICIES
from dask_operator.manifests.metadata import metadata_change
from dask_operator.manifests.scheduler import scheduler_address, scheduler_hash, service_hash
from dask_operator.manifests.workers import WorkerTemplate, default_group, default_group_change
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.common import ChildMetadata
from dask_operator.resources.usage import StoredRecord
from dask_operator.resources.workergroup import WorkerGroup
from tests.support.usage import stored as stored_record

POD = {"containers": [{"name": "dask", "image": "dask:1"}]}
SPEC = {"scheduler": {"spec": POD, "service": {"type": "NodePort"}}, "worker": {"replicas": 2, "spec": POD}}
CLUSTER = msgspec.convert({"metadata": {"name": "c", "namespace": "n"}, "spec": SPEC}, Cluster)


def annotated(name, value, **metadata):
    return Object(metadata=Metadata(annotations={f"autoscaler.dask.org/{name}": value}, **metadata))


def test_hashes_never_change_since_that_would_restart_every_pod():
    group = msgspec.convert(default_group(CLUSTER), WorkerGroup)
    worker_hash = WorkerTemplate(CLUSTER, group, scheduler_address(CLUSTER.key, CLUSTER.spec.scheduler), 600).spec_hash
    assert (scheduler_hash(CLUSTER), service_hash(CLUSTER), worker_hash) == (
        "feb9a67edf82dcba",
        "1b6a0091014e2672",
        "d0ccaacd4fb63857",
    )


def test_the_names_by_which_our_policies_and_budgets_are_told_from_those_of_others():
    def parent(kind, name, component):
        return kind.parent_of(Object(metadata=Metadata(name=name, labels={"dask.org/component": component})))

    policies = [parent(POLICIES, name, "network-policy") for name in ("c-isolation", "c-scheduler-ports")]
    budgets = [parent(BUDGETS, name, "disruption-budget") for name in ("c-scheduler-busy", "c-runner-busy")]
    assert policies == budgets == [("", "c")] * 2
    assert parent(POLICIES, "c-isolation", "scheduler") is parent(POLICIES, "copy", "network-policy") is None


def test_a_drain():
    stored = annotated("drain", '{"cause":"rollout","since":"1970-01-01T00:01:40.500000Z"}')
    assert recorded_drain(stored) == Drain(ROLLOUT, 100.5)
    called_off = annotated("drain", '{"cause":"order","since":"1970-01-01T00:01:40Z","replicas":2,"calledOff":true}')
    assert recorded_drain(called_off) == Drain(SCALE_DOWN, 100, replicas=2, called_off=True)
    assert recorded_drain(annotated("drain", "nonsense")) is None


def test_a_request_with_and_without_its_cause():
    def cause_of(order, replicas):
        rolling = {"type": "UpToDate", "status": "False", "reason": "RollingOut"}
        order = {"replicas": 2, "since": "1970-01-01T00:01:40Z", **order}
        status = {"replicas": replicas, "order": order, "conditions": [rolling]}
        return stored_request(msgspec.convert(default_group(CLUSTER) | {"status": status}, WorkerGroup)).cause

    assert (cause_of({}, 3), cause_of({}, 4)) == (ROLLOUT, SCALE_DOWN)
    assert (cause_of({"cause": "order"}, 3), cause_of({"cause": "rollout"}, 4)) == (SCALE_DOWN, ROLLOUT)


def test_a_larger_pods_size():
    assert [size_of(annotated("memory", each)) for each in ("1258291200", "-1", "1Gi")] == [1200 * 2**20, 0, 0]


def test_the_defaults_from_which_a_larger_pod_was_raised():
    stored = annotated("default-memory", '{"limits":{"memory":"1Gi"},"requests":{"memory":"500M"}}')
    assert stored_defaults(stored) == ResourceRequirements(limits={"memory": "1Gi"}, requests={"memory": "500M"})
    assert stored_defaults(annotated("default-memory", "nonsense")) == ResourceRequirements()


def test_a_scale_down_target():
    stored = annotated("wish", '{"size":1,"sizeWithResults":2,"needed":0,"until":"1970-01-01T00:01:40Z"}')
    assert PublishedTarget.valid_at(stored, 99).target == ScaleDownTarget(1, 2, 0)
    assert PublishedTarget.valid_at(stored, 100) is None


def test_what_was_handed_down():
    stored = annotated("inherited", '{"labels":["ours"]}', labels={"ours": "1", "theirs": "2"})
    assert metadata_change(stored, ChildMetadata())["metadata"]["labels"] == {"ours": None}


def test_what_was_copied_to_the_default_group():
    group = default_group(CLUSTER)
    group["spec"]["worker"]["replicas"] = 7
    group["metadata"]["annotations"] = {
        "autoscaler.dask.org/copied": '{"replicas":2,"spec":"feb9a67edf82dcba","settings":"e10808d43975dc40"}'
    }
    assert default_group_change(CLUSTER, msgspec.convert(group, WorkerGroup), withhold_pod_spec=False) is None


def test_a_usage_record():
    record = """{"format":1,"until":70,"totals":[1,2,3,4,5,6,7,8,9,10,11],"periods":[[60,70,[1,2]]],
    "resizes":[[61,0,2,"Load","why"],[62,2,1,"Several","",3]],
    "setups":[{"since":60,"settings":{"maximum":2},"requests":{"cpu":0.5}},{"since":65,"replicas":1}],
    "batches":[[2,61,69,10,5.5,1,4,-1,17,18,[1],true,1]],"startupSeconds":20,"threads":2,"memory":1000,"pods":1,"metered":7}"""
    spec = {"cluster": "c", "record": json.loads(record)}
    stored = msgspec.json.decode(json.dumps({"metadata": {"name": "g"}, "spec": spec}), type=StoredRecord)
    assert stored.read(now=70) == Record(
        group="g",
        kind="DaskCluster",
        until=70,
        totals=Use(
            starting=1,
            busy=2,
            idle=3,
            held=4,
            draining=5,
            unknown=6,
            tasks=7,
            load=8,
            queuing=9,
            waiting=10,
            results=11,
        ),
        periods=(Period(since=60, until=70, use=Use(starting=1, busy=2)),),
        resizes=(Resize(61, before=0, after=2, reason="Load", why="why"), Resize(62, 2, 1, "Several", changes=3)),
        setups=(Setup(60, {"maximum": 2}, requests={"cpu": 0.5}), Setup(65, replicas=1)),
        batches=(
            Batch(
                2,
                61,
                69,
                tasks=10,
                seconds=5.5,
                longest=1,
                width=4,
                function=17,
                group=18,
                after=(1,),
                is_shuffle_barrier=True,
            ),
        ),
        startup_seconds=20,
        threads=2,
        memory=1000,
        pods=1,
        metered=7,
    )


def test_a_namespaces_history():
    history = """{"format":"history-1","folded":["uid"],
    "sums":[{"since":1,"until":2,"cluster":"c","kind":"DaskJob","group":"g","component":"runner","labels":[["a","b"]],
    "runs":3,"use":[0,4,0,0,0,0,0,0,0,0,0,1,2,3,4,5,6,7,8,9,10,11,12],"requests":{"cpu":1},"peakMemory":5}],
    "experiences":[{"likeness":"l","until":2,"startupSeconds":9,"threads":2,
    "durations":[[7,1,2]],"needs":[["f",8]]}]}"""
    found = stored_record(json.loads(history), "").read_history(now=2)
    (row,), (workload_profile,) = found.sums, found.experiences
    assert (row.component, row.labels, row.runs, row.peak_memory) == ("runner", (("a", "b"),), 3, 5)
    later_fields = "restarting unscheduled working memory cpu extra_memory deaths out_of_memory preemptions fallbacks"
    assert [getattr(row.use, name) for name in f"{later_fields} tasks_redone results_lost".split()] == [*range(1, 13)]
    assert (workload_profile.startup_seconds, workload_profile.durations[0].longest, workload_profile.needs) == (
        9,
        2,
        (("f", 8),),
    )


def remembered_seconds(workload_profile, functions):
    stages = workload_profile.fill_durations(Load(tuple(Stage(function=each) for each in functions))).stages
    return [stage.seconds for stage in stages if stage.seconds is not None]


def test_hashes_of_four_digits_are_read_and_stand_for_no_function():
    record = """{"format":1,"until":70,"batches":[[1,61,69,2,8,5,2,-1,0,9999,[],false,1],
    [2,61,69,2,8,5,2,-1,4242,17,[1],false,1]],"learnt":{"likeness":"l"}}"""
    history = """{"format":"history-1","experiences":[{"likeness":"l","until":2,
    "durations":[[0,1,2],[4242,3,4],[9999,5,6]]}]}"""
    found = stored_record(json.loads(record)).read(now=70)
    (workload_profile,) = stored_record(json.loads(history), "").read_history(now=2).experiences
    assert [(each.function, each.group, each.seconds) for each in found.batches] == [(0, 9999, 8), (4242, 17, 8)]
    assert [(each.function, each.mean) for each in workload_profile.durations] == [(0, 1), (4242, 3), (9999, 5)]
    functions = [0, *(short_hash(f"function_{number}") for number in range(30_000))]
    assert remembered_seconds(workload_profile, functions) == remembered_seconds(profile_of(found), functions) == []


def test_a_functions_hash_never_changes_since_its_duration_is_stored_under_it():
    record = '{"format":1,"until":70,"batches":[[1,61,69,2,8,5,2,-1,657722875161,999999999999,[],false,1]]}'
    history = '{"format":"history-1","experiences":[{"likeness":"l","until":2,"durations":[[657722875161,3,4]]}]}'
    (workload_profile,) = stored_record(json.loads(history), "").read_history(now=2).experiences
    assert remembered_seconds(workload_profile, [short_hash("train")]) == [3]
    assert remembered_seconds(profile_of(stored_record(json.loads(record)).read(70)), [short_hash("train")]) == [4]


def test_the_idle_part_of_what_larger_pods_had_on_top():
    record = '{"format":1,"until":70,"totals":[0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,6,0,0,0,0,0,0,2]}'
    assert stored_record(json.loads(record)).read(now=70).totals == Use(extra_memory=6, idle_extra_memory=2)


def test_a_record_whose_worker_memory_was_a_fraction_and_so_had_no_effect():
    record = {"format": 1, "setups": [{"since": 60, "settings": {"maximum": 2, "workerMemory": "0.5"}}]}
    assert stored_record(record, "c").read(now=70).setups == (Setup(60, {"maximum": 2}),)
