"""Autoscaled groups under a ResourceQuota."""

import msgspec
import pytest

from dask_autoscaler.kube.objects import PodSpec
from dask_autoscaler.quota.costs import Quota, taken_by
from harness.specs import NOWHERE, unplaced_workers, workers
from harness.waiting import stays, until
from tests.support.work import Gate, finish, lost, make_results

# A preload that fails in any process but a pod's first. Dask imports it twice in each.
NO_RESTART = """
import os, pathlib
first = pathlib.Path({directory!r}, os.environ["DASK_WORKER_NAME"])
if not first.exists():
    first.write_text(str(os.getpid()))
assert first.read_text() == str(os.getpid()), "this pod's worker has run before"
"""


def add_quota(space, hard, name="q", **spec):
    space.post("resourcequotas", {"metadata": {"name": name}, "spec": {"hard": hard, **spec}})
    until("the quota", lambda: space.status("resourcequotas", name).get("used"), every=0.05)


def two_clusters(space, worker_spec):
    for name in "ab":
        space.cluster(worker_spec, name=name)
        space.autoscale(0, 20, name=name, cluster=name)
    return [space.connect(0, cluster=name) for name in "ab"]


def wait_until_limited(space, autoscaler, saying):
    space.wait_for("daskautoscalers", autoscaler, "ScalingLimited", True, "QuotaExceeded", saying)


def sizes(space):
    return [len(space.pods(f"{name}-default")) for name in "ab"]


def pods_created(space):
    created = (each for each in space.list("events") if each["reason"] == "SuccessfulCreate")
    return sum(each["count"] for each in created if "-worker-" in each["involvedObject"]["name"])


def test_two_clusters_even_out_under_one_quota_and_lose_no_work(space, gate, tmp_path):
    add_quota(space, {"pods": "4"})
    # A retired worker that restarted before its pod's deletion would take a task of `later`, and the drain would wait.
    (tmp_path / "no_restart.py").write_text(NO_RESTART.format(directory=str(tmp_path)))
    first, second = two_clusters(space, workers(0, "--preload", str(tmp_path / "no_restart.py")))
    first.set_metadata("dask-autoscaler", {"pods": 9})
    until("two workers", lambda: len(first.nthreads()) == 2)
    data, running, later = make_results(first), gate.occupy(first), Gate(tmp_path)
    space.callback(later.open)
    queued = later.submit(first, 9)
    wait_until_limited(space, "a", "allows only 2")
    assert len(space.deployments("a-default")) <= 4

    waiting = later.submit(second, 9)
    until("a cordon", lambda: any(each["status"] != "running" for each in first.scheduler_info()["workers"].values()))
    wait_until_limited(space, "a", "b-default has tasks waiting")
    wait_until_limited(space, "b", "a-default will give up a pod")
    assert sizes(space) == [2, 0]
    finish(gate, running)
    until("a worker each", lambda: second.nthreads() and sizes(space) == [1, 1])
    wait_until_limited(space, "a", "shared with b-default, allows only 1")
    wait_until_limited(space, "b", "shared with a-default, allows only 1")
    until("few refused Deployments", lambda: len(space.deployments("a-default") | space.deployments("b-default")) <= 4)

    finish(later, queued + waiting)
    assert (lost(first, data + running + queued), gate.starts, later.starts) == (0, 2, 18)
    assert pods_created(space) == 3


@pytest.fixture
def operator(start_operator):
    return start_operator("--no-quota-sharing")


def test_with_sharing_off_a_group_keeps_its_pods_and_few_refused_deployments(space, operator, gate):
    def first_has_its_size():
        return space.status("daskautoscalers", "a")["desiredReplicas"] == 4

    add_quota(space, {"pods": "4"})
    first, second = two_clusters(space, workers(0))
    tasks = gate.submit(first, 20)
    first.set_metadata("dask-autoscaler", {"pods": 9})
    until("two running tasks", lambda: gate.starts == 2)
    tasks += gate.submit(second, 20)
    second.set_metadata("dask-autoscaler", {"pods": 9})
    wait_until_limited(space, "b", "ResourceQuota q allows only 0")
    until("two refused Deployments", lambda: len(space.deployments("b-default")) == 2)
    wait_until_limited(space, "a", "ResourceQuota q allows only 2")
    until("the first group's size", first_has_its_size)
    stays("the first group's size", first_has_its_size, 2)


def test_a_quota_is_shared_by_groups_that_were_there_before_it(space, gate):
    space.cluster(workers(0), name="a")
    space.autoscale(0, 2, name="a", cluster="a")
    space.connect(0, cluster="a").set_metadata("dask-autoscaler", {"pods": 2})
    space.cluster(unplaced_workers(0), name="b")
    space.autoscale(0, 2, name="b", cluster="b")
    second = space.connect(0, cluster="b")
    until("two workers", lambda: space.status("daskworkergroups", "a-default").get("joinedReplicas") == 2)
    add_quota(space, {"pods": "4"})
    task = gate.submit(second, 1)  # noqa: F841
    until("a pod each", lambda: sizes(space) == [1, 1])


