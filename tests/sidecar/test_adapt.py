"""`adapt` on an ordinary Deployment, with no more than the Role of examples/sidecar.yaml."""

import json
import os
import signal
from contextlib import contextmanager, suppress
from random import Random

import psutil
import pytest
import yaml

from harness import specs
from harness.outages import api_server_down
from harness.program import Service, complaint
from harness.waiting import stays, until
from tests.support.lean_sandbox import open_lean_sandbox
from tests.support.marks import in_soak
from tests.support.work import Churn, Gate, ended, finish, hogs, lost, make_results, wait_for_backups, wait_for_orders

EXAMPLE = specs.ROOT / "examples/sidecar.yaml"
QUICK = ("--scale-down-delay=1", "--data-scale-down-delay=1")


def example_manifests():
    return list(yaml.load_all(EXAMPLE.read_text(), yaml.CSafeLoader))


def example_worker():
    return example_manifests()[-1]["spec"]["template"]["spec"]["containers"][0]


def deploy(space, name, replicas, spec):
    labels = {"app": f"dask-{name}"}
    template = {"metadata": {"labels": labels}, "spec": spec}
    body = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    space.post("deployments", {"metadata": {"name": name}, "spec": body})


def worker_pods(space):
    return space.list("pods", "app=dask-worker")


def replicas(space):
    return space.get("deployments", "worker")["spec"]["replicas"]


def wait_for_size(space, size):
    until(f"{size} pods", lambda: len(worker_pods(space)) == replicas(space) == size)


def add_hpa(space):
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "worker"}
    space.post(
        "horizontalpodautoscalers", {"metadata": {"name": "cpu"}, "spec": {"scaleTargetRef": target, "maxReplicas": 5}}
    )


def start_dask(space, size, *scheduler_flags, scheduler_env=None, **container):
    deploy(space, "scheduler", 1, specs.scheduler(*scheduler_flags, env=scheduler_env)["spec"])
    spec = specs.workers(size, "dask:8786", name=())["spec"]
    spec["containers"][0] |= container
    deploy(space, "worker", size, spec)
    return space.connect(size, labels="app=dask-scheduler")


@pytest.fixture
def control_plane():
    """The sidecar needs no CRDs, and they are half of what a control plane costs to start."""
    with open_lean_sandbox(crds=False) as opened:
        yield opened


@pytest.fixture
def kubeconfig(space, tmp_path):
    for manifest in example_manifests():
        if manifest["kind"] not in ("Deployment", "NetworkPolicy"):
            space.post(f"{manifest['kind'].lower()}s", manifest)
    return space.sandbox.write_kubeconfig(tmp_path / "kubeconfig", space.token("dask-adapt"), space.name)


@pytest.fixture
def adapt(space, kubeconfig, tmp_path):
    def start(*flags, env=None):
        scheduler = f"--scheduler={space.scheduler_ip(labels='app=dask-scheduler')}"
        arguments = ("adapt", "--target=deployment/worker", scheduler, f"--kubeconfig={kubeconfig}", *flags)
        return space.enter_context(Service(tmp_path / "adapt.log", *arguments, env=env))

    return start


def test_the_example_grows_and_shrinks_and_loses_nothing(space, gate):
    space.kubectl("apply", "-f", str(EXAMPLE))
    client = space.connect(1, labels="app=dask-scheduler")
    tasks = gate.submit(client, 60)
    until("three at work", lambda: gate.starts == 3)
    finish(gate, tasks)
    wait_for_size(space, 1)
    assert (gate.starts, lost(client, tasks)) == (60, 0)
    assert len(space.wait_for_events("WorkerRetired", 2)) == 2
    assert space.events("WrongPodRemoved") == []


def test_with_no_flag_scattered_data_has_a_backup_and_crowded_tasks_finish(space, adapt, gate):
    nannied = specs.workers(2, "dask:8786", "--nthreads=4", "--memory-limit=250MB", name=(), nanny=True)
    client = start_dask(space, 2, args=nannied["spec"]["containers"][0]["args"])
    adapt("--minimum=2", "--maximum=2")
    data = client.scatter(b"irreplaceable")
    wait_for_backups(client, [data])
    wait_for_orders(client)
    crowded = min(client.nthreads())
    assert ended(hogs(client, gate, 70, count=4, workers=[crowded], allow_other_workers=True)) == {"finished"}
    assert "tried again one at a time" in space.wait_for_events("WorkerDied")[0]
    assert data.result() == b"irreplaceable"


