"""Spec changes take effect, and cost no work."""

import re

from harness.specs import IMAGE, MISSING_IMAGE, env_of, scheduler, workers
from harness.waiting import until
from tests.support.work import finish, lost, make_results, wait_for_polls

CLUSTER = ("daskclusters", "c")


def releases(pods):
    return sorted(env_of(pod).get("RELEASE") for pod in pods)


def test_workers_roll_within_their_surge_and_keep_tasks_and_results(space, gate):
    space.cluster(workers(2, env={"RELEASE": "1"}))
    client = space.connect(2)
    results, tasks = make_results(client), gate.occupy(client)
    space.edit(worker=workers(2, env={"RELEASE": "2"}))
    space.wait_for("daskworkergroups", "c-default", "Draining", True, saying="running 1 task")
    assert len(client.nthreads()) == 3
    for waiting in (("daskworkergroups", "c-default"), CLUSTER):
        message = space.wait_for(*waiting, "UpToDate", False, "RollingOut", "no deadline")
        assert re.search(r"waiting for pod c-default-worker-\S+, with no deadline, .*: it is running 1 task", message)
    space.edit(worker={"drainTimeout": "1h"})
    space.wait_for(*CLUSTER, "UpToDate", False, "RollingOut", "up to the drainTimeout of 1h")
    finish(gate, tasks)

    def rolled():
        assert len(space.deployments()) <= 3
        assert len(client.nthreads()) >= 2
        return releases(space.pods()) == ["2", "2"]

    until("two new pods and no other", rolled, every=0.1)
    assert (gate.starts, lost(client, results + tasks)) == (2, 0)
    space.wait_for(*CLUSTER, "UpToDate", True)


def test_a_full_quota_holds_up_a_rollout_only_if_max_unavailable_is_set(space):
    space.cluster(workers(2, env={"RELEASE": "1"}, maxUnavailable=0))
    client = space.connect(2)
    results = make_results(client)
    space.post("resourcequotas", {"metadata": {"name": "team"}, "spec": {"hard": {"pods": 3}}})
    until("a full quota", lambda: space.get("resourcequotas", "team")["status"].get("used") == {"pods": "3"})
    space.edit(worker=workers(2, env={"RELEASE": "2"}))
    space.wait_for(*CLUSTER, "UpToDate", False, "RolloutStalled", "raise the quota")
    assert releases(space.pods()) == ["1", "1"]
    space.edit(worker={"maxUnavailable": None})
    until("two new pods and no other", lambda: releases(space.pods()) == ["2", "2"])
    assert lost(client, results) == 0


def test_a_bad_image_stalls_the_rollout_and_reverting_recovers(space):
    space.cluster(workers(1))
    client = space.connect(1)
    results, working = make_results(client), space.deployments()
    space.edit(worker=workers(1, image=MISSING_IMAGE))
    assert MISSING_IMAGE in space.wait_for(*CLUSTER, "UpToDate", False, "RolloutStalled")
    space.edit(worker=workers(1))
    space.wait_for(*CLUSTER, "UpToDate", True)
    until("the first pod alone", lambda: space.deployments() == working)
    assert lost(client, results) == 0


def test_a_scheduler_is_replaced_only_when_idle_and_its_workers_wait_for_it(space, gate):
    newer = IMAGE.replace("latest", "next")
    space.cluster(workers(1))
    client = space.connect(1)
    tasks, pods = gate.occupy(client), space.names("pods")
    space.edit(scheduler=scheduler(image=newer), worker=workers(1, image=newer))
    space.wait_for(*CLUSTER, "UpToDate", False, "SchedulerUpdatePending", "tasks are running")
    finish(gate, tasks)
    space.wait_for(*CLUSTER, "UpToDate", False, "SchedulerUpdatePending", "results are held")
    assert (space.names("pods"), gate.starts, lost(client, tasks)) == (pods, 1, 0)

    client.close()

    def replaced():
        assert sum(each["status"]["phase"] == "Running" for each in space.scheduler_pods()) <= 1
        return [each["spec"]["containers"][0]["image"] for each in space.list("pods")] == [newer, newer]

    until("both on the new image", replaced, every=0.1)
    assert space.connect(1).submit(abs, -1).result() == 1


def test_a_task_that_comes_as_the_trial_ends_keeps_the_scheduler(space, tmp_path):
    space.cluster(workers(0))
    client, (working,) = space.connect(0), space.names("pods")
    changed, ready = scheduler(), tmp_path / "ready"
    changed["spec"]["containers"][0]["readinessProbe"] = {"exec": {"command": ["test", "-e", str(ready)]}}
    space.edit(scheduler=changed)
    space.wait_for(*CLUSTER, "UpToDate", False, "SchedulerUpdatePending", "a trial pod")
    wait_for_polls(client, 3)
    task = client.submit(abs, -1)
    until("the task", lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    ready.touch()
    space.wait_for(*CLUSTER, "UpToDate", False, "SchedulerUpdatePending", "tasks are running")
    assert (task.status, space.scheduler_pods()[0]["metadata"]["name"]) == ("pending", working)


def test_the_update_policy_can_wait_for_clients_or_for_nothing(space):
    space.cluster(workers(0), scheduler(env={"RELEASE": "1"}, updatePolicy="WhenDisconnected"))
    client = space.connect(0)
    space.edit(scheduler=scheduler(env={"RELEASE": "2"}))
    space.wait_for(*CLUSTER, "UpToDate", False, "SchedulerUpdatePending", "a client is connected")
    client.close()
    until("the second", lambda: releases(space.scheduler_pods()) == ["2"])

    waiting = space.connect(0).submit(abs, -1)
    space.edit(scheduler=scheduler(env={"RELEASE": "3"}, updatePolicy="Immediate"))
    until("the third", lambda: releases(space.scheduler_pods()) == ["3"])
    assert waiting.status != "finished"


def test_a_broken_scheduler_is_replaced_at_once(space):
    space.cluster(workers(0), scheduler(image=MISSING_IMAGE))
    space.wait_for(*CLUSTER, "Ready", False, "ImagePullBackOff")
    space.edit(scheduler=scheduler())
    space.wait_for(*CLUSTER, "Ready", True)
    assert len(space.wait_for_events("SchedulerReplaced")) == 1
