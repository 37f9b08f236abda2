"""Each client is told once of each problem that has lasted, and once more when it is over."""

import asyncio

from distributed import Client

from dask_autoscaler.scheduler.calls import ClientMessage, MessageSet
from tests.scheduler.stories.cluster import lines_of, main, story
from tests.scheduler.versions import probe_in

STUCK = ClientMessage.of("stuck", "it is \x1b[2J stuck\nfor now", cleared="it moves again")


async def say(cluster, *notices, status=None):
    await cluster.ours.snapshot(message_sets=(MessageSet("g", notices, status),))


@story()
async def a_late_client_hears_of_what_stands_and_not_of_old_news(cluster):
    first, news, brief = (
        lines_of(cluster.client),
        ClientMessage.of("news", "it died"),
        ClientMessage.of("brief", "wait", 600, "over"),
    )
    await say(cluster, STUCK, news, brief)
    async with Client(cluster.scheduler.address, asynchronous=True, set_as_default=False) as client:
        late = lines_of(client)
        await say(cluster, STUCK, news, brief)
        await say(cluster)
        for topic in probe_in(cluster.scheduler).clients._topics.values():
            topic.seen_at -= 10
        await say(cluster)
        await cluster.until(lambda: len(late) >= 2 and len(first) >= 3)
    stuck, over = (2, "dask-autoscaler: it is  [2J stuck for now"), (2, "dask-autoscaler: it moves again")
    assert (first, late) == ([stuck, (2, "dask-autoscaler: it died"), over], [stuck, over])


@story()
async def a_line_that_is_told_once_does_not_come_again_with_its_topic(cluster):
    lines, once = lines_of(cluster.client), ClientMessage("risk", "at risk", once=True)
    for _ in range(2):
        await say(cluster, once)
        await say(cluster)
        probe_in(cluster.scheduler).clients._topics.clear()
    await say(cluster, STUCK)
    await cluster.until(lambda: (2, STUCK.line) in lines)
    assert lines == [(2, "at risk"), (2, STUCK.line)]


@story()
async def the_status_outlasts_a_restart_and_costs_no_call_while_it_stays_the_same(cluster):
    await say(cluster, status={"name": "g"})
    notifier = probe_in(cluster.scheduler).clients
    calls, tell = [], notifier.tell
    notifier.tell = lambda *sent: calls.append(sent) or tell(*sent)
    await say(cluster, status={"name": "g"})
    await cluster.client.restart()
    assert list((await cluster.client.get_metadata("dask-autoscaler-status"))["groups"]) == [{"name": "g"}]
    assert calls == []
    await cluster.ours.snapshot()
    assert await cluster.client.get_metadata("dask-autoscaler-status", None) is None


@story()
async def a_waiting_scatter_and_tasks_that_no_worker_matches_are_seen(cluster):
    await cluster.read()
    scatter = asyncio.ensure_future(cluster.client.scatter(1))
    while not (await cluster.read()).waiting_scatters:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await cluster.worker("first")
    cluster.tasks += [await scatter, cluster.client.submit(abs, 1, resources={"GPU": 1})]
    cluster.tasks += [cluster.client.submit(abs, 2, workers=["tcp://127.0.0.1:1"])]
    await cluster.until(lambda: len(cluster.scheduler.unrunnable) == 2)
    assert (await cluster.read()).waiting_scatters == 0
    assert (await cluster.ours.snapshot()).meter.unmet == ("GPU=1", "tcp://127.0.0.1:1")


if __name__ == "__main__":
    asyncio.run(main())