@contextmanager
def adapt_paused(space):
    """Stops the example's `adapt` container for a while. Its process is the one that writes its log."""
    (log,) = (space.sandbox.directory / "pods" / space.name).glob("*/adapt.log")

    def writes_the_log(process):
        with suppress(OSError):
            return os.path.samefile(f"/proc/{process.pid}/fd/1", log)

    (process,) = filter(writes_the_log, psutil.process_iter())
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_the_example_drains_on_a_rollout_and_on_kubectl_scale_and_admits_only_its_namespace(space, tmp_path):
    def drains(*command):
        """Each worker holds the only copy of a task's result, and runs another task until its pod is cordoned."""
        gate, before = Gate(tmp_path), space.names("pods", "app=dask-worker")
        results = [client.submit(os.urandom, 1000, workers=[each], pure=False) for each in client.nthreads()]
        until("the results", lambda: all(result.done() for result in results))
        tasks = gate.occupy(client)
        with adapt_paused(space):  # or it may restore the minimum before Kubernetes has seen the lower count
            space.kubectl(*command)
            until("a pod to be stopped", lambda: "deletionTimestamp" in str(space.list("pods")))
        until("a cordon", lambda: "closing_gracefully" in str(client.scheduler_info()["workers"]))
        finish(gate, tasks)
        until("the old pods to go", lambda: before.isdisjoint(space.names("pods", "app=dask-worker")))
        return (gate.starts, lost(client, results + tasks)) == (len(tasks), 0)

    space.kubectl("apply", "-f", str(EXAMPLE))
    client = space.connect(1, labels="app=dask-scheduler")
    assert drains("set", "image", "deployment/worker", f"worker={specs.IMAGE.replace('latest', 'next')}")
    assert drains("scale", "deployment/worker", "--replicas=0")
    assert space.events("NoPreStopHook") == space.events("WorkerLost") == []

    policy = json.loads(space.kubectl("get", "networkpolicy/dask", "--output=json"))["spec"]
    (selector,) = policy["podSelector"]["matchExpressions"]
    assert {each["metadata"]["labels"][selector["key"]] for each in space.list("pods")} == set(selector["values"])
    assert (policy["policyTypes"], policy["ingress"]) == (["Ingress"], [{"from": [{"podSelector": {}}]}])


def test_it_removes_the_very_pod_that_retired_and_finds_the_http_api(space, adapt, gate):
    routes = {specs.ROUTES: '["distributed.http.scheduler.api"]'}
    client = start_dask(space, 3, "--dashboard-address=:9999", "--dashboard-prefix=/dask", scheduler_env=routes)
    busy = sorted(client.nthreads())[1]
    results, tasks = make_results(client), gate.submit(client, 1, workers=[busy])
    until("the task", lambda: gate.starts)
    sidecar = adapt(*QUICK, env={"DASK_AUTOSCALER_MAXIMUM": "3"})
    wait_for_size(space, 1)
    assert (list(client.nthreads()), lost(client, results), gate.starts, tasks[0].done()) == ([busy], 0, 1, False)
    assert sidecar.metric("retirements_total", transport="http", outcome="retired") == 2
    assert space.events("DefaultMaximum") == []


def test_it_waits_while_kubernetes_would_take_an_unready_pod_that_is_at_work(space, adapt, gate):
    probe = {"exec": {"command": ["sh", "-c", "! test -e $HOME/unready"]}}
    client = start_dask(space, 2, readinessProbe=probe)
    busy = next(iter(client.nthreads()))
    tasks = gate.submit(client, 1, workers=[busy])
    (home,) = client.run(os.getenv, "HOME", workers=[busy]).values()
    os.mknod(f"{home}/unready")
    until(
        "one unready",
        lambda: sorted(each["status"]["conditions"][0]["status"] for each in worker_pods(space)) == ["False", "True"],
    )
    adapt(*QUICK).wait_for_log("cannot go yet: it is running 1 task")
    os.unlink(f"{home}/unready")
    wait_for_size(space, 1)
    assert (list(client.nthreads()), gate.starts, tasks[0].done()) == ([busy], 1, False)


