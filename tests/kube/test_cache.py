"""The cache shows our own writes at once, and survives whatever the API server stores."""

import anyio
import pytest

from dask_autoscaler.kube.api import ApiError
from dask_autoscaler.kube.resources import PODS
from harness.specs import NOWHERE, sleeper, unplaced_workers
from tests.kube.objects import (
    DEEP,
    DEEPEST_STORED,
    create_deep,
    deep_workers,
    eventually,
    key,
    make_deep,
    manifest,
    replicas,
    send,
)
from tests.support.api_proxy import Held, go_silent, lose_reply, rewrite

pytestmark = pytest.mark.anyio


def scaled(count):
    return {"spec": {"worker": {"replicas": count}}}


def silence_watches(proxy):
    proxy.fault_for = lambda request: go_silent if request.is_watch else None


async def test_our_own_writes_show_without_the_watch(space, proxy, cached):
    silence_watches(proxy)
    async with cached() as cache:
        made = await cache.create(manifest(space))
        assert cache.get(made.key) == made
        patched = await cache.patch(made, scaled(1))
        assert replicas(cache, space) == 1
        replaced = await cache.replace(patched, {"/spec/worker/replicas": 2})
        assert replicas(cache, space) == 2
        await cache.delete(replaced)
        assert list(cache) == []


async def test_a_patch_is_recorded_under_the_manager_that_it_names(space, cached):
    async with cached() as cache:
        await cache.patch(await cache.create(manifest(space)), scaled(1), manager="sizer")
    assert "sizer" in {each["manager"] for each in space.get("daskworkergroups", "g")["metadata"]["managedFields"]}


async def test_a_lagging_watch_undoes_none_of_our_writes(space, proxy, cached):
    held, seen = Held(), []
    proxy.fault_for = lambda request: held if request.is_watch else None
    async with cached() as cache:
        await cache.patch(await cache.create(manifest(space)), scaled(1))
        for _ in range(2):
            await cache.delete(await cache.create(manifest(space, "gone")))
        cache.listen(lambda group: seen.append(group.name))
        space.group("last", unplaced_workers(0))
        held.release()
        await eventually("the watch to catch up", lambda: "last" in seen)
        assert seen == ["last"]


async def test_a_write_never_reaches_a_later_object_of_the_same_name(space, proxy, cached):
    silence_watches(proxy)
    async with cached() as cache:
        first = await cache.create(manifest(space))
        space.delete("daskworkergroups", "g")
        second = space.group("g", unplaced_workers(5))
        for write in (cache.patch(first, scaled(1)), cache.replace(first, {"/spec/cluster": "d"}), cache.delete(first)):
            with pytest.raises(ApiError):
                await write
        assert space.get("daskworkergroups", "g") == second


async def test_refresh_finds_the_writes_whose_replies_were_lost(space, proxy, cached):
    silence_watches(proxy)
    async with cached() as cache:
        doomed = await cache.create(manifest(space, "doomed"))
        proxy.fault_for = lambda request: lose_reply() if request.is_write else go_silent if request.is_watch else None
        for write in (cache.create(manifest(space)), cache.delete(doomed)):
            with pytest.raises(ApiError):
                await write
        await cache.refresh(space.name)
        assert [each.name for each in cache] == ["g"]


async def test_an_object_that_a_finalizer_holds_stays_as_being_deleted(space, proxy, cached):
    silence_watches(proxy)
    async with cached() as cache:
        await cache.delete(await cache.create(manifest(space, finalizers=["example.com/hold"])))
        assert cache.get(key(space)).deleting


async def test_ordinary_writes_cost_no_second_list(space, proxy, cached):
    lists = []
    proxy.fault_for = lambda request: lists.append(request) if request.is_list else None
    async with cached() as cache:
        made = await cache.create(manifest(space))
        space.group("later", unplaced_workers(0))
        await eventually("the watch to pass it", lambda: cache.get(key(space, "later")))
        await cache.patch(made, scaled(0))  # no change, so the reply has its old version
        await cache.delete(await cache.patch(made, scaled(1)))
        space.delete("daskworkergroups", "later")
        await eventually("the watch to go on", lambda: not list(cache))
        assert len(lists) == 1


