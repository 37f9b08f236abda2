"""The operator is killed after a write or a call to the scheduler, before it hears the reply, and started again."""

import itertools
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.program import Service
from harness.space import Space
from harness.specs import workers
from harness.waiting import until
from tests.faults.stories import STORIES, busy_drain, job, play, rollout
from tests.support.api_proxy import ApiProxy, lose_reply
from tests.support.work import finish, lost, make_results


def play_with_crashes(story, space, proxy, operator, fatal):
    """`fatal(n)` says whether the nth write is followed by a crash."""
    numbers, dying = itertools.count(), threading.Lock()
    # A child dies with the thread that started it, so not with one of the proxy's.
    starter = space.enter_context(ThreadPoolExecutor(1))

    def crash():
        starter.submit(operator.restart).result()
        dying.release()

    def fault_for(request):
        if request.is_write and "/events" not in request.path and not dying.locked() and fatal(next(numbers)):
            dying.acquire()
            return lose_reply(then=crash)
        return None

    play(story, space, lambda: setattr(proxy, "fault_for", fault_for))
    return proxy.faults


def test_crashes_after_a_cordon_and_after_a_retirement(space, operator, gate):
    def kill_after_next_call(pid, dask_scheduler):
        async def retire_workers(**arguments):
            dask_scheduler.handlers["retire_workers"] = dask_scheduler.retire_workers
            await dask_scheduler.retire_workers(**arguments)
            os.kill(pid, signal.SIGKILL)

        dask_scheduler.handlers["retire_workers"] = retire_workers

    space.cluster(workers(2))
    client = space.connect(2)
    results, tasks = make_results(client), gate.occupy(client)
    client.run_on_scheduler(kill_after_next_call, operator.process.pid)
    space.scale(1)
    until("the crash after the cordon", operator.process.poll)
    operator.start()
    client.run_on_scheduler(kill_after_next_call, operator.process.pid)
    space.wait_for("daskworkergroups", "c-default", "Draining", True, saying="running 1 task")
    finish(gate, tasks)
    until("the crash after the retirement", operator.process.poll)
    operator.start()
    space.wait_for_size(1)
    assert (gate.starts, lost(client, results + tasks), len(client.nthreads())) == (2, 0, 1)


@pytest.mark.parametrize("story", [busy_drain, rollout, job])
def test_crashes_after_some_writes(story, space, proxy, operator):
    chosen = {0, *random.Random(story.__name__).sample(range(1, 6), 2)}
    assert play_with_crashes(story, space, proxy, operator, chosen.__contains__)


@pytest.mark.soak
@pytest.mark.parametrize("story", STORIES)
def test_a_crash_after_every_write(story, space, proxy, operator):
    assert play_with_crashes(story, space, proxy, operator, lambda _: True)


@pytest.mark.soak
@pytest.mark.parametrize("story", STORIES)
def test_one_crash_after_each_write_in_turn(story, sandbox, operator_token, tmp_path, record_property):
    for turn in itertools.count():
        with Space(sandbox) as space, ApiProxy(sandbox) as proxy:
            kubeconfig = sandbox.write_kubeconfig(tmp_path / "kubeconfig", operator_token, server=proxy.url)
            with Service(
                tmp_path / f"{turn}.log", "operator", f"--kubeconfig={kubeconfig}", f"-n{space.name}"
            ) as operator:
                if not play_with_crashes(story, space, proxy, operator, turn.__eq__):
                    break  # it has run out of writes, so that was a clean run
    record_property("crashes", turn)
    assert turn >= 3
