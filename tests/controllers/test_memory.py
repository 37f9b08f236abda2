"""Tasks that really run out of memory, and nannies that really kill their workers."""

import os
import signal
import time

import dask.array
import pytest
from distributed import KilledWorker, get_worker

from harness.program import run
from harness.specs import NOWHERE, pod, workers
from harness.waiting import until
from tests.support.work import ended, hogs, lost, wait_for_orders

GROUP = ("daskworkergroups", "c-default")
MB = 10**6


def bounded(replicas, **settings):
    """An idle worker takes about 70 MB of its 200."""
    return workers(replicas, "--memory-limit", "200MB", nanny=True, **settings)


def dask_limits(client):
    return sorted(each["memory_limit"] // MB for each in client.scheduler_info()["workers"].values())


def connect_once_protected(space):
    """The condition can be True before the probe is installed, and a death before that is left to Dask."""
    client = space.connect(1)
    space.wait_for(*GROUP, "MemoryRecovery", True, "Ready")
    wait_for_orders(client)
    return client


def test_with_nothing_set_crowded_tasks_and_bystanders_finish_and_only_a_hopeless_task_fails(space, gate):
    space.cluster(workers(1, "--memory-limit", "200MB", "--nthreads", "4", nanny=True))
    client = space.connect(1)
    wait_for_orders(client)
    assert not client.run_on_scheduler(lambda dask_scheduler: "is_rootish" in vars(dask_scheduler))
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 1))
    assert ended(hogs(client, gate, 70, count=4)) == {"finished"}
    assert "tried again one at a time" in space.wait_for_events("WorkerDied")[0]

    bystanders = client.map(time.sleep, [1, 1], pure=False)
    hopeless = client.submit(lambda: (b"x" * (400 * MB), time.sleep(60)))
    assert (ended([hopeless]), ended(bystanders)) == ({"error"}, {"finished"})
    (warning,) = space.wait_for_events("MemoryExhausted")
    assert "does not fit in a worker even alone: set spec.worker.maxMemory" in warning
    assert dask_limits(client) in ([], [200])


def test_like_tasks_follow_the_first_to_a_larger_pod_which_then_hands_over_and_goes(space, gate):
    space.provide_node()
    space.cluster(bounded(1, maxMemory="1G", pod_fields=space.on_scarce_node))
    space.autoscale(1, 2, scaleDownDelay="1s")
    client = connect_once_protected(space)
    space.withdraw_node()  # a second pod that joined before the first death would begin a task too, and die of it
    tasks = hogs(client, gate, 180, count=3)
    space.wait_for_events("MemoryRaised")
    space.provide_node()

    assert (ended(tasks), gate.starts) == ({"finished"}, 4)
    (raised,), (died,) = space.events("MemoryRaised"), space.events("WorkerDied")
    assert "a worker of 200M to itself, so it and similar tasks get pods with 400M" in raised
    assert all(words in died for words in ("its nanny killed it", "a limit of 200.0 MB", "1 task of hungry"))
    # Ordinary pods may go as idle while the larger ones work.
    until("a larger pod to go", lambda: any("(oversized)" in each for each in space.events("WorkerRetired")))
    until("one ordinary worker", lambda: dask_limits(client) == [200])
    space.wait_for_size(1)
    assert (dask_limits(client), space.replicas(), lost(client, tasks)) == ([200], 1, 0)


def test_in_a_group_of_fixed_size_a_hopeless_task_fails_and_a_segfault_raises_nothing(space, gate, tmp_path):
    space.cluster(bounded(1, maxMemory="300M"))
    client = connect_once_protected(space)
    crashed = tmp_path / "crashed"

    def crash_once():
        if not crashed.exists():
            crashed.touch()
            os.kill(os.getpid(), signal.SIGSEGV)

    assert ended([client.submit(crash_once)]) == {"finished"}
    assert "it did not run out of memory" in space.wait_for_events("WorkerDied")[0]
    assert (space.events("MemoryRaised"), len(space.deployments())) == ([], 1)

    (hopeless,) = hogs(client, gate, 400)
    space.wait_for(*GROUP, "MemoryRecovery", True, "LargerPods", saying="1 pod with 300M")
    assert space.replicas() == 1
    ended([hopeless])
    with pytest.raises(KilledWorker):
        hopeless.result()
    (warning,) = space.wait_for_events("MemoryExhausted")
    assert f"{hopeless.key} failed, because it does not fit in the maxMemory of 300M" in warning

    def advice():
        where = (f"--kubeconfig={space.sandbox.kubeconfig}", f"--namespace={space.name}")
        return " ".join(run("report", "c", *where).stdout.split())

    space.delete("daskclusters", "c")  # which has its usage written
    until("the report", lambda: "1 task failed for lack of memory with a maxMemory of 300M" in advice(), every=1)


def test_a_task_whose_inputs_do_not_fit_gets_a_larger_pod_with_no_death(space):
    class Large:
        def __sizeof__(self):
            return 100 * MB

    space.cluster(bounded(1, maxMemory="1G"))
    client = connect_once_protected(space)
    until(
        "the probe's orders",
        lambda: client.run_on_scheduler(lambda dask_scheduler: "is_rootish" in vars(dask_scheduler)),
    )
    total = client.submit(len, client.map(lambda _: Large(), range(3)))

    assert (ended([total]), total.result(), space.events("WorkerDied")) == ({"finished"}, 3, [])
    (raised,) = space.wait_for_events("MemoryRaised")
    assert "a task of len are more than its worker can hold, so it gets a pod with 400M" in raised