@pytest.mark.parametrize("shown_by", ["write", "refresh"])
async def test_a_reply_with_a_lower_version_brings_a_list_that_replaces_everything(shown_by, space, proxy, cached):
    space.group("g", unplaced_workers(1))
    space.group("other", unplaced_workers(1))
    # The first list is from a history that had gone much further.
    future = rewrite(b'"resourceVersion":"', b'"resourceVersion":"99')
    proxy.fault_for = lambda request: go_silent if request.is_watch else future
    async with cached() as cache:
        silence_watches(proxy)
        space.scale(3, "other")
        if shown_by == "write":
            await cache.patch(cache.get(key(space)), scaled(2))
        else:
            space.scale(2, "g")
            cache.mark_dirty(key(space))
            await cache.refresh(space.name)
        assert replicas(cache, space) == 2
        with anyio.fail_after(30):  # before the silent watch is given up, which would bring a list too
            await eventually("the other group", lambda: replicas(cache, space, "other") == 3)


async def test_a_failing_listener_stops_neither_the_watch_nor_other_listeners(space, cached, caplog):
    seen = []
    async with cached() as cache:
        cache.listen(lambda group: 1 / 0)
        cache.listen(lambda group: seen.append(group.name))
        space.group("first", unplaced_workers(0))
        await cache.create(manifest(space, "ours"))
        space.group("last", unplaced_workers(0))
        await eventually("all three", lambda: set(seen) == {"first", "ours", "last"})
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("depth", [300, DEEPEST_STORED])
async def test_a_deep_object_hides_no_other_from_a_list_or_a_watch(depth, space, cached):
    spec = {"cluster": "c", "worker": deep_workers(0)}
    space.group("a", unplaced_workers(0))
    create_deep(space, "DaskWorkerGroup", "listed", spec, depth)
    space.group("y", unplaced_workers(0))
    async with cached() as cache:
        create_deep(space, "DaskWorkerGroup", "watched", spec, depth)
        space.group("z", unplaced_workers(0))
        await eventually("the last group", lambda: cache.get(key(space, "z")))
        assert [each.name for each in cache] == ["a", "y", "z"]
        for name in ("listed", "watched"):
            assert "spec.worker.spec.containers[0].env[3].value is nested" in cache.unreadable(key(space, name)).cause
        space.delete("daskworkergroups", "listed")
        await eventually("it to go", lambda: not cache.unreadable(key(space, "listed")))


async def test_an_object_that_turns_unreadable_stays_as_last_read_and_takes_no_write(space, proxy, cached):
    silence_watches(proxy)
    async with cached() as cache:
        made = await cache.create(manifest(space, replicas=1))
        make_deep(space, "daskworkergroups", "g", {"worker": deep_workers(2)}, depth=1200)
        with pytest.raises(ApiError, match="cannot be read"):  # the reply is the first that we hear of it
            await cache.patch(made, {"metadata": {"labels": {"a": "b"}}})
        cache.mark_dirty(made.key)
        await cache.refresh(space.name)
        kept = cache.get(made.key)
        assert (kept.spec, kept.metadata.labels) == (made.spec, {"a": "b"})

        writes = []
        proxy.fault_for = lambda request: writes.append(request) if request.is_write else None
        status = cache.replace(kept, {"/status": {}}, subresource="status")
        for write in (cache.create(manifest(space)), cache.patch(kept, scaled(0)), status, cache.delete(kept)):
            with pytest.raises(ApiError, match="cannot be read"):
                await write
        assert writes == []


async def test_a_pod_with_a_deep_field_that_we_skip_or_a_year_that_python_lacks_is_read(space, cached):
    space.post("pods", {"metadata": {"name": "p"}, "spec": sleeper("main") | NOWHERE | {"schedulerName": "none"}})
    conditions = [{"type": "Ready", "status": "True", "lastTransitionTime": "0000-01-01T00:00:00Z"}]
    assert "0000-01-01" in send(space, "PATCH", space.path("pods", "p/status"), {"status": {"conditions": conditions}})
    fields = {"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": DEEP}
    change = {"metadata": {"managedFields": [fields]}}
    assert '{"f:a":' * 1200 in send(space, "PATCH", space.path("pods", "p"), change, 1200, '{"f:a":', "{}", "}")
    async with cached(PODS) as cache:
        assert cache.get(key(space, "p")).ready
        await cache.delete(cache.get(key(space, "p")))
        await eventually("it to go", lambda: not list(cache))
