"""A drain waits for tasks, shuffles and memory headroom, until its deadline."""

import numpy as np
import pytest
from dask import array, config

from harness.specs import BLOCKED_HANDLERS, scheduler, workers
from harness.waiting import until
from tests.support.work import finish, lost, make_results

GROUP = ("daskworkergroups", "c-default")


def draining(space):
    deployments = (each["metadata"] for each in space.list("deployments"))
    return {each["name"] for each in deployments if "autoscaler.dask.org/drain" in each["annotations"]}


@pytest.mark.parametrize(
    "scheduling",
    [scheduler(), scheduler(httpApi=True, env={BLOCKED_HANDLERS: '["retire_workers"]'})],
    ids=["cordon", "only-http"],
)
def test_running_tasks_finish_and_none_starts_twice(space, gate, scheduling):
    space.cluster(workers(2), scheduling)
    client = space.connect(2)
    results, tasks = make_results(client), gate.occupy(client)
    space.scale(1)
    space.wait_for(*GROUP, "Draining", True, saying="it is running 1 task")
    assert len(space.deployments()) == 2
    finish(gate, tasks)
    space.wait_for_size(1)
    assert (gate.starts, lost(client, results + tasks)) == (2, 0)


def test_a_seceded_task_is_waited_for(space, gate):
    space.cluster(workers(2))
    client = space.connect(2)
    tasks = gate.occupy(client, secede=True)
    space.scale(1)
    space.wait_for(*GROUP, "Draining", True, saying="seceded")
    finish(gate, tasks)
    space.wait_for_size(1)
    assert (gate.starts, lost(client, tasks)) == (2, 0)


def test_a_shuffle_is_waited_for_and_not_restarted(space, gate):
    space.cluster(workers(2))
    client, hold = space.connect(2), gate.task()

    def hold_one_chunk(chunk, block_id=None):
        return hold(chunk) if block_id == (7, 0) else chunk

    ones = array.ones((8, 8), chunks=(1, 8)).map_blocks(hold_one_chunk, meta=np.empty((0, 0)))
    with config.set({"array.chunk-size": "64B"}):  # or the chunks would be merged before the shuffle
        total = client.compute(ones.rechunk((8, 1), method="p2p").sum())
    until(
        "the shuffle", lambda: client.run_on_scheduler(lambda dask_scheduler: not dask_scheduler.workers_to_close(n=2))
    )
    until("the held chunk", lambda: gate.starts)
    space.scale(1)
    space.wait_for(*GROUP, "Draining", True, saying="shuffle")
    gate.open()
    assert total.result(timeout=90) == 64
    space.wait_for_size(1)
    assert (gate.starts, lost(client, [total])) == (1, 0)


def test_a_refused_candidate_is_kept_and_the_next_one_goes(space):
    class Counter:
        count = 0

    space.cluster(workers(2))
    client = space.connect(2)
    host, other = client.nthreads()
    actor = client.submit(Counter, actor=True, workers=[host])
    until("the actor", actor.done)
    results = [client.scatter(bytes(1_000_000), workers=[other])]  # so that the actor's host ranks first
    space.scale(1)
    space.wait_for_size(1)
    assert list(client.nthreads()) == [host]
    assert lost(client, [actor, *results]) == 0
    assert host in space.wait_for_events("RetirementRefused")[0]


def test_results_that_would_not_fit_hold_their_pod(space):
    space.cluster(workers(2, "--memory-limit", "500MB"))
    client = space.connect(2)
    results = [client.submit(np.ones, 20_000_000, workers=[each], pure=False) for each in client.nthreads()]

    def reported():
        return all(each["metrics"]["managed_bytes"] > 1e8 for each in client.scheduler_info()["workers"].values())

    until("the heartbeats", reported)
    space.scale(1)
    space.wait_for(*GROUP, "Draining", True, "NoCandidate", "160.0 MB of results would not fit")
    assert lost(client, results) == 0
    client.cancel(results)
    space.wait_for_size(1)


def test_past_the_timeout_the_pod_goes_and_a_warning_says_what_was_dropped(space, gate):
    space.cluster(workers(2, drainTimeout=3))
    client = space.connect(2)
    results, tasks = make_results(client), gate.occupy(client)
    space.scale(1)
    assert "dropped 1 running task and 0 results" in space.wait_for_events("DrainTimedOut")[0]
    until("1 Deployment", lambda: len(space.deployments()) == 1)
    finish(gate, tasks)
    assert (gate.starts, lost(client, results + tasks)) == (3, 0)


def test_a_successor_finishes_the_same_drain_and_starts_no_other(space, operator, gate):
    space.cluster(workers(2))
    client = space.connect(2)
    tasks, before = gate.occupy(client), space.deployments()
    space.scale(1)
    space.wait_for(*GROUP, "Draining", True, "Draining", "running 1 task")
    chosen = draining(space)
    operator.restart()
    operator.wait_until_ready()
    space.wait_until_quiet(1)
    assert draining(space) == chosen
    finish(gate, tasks)
    space.wait_for_size(1)
    assert space.deployments() == before - chosen
    assert (gate.starts, lost(client, tasks)) == (2, 0)


def test_raising_the_count_again_brings_capacity_back_at_once_and_lifts_the_deadline(space, gate):
    space.cluster(workers(2))
    client = space.connect(2)
    tasks = gate.occupy(client)
    space.scale(1)
    space.wait_for(*GROUP, "Draining", True, "Draining", "running 1 task")
    space.scale(2)
    assert client.submit(abs, -1).result(timeout=90) == 1  # both old workers are still occupied
    space.edit(worker={"drainTimeout": 0})
    space.wait_until_quiet(1)
    finish(gate, tasks)
    space.wait_for_size(2)
    assert (gate.starts, lost(client, tasks)) == (2, 0)


def test_deleting_a_group_drains_it(space, gate):
    space.cluster(workers(1))
    space.group("extra", workers(1, "--memory-limit", "auto"))
    client = space.connect(2)
    results, tasks = make_results(client), gate.occupy(client)
    until("the finalizer", lambda: space.get("daskworkergroups", "extra")["metadata"].get("finalizers"))
    space.delete("daskworkergroups", "extra")
    space.wait_for("daskworkergroups", "extra", "Draining", True, saying="running 1 task")
    finish(gate, tasks)
    until("the group to go", lambda: not space.find("daskworkergroups", "extra"))
    assert (gate.starts, lost(client, results + tasks)) == (2, 0)
    assert "resources.limits.memory" in space.wait_for_events("NoMemoryLimit")[0]


@pytest.mark.parametrize("what", ["cluster", "namespace"])
def test_deleting_everything_does_not_wait_for_a_drain(space, gate, what):
    space.cluster(workers(0))
    space.group("extra", workers(1, pod_fields={"terminationGracePeriodSeconds": 600 if what == "cluster" else 2}))
    client = space.connect(1)
    tasks = gate.occupy(client)
    until("the finalizer", lambda: space.get("daskworkergroups", "extra")["metadata"].get("finalizers"))
    space.call("DELETE", space.path("daskclusters", "c") if what == "cluster" else f"/api/v1/namespaces/{space.name}")
    until("the groups to go", lambda: not space.list("daskworkergroups") and not space.list("deployments"))
    assert tasks[0].status != "finished"
    gate.open()  # Dask itself does not exit while a task runs
    until("the workers' hooks to let go", lambda: not space.pods("extra"))
