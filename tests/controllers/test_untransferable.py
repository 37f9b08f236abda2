"""Results that cannot be copied to another worker, such as locks, on pods that should go."""

import threading
import time

from harness.specs import workers
from harness.waiting import until
from tests.support.printing import printed
from tests.support.work import lost, make_results, wait_for_backups

GROUP = ("daskworkergroups", "c-default")


def lock_on(client, address):
    lock = client.submit(lambda: threading.Lock(), workers=[address], allow_other_workers=True, pure=False)
    until("the lock", lock.done)
    return lock


def test_such_a_result_keeps_an_idle_pod_until_it_is_released_and_is_named(space, capfd):
    space.cluster(workers(2))
    client = space.connect(2)
    locks = [lock_on(client, address) for address in client.nthreads()]
    space.autoscale(0, 3, scaleDownDelay=0, dataScaleDownDelay=0)
    refusals = " ".join(space.wait_for_events("RetirementRefused", 2))
    assert all(lock.key in refusals for lock in locks)
    printed(capfd, "cannot be pickled", [])
    assert client.gather([client.submit(lambda lock: lock.locked(), each) for each in locks]) == [False, False]
    assert len(space.pods()) == 2
    client.cancel(locks)
    space.wait_for_size(0)


def test_a_requested_scale_down_waits_for_such_a_result_and_then_drops_nothing_else(space):
    space.cluster(workers(2, drainTimeout=8))
    client = space.connect(2)
    results, locks = make_results(client), [lock_on(client, address) for address in client.nthreads()]
    space.scale(1)
    space.wait_for(*GROUP, "Draining", True, saying="cannot be pickled")
    (report,) = space.wait_for_events("DrainTimedOut")
    assert "dropped 0 running tasks and 1 result" in report
    assert any(lock.key in report for lock in locks)
    assert lost(client, results) == 0


def test_an_eviction_drops_only_such_a_result_and_does_not_wait_for_it(space):
    space.cluster(workers(1, pod_fields={"terminationGracePeriodSeconds": 600}))
    client = space.connect(1)
    results, lock = make_results(client), lock_on(client, *client.nthreads())
    space.evict(space.pods()[0]["metadata"]["name"])
    (report,) = space.wait_for_events("WorkerLost")
    assert "dropped 0 running tasks and 1 result" in report  # its size follows, if a heartbeat showed it alone
    assert "saved 3 results" in report
    assert lock.key in report
    assert lost(client, results) == 0


def test_such_a_result_has_no_backup_and_harms_no_other_task_or_backup(space, capfd):
    space.cluster(workers(2, preemptible=True))
    client = space.connect(2)
    one, other = client.nthreads()
    lock = client.submit(lambda: time.sleep(1.05) or threading.Lock(), workers=[one])  # slow enough for a backup
    printed(capfd, f"cannot be backed up: the result {lock.key} cannot be pickled", [])
    text = client.submit(str, client.submit(abs, -1, workers=[one]), workers=[other])
    until("an unrelated task", text.done)
    wait_for_backups(client, [client.scatter(each, workers=[each]) for each in (one, other)])
