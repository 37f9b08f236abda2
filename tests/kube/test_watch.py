"""The watch brings every change, whatever becomes of its requests."""

import threading

import pytest

from harness.specs import unplaced_workers
from tests.kube.objects import eventually, key, manifest, replicas
from tests.support.api_proxy import Held, fail, go_silent

pytestmark = pytest.mark.anyio


def hang_up(exchange):
    exchange.close_connection = True


def end_at_once(exchange):
    exchange.begin(200)
    exchange.send_chunk(b"")


def saying(line):
    """A watch that has this one line, and then stays open."""

    def fault(exchange):
        exchange.begin(200)
        exchange.send_chunk(line + b"\n")
        exchange.rfile.read(1)
        exchange.close_connection = True

    return fault


class FirstWatch:
    """The first watch meets `fault` once `happen` is called. Later requests meet whatever `then` gives."""

    def __init__(self, proxy, fault, then=lambda request: None):
        self.lists = 0
        self._fault, self._then, self._due = fault, then, threading.Event()
        self.happen = self._due.set
        proxy.fault_for = self._fault_for

    def _fault_for(self, request):
        self.lists += request.is_list
        if not request.is_watch or self._fault is None:
            return self._then(request)
        fault, self._fault = self._fault, None
        return lambda exchange: self._due.wait() and fault(exchange)


BREAKS = {
    "hung up": hang_up,
    "ended at once": end_at_once,
    "500": fail(500),
    "410": saying(b'{"type":"ERROR","object":{"kind":"Status","code":410}}'),
    "not JSON": saying(b"<html>"),
    "lower bookmark": saying(b'{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"1"}}}'),
}


@pytest.mark.parametrize("fault", BREAKS)
async def test_a_watch_that_breaks_is_followed_by_a_list(fault, space, proxy, cached):
    first = FirstWatch(proxy, BREAKS[fault])
    space.group("gone", unplaced_workers(0))
    async with cached() as cache:
        space.delete("daskworkergroups", "gone")
        space.group("g", unplaced_workers(0))
        first.happen()
        await eventually("the changes", lambda: [each.name for each in cache] == ["g"])
        assert first.lists == 2


async def test_a_watch_that_the_server_ends_early_is_not_resumed(space, proxy, cached, monkeypatch):
    monkeypatch.setattr("dask_autoscaler.kube.cache.SHORTEST_WATCH", 0)
    first = FirstWatch(proxy, end_at_once)
    async with cached():
        first.happen()
        await eventually("a second list", lambda: first.lists == 2)


async def test_a_watch_that_gets_a_429_resumes_without_a_list(space, proxy, cached):
    first = FirstWatch(proxy, fail(429))
    async with cached() as cache:
        space.group("g", unplaced_workers(0))
        first.happen()
        await eventually("the group", lambda: cache.get(key(space)))
        assert first.lists == 1


async def test_a_watch_that_ends_on_time_resumes_without_a_list(space, proxy, cached, monkeypatch):
    monkeypatch.setattr("dask_autoscaler.kube.cache.WATCH_SECONDS", 1)
    requests = []
    proxy.fault_for = requests.append
    async with cached():
        await eventually("a second watch", lambda: sum(each.is_watch for each in requests) > 1)
    assert sum(each.is_list for each in requests) == 1


async def test_a_silent_watch_is_given_up_and_counts_as_failing(space, proxy, cached, monkeypatch):
    monkeypatch.setattr("dask_autoscaler.kube.cache.WATCH_SECONDS", 0)
    monkeypatch.setattr("dask_autoscaler.kube.cache.WATCH_GRACE", 0.1)
    proxy.fault_for = lambda request: go_silent if request.is_watch else None
    async with cached() as cache:
        space.group("g", unplaced_workers(0))
        await eventually("the group, from a list", lambda: cache.get(key(space)))
        assert cache.seconds_failing()


async def test_a_list_that_began_before_our_writes_undoes_none_of_them(space, proxy, cached):
    held = Held()
    first = FirstWatch(proxy, hang_up, lambda request: held if request.is_list and first.lists > 1 else None)
    for name in ("g", "gone"):
        space.group(name, unplaced_workers(0))
    async with cached() as cache:
        space.group("marker", unplaced_workers(0))
        first.happen()
        await eventually("the second list", held.answered.is_set)
        await cache.patch(cache.get(key(space)), {"spec": {"worker": {"replicas": 1}}})
        await cache.delete(cache.get(key(space, "gone")))
        await cache.create(manifest(space, "new"))
        seen = []
        cache.listen(lambda group: seen.append(group.name))
        held.release()
        await eventually("the list", lambda: "marker" in seen)
        assert (seen, replicas(cache, space)) == (["marker"], 1)
        assert {each.name for each in cache} == {"g", "marker", "new"}


async def test_a_list_of_several_pages_is_read_whole(space, cached, monkeypatch):
    monkeypatch.setattr("dask_autoscaler.kube.cache.PAGE_SIZE", 2)
    for name in "abcde":
        space.group(name, unplaced_workers(0))
    async with cached() as cache:
        assert [each.name for each in cache] == list("abcde")


async def test_a_long_value_with_unicode_line_breaks_arrives_whole(space, cached):
    note = "one\x85two\u2028" * 10_000
    async with cached() as cache:
        space.create("DaskWorkerGroup", "g", manifest(space)["spec"], annotations={"note": note})
        found = await eventually("the group", lambda: cache.get(key(space)))
        assert found.metadata.annotations["note"] == note