def test_it_waits_for_a_rollout(space, adapt):
    client = start_dask(space, 2)
    results = make_results(client)
    space.patch("deployments", "worker", {"spec": {"template": {"spec": specs.NOWHERE}}})
    until("the new pod", lambda: len(worker_pods(space)) == 3)
    adapt("--minimum=1", *QUICK).wait_for_log("a rollout of the Deployment is under way")
    assert replicas(space) == 2
    space.patch("deployments", "worker", {"spec": {"template": {"spec": {"nodeSelector": None}}}})
    wait_for_size(space, 1)
    assert lost(client, results) == 0


def test_a_lower_maximum_waits_for_tasks_across_a_restart(space, adapt, gate):
    client = start_dask(space, 2)
    tasks = gate.occupy(client)
    sidecar = adapt("--maximum=1")
    until("a cordon", lambda: "closing_gracefully" in str(client.scheduler_info()["workers"]))
    sidecar.process.send_signal(signal.SIGTERM)
    assert sidecar.process.wait(60) == 0
    sidecar.start()
    finish(gate, tasks)
    wait_for_size(space, 1)
    assert (gate.starts, lost(client, tasks)) == (2, 0)


def test_it_stays_ready_and_carries_on_through_scheduler_and_api_server_restarts(control_plane, space, adapt):
    client = start_dask(space, 0, image=specs.MISSING_IMAGE)
    sidecar = adapt("--maximum=1")
    sidecar.wait_for_log("no task needs a pod")
    psutil.Process(client.run_on_scheduler(os.getpid)).kill()
    client.close()
    with api_server_down(control_plane):
        until("it to notice", lambda: sidecar.metric("scheduler_errors_total"))
        sidecar.wait_for_log("cannot watch")
        assert sidecar.probe("/readyz") == 200
    waiting = space.connect(0, labels="app=dask-scheduler").submit(abs, -1)
    until("a pod to be asked for", lambda: replicas(space) == 1)
    assert not waiting.done()


def test_it_changes_nothing_in_a_dry_run_or_beside_an_hpa(space, adapt):
    tasks = start_dask(space, 0).map(abs, range(100))
    dry = adapt("--dry-run", "--maximum=2")
    dry.wait_for_log("Would go from 0 to 2")
    dry.kill()
    assert [each["verb"] for each in space.requests() if each["verb"] not in ("get", "list")] == []

    add_hpa(space)
    adapt("--maximum=2")
    assert "HorizontalPodAutoscaler cpu" in space.wait_for_events("AlreadyGoverned")[0]
    assert (replicas(space), tasks[0].done()) == (0, False)


def test_it_moves_no_task_while_another_autoscaler_governs(space, adapt, gate):
    """Dask itself leaves the second task where it is: that worker has a thread for it, though no GPU."""
    worker = specs.workers(2, "dask:8786", "--nthreads=4", "--resources=GPU=1", name=())["spec"]["containers"][0]
    client = start_dask(space, 2, args=worker["args"])
    adapt("--minimum=2", "--maximum=2").wait_for_log("the minimum is 2")
    add_hpa(space)
    space.wait_for_events("AlreadyGoverned")
    first = next(iter(client.nthreads()))
    tasks = gate.submit(client, 2, resources={"GPU": 1}, workers=[first], allow_other_workers=True)
    until("the first task", lambda: gate.starts)
    stays("the second task", lambda: gate.starts == 1, seconds=2)
    space.delete("horizontalpodautoscalers", "cpu")
    until("the second task to be moved", lambda: gate.starts == 2)
    finish(gate, tasks)