def test_a_pod_costs_what_a_limit_range_gives_it(space):
    limits = [{"type": "Container", "defaultRequest": {"cpu": "500m"}}]
    space.post("limitranges", {"metadata": {"name": "defaults"}, "spec": {"limits": limits}})
    add_quota(space, {"cpu": "500m"})
    space.cluster(unplaced_workers(0))
    client = space.connect(0)
    space.autoscale(0, 9)
    client.set_metadata("dask-autoscaler", {"pods": 9})
    # The group has never had a pod, so only a refusal can show that this quota applies to it.
    wait_until_limited(space, "c", "ResourceQuota q allows only 0")
    until("two refused Deployments", lambda: len(space.deployments()) == 2)
    space.patch("resourcequotas", "q", {"spec": {"hard": {"cpu": "2200m"}}})
    wait_until_limited(space, "c", "ResourceQuota q allows only 3")
    until("three pods and two refused", lambda: (len(space.pods()), len(space.deployments())) == (3, 5))


def container(name, requests=None, limits=None, **fields):
    return {"name": name, "image": "none", "resources": {"requests": requests or {}, "limits": limits or {}}, **fields}


def sized(name, cpu, **fields):
    return container(name, limits={"cpu": cpu, "memory": f"{cpu}Gi"}, **fields)


def sidecar(name, cpu):
    return sized(name, cpu, restartPolicy="Always")


PLAIN, BARE = [sized("main", 1)], [container("main")]
POD_LIMITS = {"cpu": "4", "memory": "4Gi"}
ELSEWHERE = {"weight": 1, "podAffinityTerm": {"topologyKey": "zone", "namespaceSelector": {}}}
PODS = {
    "two-containers": {"containers": [*PLAIN, container("b", {"cpu": "250m"}, {"cpu": "2", "memory": "1.5G"})]},
    "large-init": {"containers": PLAIN, "initContainers": [sized("init", 3)]},
    "init-after-sidecar": {"containers": PLAIN, "initContainers": [sidecar("side", 2), sized("init", 3)]},
    "init-before-sidecar": {"containers": PLAIN, "initContainers": [sized("init", 4), sidecar("side", 2)]},
    "pod-level": {"containers": PLAIN, "resources": {"requests": {"cpu": "2"}, "limits": POD_LIMITS}},
    "pod-level-only": {"containers": BARE, "resources": {"limits": POD_LIMITS}},
    "overhead": {"containers": PLAIN, "runtimeClassName": True},
    "best-effort-with-overhead": {"containers": BARE, "runtimeClassName": True},
    "zero-request": {"containers": [container("main", {"cpu": "0"})]},
    "extended": {
        "containers": [
            *PLAIN,
            container("b", limits=POD_LIMITS | {"a.org/gpu": "2", "hugepages-2Mi": "4Mi", "ephemeral-storage": "1G"}),
        ]
    },
    "deadline": {"containers": PLAIN, "activeDeadlineSeconds": 600},
    "priority": {"containers": PLAIN, "priorityClassName": True},
    "cross-namespace": {
        "containers": PLAIN,
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [ELSEWHERE]}},
    },
}


@pytest.fixture
def classes(space):
    """A RuntimeClass and a PriorityClass, which have no namespace and so are named after the test's."""
    for path, fields in {
        "/apis/node.k8s.io/v1/runtimeclasses": {"handler": "vm", "overhead": {"podFixed": {"cpu": "250m"}}},
        "/apis/scheduling.k8s.io/v1/priorityclasses": {"value": 1},
    }.items():
        space.call("POST", path, {"metadata": {"name": space.name}, **fields})
        space.callback(space.call, "DELETE", f"{path}/{space.name}")
    return {"runtimeClassName": space.name, "priorityClassName": space.name}


def test_a_pod_is_counted_as_the_api_server_counts_it(space, classes):
    def quotas():
        return [msgspec.convert(each, Quota) for each in space.list("resourcequotas")]

    compute = [f"{section}.{name}" for section in ("requests", "limits") for name in ("cpu", "memory")]
    others = ["count/pods", "ephemeral-storage", "limits.ephemeral-storage", "requests.a.org/gpu", "hugepages-2Mi"]
    add_quota(space, dict.fromkeys(others, "1T"), "all")
    # A quota on CPU or memory refuses the pods that name none.
    add_quota(space, dict.fromkeys(compute, "1T"), "compute", scopes=["NotBestEffort"])
    for scope in ("BestEffort", "Terminating", "NotTerminating", "CrossNamespacePodAffinity"):
        add_quota(space, {"pods": "99"}, scope.lower(), scopes=[scope])
    for operator, values in {"In": [space.name], "NotIn": [space.name], "Exists": [], "DoesNotExist": []}.items():
        selector = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": values}]}
        add_quota(space, {"pods": "99"}, operator.lower(), scopeSelector=selector)

    def count(name, fields):
        """What one more such pod takes from each quota: by our count, and by the API server's."""
        written = fields | {field: classes[field] for field in classes if field in fields}
        ours, theirs, before = {}, {}, quotas()
        created = space.post("pods", {"metadata": {"generateName": f"{name}-"}, "spec": written | NOWHERE})["spec"]
        # As written, except for what only admission can add.
        spec = msgspec.convert(written | {"overhead": created.get("overhead", {})}, PodSpec)
        for old, new in zip(before, quotas(), strict=True):
            taken = taken_by(spec) if new.covers(spec) else {}
            for resource, used in new.used.items():
                ours[new.name, resource] = taken.get(resource, 0)
                theirs[new.name, resource] = used - old.used[resource]
        return ours, theirs

    for name, fields in PODS.items():
        ours, theirs = count(name, fields)
        if ours != theirs:
            # Now and then the quota controller recounts from its own cache of pods, which may lack the newest,
            # and so undoes what admission added. A wrong count of ours differs the second time too.
            ours, theirs = count(name, fields)
        assert ours == theirs, name
