"""What someone sees and can do who has only a Dask client."""

import os
import signal

import pytest

from harness.specs import workers
from harness.waiting import until
from tests.support.marks import in_soak


def printed(capfd, words, lines):
    def has_it():
        lines.extend(each for each in capfd.readouterr().err.splitlines() if each.startswith("dask-autoscaler:"))
        return any(words in line for line in lines)

    until(f"a line with {words!r}", has_it)


def test_a_client_is_told_of_a_quota_once_and_again_when_it_clears(space, capfd):
    space.cluster(workers(0))
    client, lines = space.connect(0), []
    space.post("resourcequotas", {"metadata": {"name": "full"}, "spec": {"hard": {"pods": "1"}}})
    until("the quota", lambda: space.status("resourcequotas", "full").get("used"))
    space.autoscale(0, 1)
    task = client.submit(abs, -1)
    printed(capfd, "a quota holds back the worker pods of c-default", lines)
    (group,) = client.get_metadata("dask-autoscaler-status")["groups"]
    assert (group["name"], group["joined"], group["problems"][0]["reason"]) == ("c-default", 0, "QuotaExceeded")

    space.delete("resourcequotas", "full")
    printed(capfd, "the quota no longer holds back c-default", lines)
    assert (task.result(), len(lines)) == (1, 2)


def test_a_scatter_gets_a_pod_and_a_client_is_warned_of_the_idle_timeout(space, capfd):
    space.cluster(workers(0), clientMessages="All")
    space.autoscale(0, 2)
    space.wait_for_reason("no task needs a pod")
    client, lines = space.connect(0), []
    data = client.scatter(1, timeout=90)
    printed(capfd, "goes from 0 to 1 pod: a client is waiting for a worker to scatter data to; they should be", lines)
    assert client.submit(abs, data).result() == 1
    space.edit(idleTimeout=6)
    printed(capfd, "its idleTimeout has it deleted", lines)


@pytest.mark.parametrize("action", ["Suspend", "Delete", in_soak("Restart")])
def test_a_shutdown_does_what_the_cluster_says_and_is_no_loss(space, action):
    space.cluster(workers(0), onShutdown=action)
    client = space.connect(0)
    until("the operator to know it", lambda: space.status().get("scheduler", {}).get("instance"))
    # A scheduler's first answer can come over HTTP, before the probe that notes a shutdown is in.
    until("the probe", lambda: client.get_events("dask-autoscaler"))
    client.shutdown()
    space.wait_for_events("ShutDown")
    if action == "Restart":
        until("the next", lambda: space.status().get("scheduler", {}).get("instance", "").endswith("/1"))
    else:
        until("no pod", lambda: not space.list("pods"))
    assert [each["spec"].get("suspend") for each in space.list("daskclusters")] == {
        "Suspend": [True],
        "Delete": [],
        "Restart": [None],
    }[action]
    assert space.events("SchedulerLost") == []


def test_a_scheduler_that_is_told_to_stop_and_exits_well_is_not_taken_for_a_shutdown(space):
    space.cluster(workers(0), onShutdown="Delete")
    client = space.connect(0)
    until("the operator to know it", lambda: space.status().get("scheduler", {}).get("instance"))
    os.kill(client.run_on_scheduler(os.getpid), signal.SIGTERM)
    assert "exit code 0" in space.wait_for_events("SchedulerLost")[0]
    assert (space.events("ShutDown"), len(space.list("daskclusters"))) == ([], 1)
