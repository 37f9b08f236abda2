"""A real leak, in one of the two workers of a group's only pod."""

import os

from harness.specs import workers
from harness.waiting import until
from tests.support.work import finish, lost, make_results

GROUP = ("daskworkergroups", "c-default")


def test_a_pod_whose_worker_leaks_is_replaced_and_keeps_its_task_and_results(space, gate):
    def leak(dask_worker):
        dask_worker.leaked = b"x" * (
            int(0.86 * dask_worker.memory_manager.memory_limit) - dask_worker.monitor.proc.memory_info().rss
        )

    flags = "--nworkers", "2", "--memory-limit", "400MB"
    # A worker that held backups would give them up as it filled, and so resume.
    space.cluster(workers(1, *flags, nanny=True, pausedTimeout="2s", backups=False))
    client = space.connect(2)
    (old,), (leaking, _) = space.deployments(), client.nthreads()
    # Once spilled, these are over half of the worker's memory in size, and yet are not what fills it.
    results = make_results(client) + [
        client.scatter(os.urandom(10**7), workers=[leaking], hash=False) for _ in range(20)
    ]
    client.run(lambda dask_worker: [dask_worker.data.evict() for _ in list(dask_worker.data.fast)])
    tasks = gate.occupy(client)
    client.run(leak, workers=[leaking])

    (warning, *_) = space.wait_for_events("WorkerPaused")
    assert old in warning
    assert "unmanaged memory, so the pod is replaced" in warning
    space.wait_for(*GROUP, "Draining", True, saying="running 2 tasks (paused)")
    finish(gate, tasks)
    until("the new pod alone", lambda: len(space.pods()) == 1 and old not in space.deployments())
    assert (gate.starts, lost(client, results + tasks), space.replicas()) == (2, 0, 1)
    assert "(paused)" in space.wait_for_events("WorkerRetired")[0]
