"""Seeded graphs finish while workers die, pause and join, and the probe isolates, moves and backs up their tasks.

The orders never lapse here, so a task that the probe has lost track of waits for ever. Arguments are the seeds to play.
"""

import asyncio
import itertools
import sys
import time
from contextlib import suppress
from functools import partial, update_wrapper
from random import Random

from distributed.core import Status

from dask_autoscaler.scheduler.calls import ProbeConfig, Site
from dask_autoscaler.scheduler.isolation import Orders, Verdict
from tests.scheduler.stories.cluster import main, story

ORDINARY, LARGER = 1, 2


def light(*inputs):
    time.sleep(0.005)
    return 1 + max(inputs, default=0)


def heavy(*inputs):
    time.sleep(0.03)
    return 1 + max(inputs, default=0)


class Churn:
    """One larger worker is always there, or replaced at once, so that every task has somewhere to run."""

    def __init__(self, cluster, chance):
        self._cluster, self._chance, self._numbers = cluster, chance, itertools.count()
        self._workers, self.depths = [], {}

    async def join(self, size=ORDINARY):
        name = f"{size}-{next(self._numbers)}"
        self._workers.append(await self._cluster.worker(name, self._chance.choice([1, 2, 4]), GPU=1))

    async def submit(self):
        chance = self._chance
        for _ in range(chance.choice([1, 5, 20])):
            inputs = chance.sample(list(self.depths), min(chance.choice([0, 0, 1, 3]), len(self.depths)))
            resources = chance.choice([None, None, None, {"GPU": 1}])
            task = self._cluster.client.submit(chance.choice([light, heavy]), *inputs, resources=resources, pure=False)
            self.depths[task] = 1 + max(map(self.depths.get, inputs), default=0)

    async def kill(self):
        worker = self._workers.pop(self._chance.randrange(len(self._workers)))
        await self._cluster.kill(worker)
        await self.join(int(worker.name[0]))

    async def pause(self):
        worker = self._chance.choice(self._workers)
        worker.status = Status.paused
        await self.give_orders()
        worker.status = Status.running

    async def cancel(self):
        with suppress(IndexError):
            del self.depths[self._chance.choice(list(self.depths))]

    async def give_orders(self):
        async def order(**more):
            workers = self._cluster.scheduler.workers.items()
            sizes = {address: int(each.name[0]) for address, each in workers}
            sites = {address: Site(address, "node", size == ORDINARY) for address, size in sizes.items()}
            config = ProbeConfig(orders=(Orders("g", LARGER, sizes, **more),), sites=sites)
            return (await self._cluster.ours.snapshot(config=config)).isolation

        chance, report = self._chance, await order()
        verdicts = [Verdict(), Verdict(ORDINARY, ORDINARY), Verdict(LARGER, ORDINARY), Verdict(LARGER, LARGER)]
        await order(
            verdicts={address: chance.choice(verdicts) for address in report.holds},
            eased={kind.name: (kind.revision, kind.memory - 1) for kind in report.kinds if chance.random() < 0.03},
        )
        await self._cluster.read()


async def every_task_finishes(seed, cluster):
    churn = Churn(cluster, chance := Random(seed))
    await churn.join(LARGER)
    await churn.give_orders()
    steps = [churn.join, churn.kill, churn.pause, churn.cancel, churn.submit]
    for step in chance.choices(steps, weights=[1, 3, 2, 2, 8], k=30):
        await step()
        await churn.give_orders()
    while not all(task.done() for task in churn.depths):
        await churn.give_orders()
        await asyncio.sleep(0.01)
    assert await cluster.client.gather(list(churn.depths)) == list(churn.depths.values())


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or "01"):
        queuing = {"distributed.scheduler.worker-saturation": "inf" if seed % 2 else 1.1}
        play = update_wrapper(partial(every_task_finishes, seed), every_task_finishes)
        play.__name__ = str(seed)
        story(**queuing, **{"distributed.scheduler.allowed-failures": 100})(play)
    asyncio.run(main())
