"""Like Events are counted in one, and none is lost where that cannot be done."""

from contextlib import asynccontextmanager

import anyio
import pytest

from dask_autoscaler.events import Event
from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.events import REPEAT_AFTER, Recorder
from dask_autoscaler.kube.kubeconfig import Source
from dask_operator.resources.workergroup import WORKER_GROUPS
from tests.kube.objects import eventually, manifest

pytestmark = pytest.mark.anyio


class Story:
    """Posts Events about one group, by a clock that the test sets."""

    def __init__(self, space, api, group):
        self.space, self.group, self.now = space, group, 1_800_000_000.0
        self.recorder = Recorder(api, lambda: self.now)

    def post(self, message, series="", reason="Died"):
        self.now += 1
        self.recorder.post(WORKER_GROUPS, self.group, Event(reason, message, warning=True, series=series))

    async def stored(self):
        """Events are sent in order, so all are there once one more has arrived."""
        self.post(mark := str(self.now), reason="Mark")
        await eventually("the Events", lambda: mark in self.space.events("Mark"))
        return [each for each in self.space.list("events") if each["reason"] == "Died"]

    async def counts(self):
        return sorted((each["message"], each["count"]) for each in await self.stored())


@asynccontextmanager
async def story(space, tmp_path, verbs):
    space.kubectl("create", "role", "events", f"--verb={verbs}", "--resource=events")
    space.kubectl("create", "rolebinding", "events", "--role=events", f"--serviceaccount={space.name}:default")
    kubeconfig = space.sandbox.write_kubeconfig(
        tmp_path / "config", space.kubectl("create", "token", "default").strip()
    )
    async with Api.connect(Source(space.sandbox.kubeconfig)) as admin:
        group = await admin.create(WORKER_GROUPS, manifest(space))
    async with Api.connect(Source(kubeconfig)) as api, anyio.create_task_group() as tasks:
        told = Story(space, api, group)
        tasks.start_soon(told.recorder.run)
        yield told
        tasks.cancel_scope.cancel()


async def test_like_events_are_counted_in_one_even_after_it_has_expired(space, tmp_path):
    async with story(space, tmp_path, "create,patch") as told:
        for message, series in [
            ("a", "memory"),
            ("x", "crash"),
            ("b", "memory"),
            ("b", "memory"),
            ("s", ""),
            ("s", ""),
        ]:
            told.post(message, series)
        assert await told.counts() == [("b", 3), ("s", 1), ("x", 1)]

        (counted,) = (each for each in await told.stored() if each["count"] == 3)
        assert counted["firstTimestamp"] < counted["lastTimestamp"]
        space.delete("events", counted["metadata"]["name"])
        told.now += REPEAT_AFTER
        for message, series in [("c", "memory"), ("d", "memory"), ("s", ""), ("t", "")]:
            told.post(message, series)
        assert await told.counts() == [("d", 2), ("s", 2), ("t", 1), ("x", 1)]


async def test_with_a_role_that_cannot_patch_each_event_is_posted_by_itself(space, tmp_path):
    async with story(space, tmp_path, "create") as told:
        told.post("a", "memory")
        told.post("b", "memory")
        assert await told.counts() == [("a", 1), ("b", 1)]
