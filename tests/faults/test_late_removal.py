"""A deletion is held up, and the pod's worker is back at work by the time that it could be made."""

import signal

from harness.specs import workers
from harness.waiting import until
from tests.support.api_proxy import fail
from tests.support.work import finish, lost, make_results


def test_a_retired_worker_that_has_joined_again_is_drained_again(space, proxy, operator, gate):
    def freeze_and_fail(exchange):
        """Frozen any later, the operator might already have made the last check of its next attempt."""
        operator.process.send_signal(signal.SIGSTOP)
        fail(500)(exchange)

    space.cluster(workers(2, handOverOnEviction=False))
    client = space.connect(2)
    first = set(client.nthreads())
    proxy.fault_for = lambda request: freeze_and_fail if request.method == "DELETE" else None
    space.scale(1)
    until("a deletion to fail", lambda: proxy.faults)
    (again,) = until("the worker to join again", lambda: set(client.nthreads()) - first)
    results, tasks = make_results(client), gate.submit(client, 1, workers=[again], allow_other_workers=True)
    until("its task", lambda: gate.starts)

    proxy.fault_for = lambda request: None
    operator.process.send_signal(signal.SIGCONT)
    until(
        "a cordon or a deletion", lambda: client.scheduler_info()["workers"].get(again, {}).get("status") != "running"
    )
    finish(gate, tasks)
    space.wait_for_size(1)
    assert (gate.starts, lost(client, results + tasks)) == (1, 0)


def test_no_scale_down_is_reported_while_replicas_stays_as_it_was(space, proxy, operator):
    """The autoscaler is deleted after it has retired a worker, and the operator's cache does not show that yet."""

    def reads_the_autoscaler(request):
        return request.method == "GET" and request.path.partition("?")[0].endswith("/daskautoscalers/c")

    space.cluster(workers(1))
    space.connect(1)
    proxy.fault_for = lambda request: fail(404) if reads_the_autoscaler(request) else None
    first = space.deployments()
    space.autoscale(0, 1, scaleDownDelay=0)
    until("the count to be refused", lambda: proxy.faults)
    space.delete("daskautoscalers", "c")
    until("another pod", lambda: len(space.deployments() - first) == len(space.deployments()) == 1)
    space.wait_for_events("WorkerRetired")
    space.wait_for("daskworkergroups", "c-default", "WorkersReady", True)
    assert (space.replicas(), space.events("ScaledDown")) == (1, [])