def test_a_missing_target_or_permission_is_one_line(space, kubeconfig):
    start = ("adapt", "--target=deployment/worker", f"--kubeconfig={kubeconfig}", "--listen=127.0.0.1:0")
    assert f"there is no Deployment 'worker' in namespace {space.name}: create it" in complaint(*start)
    assert "missing RBAC permission to create events" in complaint(*start, "--namespace=default")


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ([], "--target is missing: give deployment/NAME"),
        (["--target=statefulset/a"], "not supported: give deployment/NAME or daskworkergroup/NAME"),
        (["--target=deployment/a,b=c"], "not a Kubernetes name"),
        (["--target=deployment/a", "--minimum=3", "--maximum=2"], "--minimum: 3 is above the maximum of 2"),
        (["--target=deployment/a", "--drain-timeout=soon"], "--drain-timeout: 'soon' is not a duration"),
        (["--target=deployment/a", "--scheduler=tls://localhost"], "needs a client certificate"),
    ],
)
def test_a_bad_flag_is_one_line_that_names_the_fix(flags, fix):
    assert fix in complaint("adapt", "--listen=127.0.0.1:0", *flags)


def test_it_warns_once_of_a_missing_hook_and_with_the_examples_a_deleted_pod_hands_over(space, adapt):
    def set_hook(hook):
        change = [{"op": "add", "path": "/spec/template/spec/containers/0/lifecycle", "value": hook}]
        space.kubectl("patch", "deployment/worker", "--type=json", f"--patch={json.dumps(change)}")

    def warnings():
        return sum(each["count"] for each in space.list("events") if each["reason"] == "NoPreStopHook")

    hook = example_worker()["lifecycle"]
    client = start_dask(space, 0)
    adapt("--minimum=1")
    assert "Container worker has no preStop hook" in space.wait_for_events("NoPreStopHook")[0]
    (hookless,) = until("a worker", client.nthreads)
    set_hook(hook)
    until("a new worker alone", lambda: len(worker_pods(space)) == 1 and client.nthreads().keys() - {hookless})

    results, deleted = make_results(client), worker_pods(space)[0]["metadata"]["name"]
    space.delete("pods", deleted)
    until("the pod to go", lambda: not space.find("pods", deleted))
    assert (lost(client, results), warnings()) == (0, 1)
    set_hook({})
    until("a second warning", lambda: warnings() == 2)


@pytest.mark.parametrize("seed", [0, *map(in_soak, range(1, 6))])
def test_churn_loses_nothing(space, adapt, tmp_path, seed):
    chance = Random(seed)
    # The example's hook cannot save a worker that connects between its one look and SIGTERM, as the docs say.
    churn = Churn(start_dask(space, 2, lifecycle=example_worker()["lifecycle"]), tmp_path, warm_up=1.5)
    service = adapt("--minimum=1", "--maximum=2", *QUICK)
    service.wait_until_ready()

    def evict(most):
        for pod in [each for each in worker_pods(space) if "deletionTimestamp" not in each["metadata"]][:most]:
            space.evict(pod["metadata"]["name"])

    steps = [
        lambda: space.patch("deployments", "worker", {"spec": {"replicas": chance.randint(1, 2)}}),
        lambda: space.kubectl("set", "env", "deployment/worker", f"REVISION={seed}"),
        lambda: evict(1),
        lambda: evict(9),
        service.restart,
    ]
    churn.play(chance.sample(steps, len(steps)))
    wait_for_size(space, 1)
    assert churn.losses() == {"results": 0, "tasks run twice": 0}


def test_its_own_scalings_from_zero_are_nobody_elses_and_it_tells_clients_of_them(space, adapt, capfd):
    client = start_dask(space, 1)
    adapt("--maximum=1", "--client-messages=All", *QUICK)
    wait_for_size(space, 0)
    assert client.submit(abs, -1).result(timeout=90) == 1
    wait_for_size(space, 0)
    assert space.events("ResizedByOrder") == []
    assert "dask-autoscaler: worker goes from 0 to 1 pod" in capfd.readouterr().err
    space.kubectl("scale", "deployment/worker", "--replicas=1")
    assert "set replicas to 1" in space.wait_for_events("ResizedByOrder")[0]