def test_a_task_fails_when_no_node_takes_its_larger_pod(space, gate):
    spec = bounded(1, maxMemory="1G", pendingTimeout="2s", pod_fields=space.on_scarce_node)
    space.provide_node()
    space.cluster(spec)
    client = connect_once_protected(space)
    space.withdraw_node()

    assert ended(hogs(client, gate, 180)) == {"error"}
    (warning,) = space.wait_for_events("MemoryExhausted")
    assert "no pod with 400M came within the pendingTimeout of 2s" in warning
    space.wait_for_size(1)


def test_a_shuffle_whose_output_does_not_fit_fails_and_holds_up_no_later_one(space):
    def shuffled(megabytes):
        def hungry(block):
            held = b"x" * (megabytes * MB)
            time.sleep(0.6 if megabytes else 0)
            return block + 0 * len(held)

        with dask.config.set({"array.chunk-size": "16B"}):  # or the chunks would be merged before the shuffle
            array = dask.array.ones((2, 2), chunks=(1, 2)).rechunk((2, 1), method="p2p")
            return client.compute(array.map_blocks(hungry, meta=array._meta).sum())

    space.cluster(workers(1, "--memory-limit", "400MB", nanny=True, maxMemory="2G"))
    client = connect_once_protected(space)
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 1))

    assert ended([shuffled(400)]) == {"error"}
    assert "a shuffle pins it to its worker" in space.wait_for_events("MemoryExhausted")[0]
    assert (ended([shuffled(0)]), space.events("MemoryRaised")) == ({"finished"}, [])


def test_a_remembered_need_whose_pod_gets_no_node_holds_up_no_task(space, gate):
    spec = bounded(1, maxMemory="1G", pod_fields=space.on_scarce_node)
    space.provide_node()
    space.cluster(spec)
    client = connect_once_protected(space)
    assert ended(hogs(client, gate, 180)) == {"finished"}
    client.close()
    space.delete("daskclusters", "c")
    until("its record", lambda: not space.list("pods") and "hungry" in str(space.list("daskusagerecords")))

    space.cluster(spec)
    client = space.connect(1)
    until(
        "the remembered need",
        lambda: client.run_on_scheduler(lambda dask_scheduler: "is_rootish" in vars(dask_scheduler)),
    )
    space.withdraw_node()
    tasks = hogs(client, gate, 1)
    space.wait_for(*GROUP, "MemoryRecovery", True, "LargerPods")
    assert ended(tasks) == {"finished"}


def add_limit_range(space, limit, request):
    limits = [{"type": "Container", "default": {"memory": limit}, "defaultRequest": {"memory": request}}]
    space.post("limitranges", {"metadata": {"name": "defaults"}, "spec": {"limits": limits}})


@pytest.mark.parametrize("replicas", [0, 1])
def test_a_limit_from_a_limit_range_is_one_that_max_memory_can_raise(space, replicas):
    add_limit_range(space, "600M", "300M")
    worker = {"replicas": replicas, "spec": pod("worker", ["dask", "worker"]) | NOWHERE, "maxMemory": "500M"}
    # With no worker, the scheduler's pod shows the default. This one has a limit of its own, and so shows nothing.
    limited = {"spec": pod("scheduler", ["dask", "scheduler"], resources={"limits": {"memory": "1G"}}) | NOWHERE}
    space.cluster(worker, limited if replicas else None)
    space.autoscale(replicas, 1)
    space.wait_for(*GROUP, "MemoryRecovery", False, "MaxMemoryTooLow", saying="the pod's own 600M")


def test_a_kill_that_is_reported_as_an_error_gets_a_pod_above_the_limit_ranges_default(space):
    def too_large_for_ordinary():
        if get_worker().memory_manager.memory_limit < 400 * MB:
            os.kill(os.getpid(), signal.SIGKILL)

    add_limit_range(space, "300M", "100M")
    space.cluster(workers(1, "--memory-limit", "200MB", maxMemory="1G"))
    client = connect_once_protected(space)

    assert ended([client.submit(too_large_for_ordinary)]) == {"finished"}
    assert any("probably ran out of memory" in each for each in space.events("WorkerDied"))
    templates = (each["spec"]["template"] for each in space.list("deployments"))
    raised = {"requests": {"memory": "200M"}, "limits": {"memory": "600M"}}
    assert raised in [each["spec"]["containers"][0]["resources"] for each in templates]


def test_a_task_gets_its_larger_pod_although_the_probe_cannot_count_the_load(space, gate):
    def break_the_counter(dask_scheduler):
        probe = next(each for name, each in dask_scheduler.plugins.items() if name.startswith("dask-autoscaler"))
        probe.counter._tally.note = lambda *_: 1 / 0

    space.cluster(bounded(1, maxMemory="1G"))
    space.autoscale(1, 2)
    client = space.connect(1)
    space.wait_for("daskautoscalers", "c", "SeesGraph", True)
    client.run_on_scheduler(break_the_counter)
    assert ended(hogs(client, gate, 180)) == {"finished"}
    space.wait_for("daskautoscalers", "c", "SeesGraph", False, saying="ZeroDivisionError")
