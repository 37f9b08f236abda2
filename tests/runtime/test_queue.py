import anyio
import pytest

from dask_autoscaler.kube.api import ApiError
from dask_autoscaler.kube.objects import Key
from dask_autoscaler.runtime.queue import DONE, WorkQueue

pytestmark = pytest.mark.anyio
A, B = Key("x", "a"), Key("x", "b")


async def run_until(queue, reconcile, done):
    with anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(queue.run, reconcile)
            await done.wait()
            tasks.cancel_scope.cancel()


async def test_a_key_runs_once_at_a_time_and_holds_up_no_other():
    queue, log, other_ran, done = WorkQueue("test"), [], anyio.Event(), anyio.Event()

    async def reconcile(key):
        log.append(key.name)
        if key == B:
            other_ran.set()
        elif log == ["a"]:
            for again in (A, A, B):
                queue.add(again)
            await other_ran.wait()
            log.append("a ends")
        else:
            done.set()
        return DONE

    queue.add(A)
    await run_until(queue, reconcile, done)
    assert log == ["a", "b", "a ends", "a"]


async def test_a_failure_is_retried():
    queue, failures, done = WorkQueue("test"), [ApiError(500, "no"), KeyError()], anyio.Event()

    async def reconcile(_):
        if failures:
            raise failures.pop()
        done.set()
        return DONE

    queue.add(A)
    await run_until(queue, reconcile, done)
    assert not failures


async def test_namespaces_take_turns():
    queue, order, done = WorkQueue("test", at_once=1), [], anyio.Event()

    async def reconcile(key):
        order.append(key.namespace)
        if len(order) == 51:
            done.set()
        return DONE

    for key in [*(Key("crowd", str(number)) for number in range(50)), Key("small", "one")]:
        queue.add(key)
    await run_until(queue, reconcile, done)
    assert order.index("small") == 1


async def test_a_reconcile_that_frees_its_slot_holds_up_no_other():
    queue, done = WorkQueue("test", at_once=1), anyio.Event()

    async def reconcile(key):
        if key == B:
            done.set()
        with queue.slot_released():
            await done.wait()
        return DONE

    for key in (A, B):
        queue.add(key)
    await run_until(queue, reconcile, done)
    assert done.is_set()
