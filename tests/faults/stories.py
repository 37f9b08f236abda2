"""Things that the operator does, each with the end state and the creations and deletions of a clean run.

A story is a generator: it sets the scene, yields for the faults to be switched on, and plays to its end.
"""

from collections import Counter

from harness.specs import env_of, pod, unplaced_scheduler, unplaced_workers, workers
from harness.waiting import until
from tests.support.work import Gate, finish, lost, make_results

# Long enough for a silent watch to be dropped, and then some.
LONG_PATIENCE = 240


def reach(space, what, check, most_workers):
    def reached():
        assert len(space.deployments()) <= most_workers, "more pods than the spec allows"
        return check()

    until(what, reached, LONG_PATIENCE, every=0.1)


def create(space):
    made = {f"create {plural}": 1 for plural in ("networkpolicies", "services", "daskworkergroups")}
    yield Counter(made | {"create deployments": 3})
    space.cluster(unplaced_workers(2), unplaced_scheduler())
    reach(space, "Running", lambda: space.status().get("replicas") == 2 and space.status()["phase"] == "Running", 2)


def scale_up(space):
    space.cluster(unplaced_workers(0))
    client = space.connect(0)
    space.autoscale(0, 3)
    space.wait_for_reason("no task needs a pod")
    yield Counter({"create deployments": 3})
    tasks = client.map(abs, range(100))
    space.callback(tasks.clear)  # the load must outlast the story
    reach(space, "3 pods", lambda: space.status().get("replicas") == space.replicas() == 3, 3)


def drain(space):
    space.cluster(workers(2))
    client = space.connect(2)
    results = make_results(client)
    yield Counter({"delete deployments": 1})
    space.autoscale(1, 2, scaleDownDelay=0, dataScaleDownDelay=0)
    reach(space, "1 pod", lambda: len(space.pods()) == space.status().get("replicas") == space.replicas() == 1, 2)
    assert lost(client, results) == 0


def busy_drain(space):
    space.cluster(workers(2))
    client, gate = space.connect(2), Gate(space.sandbox.directory)
    space.callback(gate.open)
    results, tasks = make_results(client), gate.occupy(client)
    yield Counter({"delete deployments": 1})
    space.scale(1)
    reach(space, "a cordon", lambda: "closing_gracefully" in str(client.scheduler_info()["workers"]), 2)
    finish(gate, tasks)
    reach(space, "1 pod", lambda: len(space.pods()) == space.status().get("replicas") == 1, 2)
    assert (gate.starts, lost(client, results + tasks)) == (2, 0)


def rollout(space):
    space.cluster(workers(1, env={"RELEASE": "1"}))
    client = space.connect(1)
    results = make_results(client)
    yield Counter({"create deployments": 1, "delete deployments": 1})
    space.edit(worker=workers(1, env={"RELEASE": "2"}))
    reach(space, "the new pod alone", lambda: [env_of(each)["RELEASE"] for each in space.pods()] == ["2"], 2)
    assert lost(client, results) == 0


def job(space):
    children = ("pods", "daskclusters", "networkpolicies", "deployments", "services", "daskworkergroups")
    made = {f"create {plural}": 1 for plural in children}
    yield Counter(made | {"delete daskclusters": 1})
    released = space.sandbox.directory / f"{space.name}.released"
    runner = pod("job", ["sh", "-c", f"until [ -e {released} ]; do sleep 0.1; done"])
    cluster = {"spec": {"worker": unplaced_workers(0), "scheduler": unplaced_scheduler()}}
    space.create("DaskJob", "j", {"job": {"spec": runner}, "cluster": cluster})
    reach(space, "its cluster", lambda: space.status(name="j").get("phase") == "Running", 0)
    released.touch()
    reach(space, "its end", lambda: space.status("daskjobs", "j").get("jobStatus") == "Successful", 0)
    reach(space, "its cluster to go", lambda: not space.list("daskclusters") and not space.list("deployments"), 0)


def delete(space):
    space.cluster(workers(1), shutdownGracePeriod="1h")
    space.group("extra", workers(1))
    client = space.connect(2)
    results = make_results(client)
    until("the finalizer", lambda: space.get("daskworkergroups", "extra")["metadata"].get("finalizers"))
    yield Counter({"delete deployments": 1})
    space.delete("daskworkergroups", "extra")
    reach(space, "the group to go", lambda: not space.find("daskworkergroups", "extra") and not space.pods("extra"), 1)
    assert lost(client, results) == 0
    space.delete("daskclusters", "c")
    reach(space, "the cluster to go", lambda: not space.list("daskclusters") and not space.list("pods"), 1)


STORIES = (create, scale_up, drain, busy_drain, rollout, job, delete)


def play(story, space, switch_on):
    """Whatever `switch_on` does, the story ends as a clean run does, and then nothing more is asked."""
    playing = story(space)
    expected = next(playing)
    space.wait_until_quiet(1)
    before = len(space.requests())
    switch_on()
    next(playing, None)
    space.wait_until_quiet()

    done = (each for each in space.requests()[before:] if each["responseStatus"]["code"] < 300)
    changes = (
        f"{each['verb']} {each['objectRef']['resource']}" for each in done if each["verb"] in ("create", "delete")
    )
    # A budget comes and goes with the work, so their number depends on what the operator happens to see.
    assert Counter(each for each in changes if not each.endswith(("events", "poddisruptionbudgets"))) == expected
