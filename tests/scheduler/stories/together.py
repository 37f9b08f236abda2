"""Never worse than fixed pods, whichever features meet. Arguments are the seeds to play.

A seed is a list of steps. It is played on fixed pods with no autoscaler and no probe, which is the oracle, and then
with the real engine. One steady pod has a GPU and takes the pinned tasks. The other group is preemptible, and adapts.
"""

import asyncio
import logging
import sys
import threading
from collections import Counter
from contextlib import aclosing, suppress
from pprint import pformat
from random import Random

import anyio
import dask
import dask.array
from distributed import Client, KilledWorker, Scheduler
from distributed.shuffle._exceptions import P2PConsistencyError

from dask_autoscaler.probe.feature import EVENT_TOPIC
from dask_autoscaler.probe.needs import BARRIER
from dask_autoscaler.settings import SizingPolicy
from tests.scheduler.stories.cluster import LOOPBACK
from tests.scheduler.stories.pods import ORDINARY, Group, Node, hungry, operate
from tests.scheduler.versions import probe_globals, probe_in

MAXIMUM, STEPS, ALLOWED_FAILURES = 3, 14, 3
# Shares of an ordinary pod's memory: next to none, too much for two at once, too much for one, and beyond any pod.
APPETITES, WEIGHTS = [0.01, 0.6, 1.5, 9], [6, 3, 1.5, 0.5]
# One beside other tasks, one in each size of pod and one more in the largest, and those that Dask allows.
MOST_DEATHS = 1 + 3 + ALLOWED_FAILURES + 1
PENDING = "pending"
ORACLES_PATIENCE, PATIENCE = 20, 90


def recovers_everywhere(seed):
    return seed % 3 != 2


def untransferable():
    return threading.Lock()


def hungry_block(block, share, name):
    hungry(share, name)
    return block


class Run:
    """Each step draws the same numbers in both runs, whatever state the cluster is in."""

    def __init__(self, seed, node, client):
        self._chance, self._node, self._client = Random(seed), node, client
        self.steady = Group(node, "steady", 1, max_memory=2 * ORDINARY if recovers_everywhere(seed) else 0, GPU=1)
        self.spot = Group(node, "spot", MAXIMUM, preemptible=True, max_memory=2 * ORDINARY)
        self.tasks, self.scattered, self._inputs, self._preemptions = {}, [], [], 0

    async def play(self):
        await self._client.wait_for_workers(1 + MAXIMUM)
        steps = {self.submit: 5, self.shuffle: 2, self.scatter: 2, self.lock: 1, self.preempt: 1, self.resize: 3}
        for step in self._chance.choices(list(steps), list(steps.values()), k=STEPS):
            await step()
            await asyncio.sleep(self._chance.choice([0, 0.05, 0.2, 1 if self.spot.policy else 0.2]))

    async def submit(self):
        chance = self._chance
        share, pinned = chance.choices(APPETITES, WEIGHTS)[0], {"workers": [self.steady.pods[0].ip]}
        restrictions = chance.choice([{}, {}, {}, pinned, {"resources": {"GPU": 1}}])
        for _ in range(chance.choice([1, 2] if share > 1 else [1, 4, 8])):
            # Dask takes what comes before the last hyphen for the name of the function.
            key = f"{chance.choice(['read', 'train'])}-{len(self.tasks)}"
            inputs = chance.sample(self._inputs, min(chance.choice([0, 0, 2]), len(self._inputs)))
            self.tasks[key] = self._client.submit(hungry, share, key, *inputs, key=key, **restrictions)
            self._inputs += [self.tasks[key]] if share < 0.5 else []

    async def shuffle(self):
        name, share = f"shuffle {len(self.tasks)}", self._chance.choices(APPETITES, [8, 0, 1, 0])[0]
        with dask.config.set({"array.chunk-size": "16B"}):  # or the chunks would be merged before the shuffle
            array = dask.array.full((2, 2), len(self.tasks), chunks=(1, 2)).rechunk((2, 1), method="p2p")
            outputs = array.map_blocks(hungry_block, share, name, meta=array._meta)
            self.tasks[name] = self._client.compute(outputs.sum())

    async def scatter(self):
        with suppress(KeyError, OSError):  # Dask has chosen a worker that has just gone
            self.scattered.append(await self._client.scatter(self._chance.random(), hash=False))

    async def lock(self):
        key = f"lock-{len(self.tasks)}"
        self.tasks[key] = self._client.submit(untransferable, key=key)

    async def preempt(self):
        """Dask counts these deaths against the tasks, so there are fewer than it allows."""
        place, pods = self._chance.random(), self.spot.pods
        self._preemptions += 1
        if pods and self._preemptions < ALLOWED_FAILURES:
            self._node.preempt(self.spot, pods[int(place * len(pods))])

    async def resize(self):
        minimum = self._chance.choice([0, 0, 1, MAXIMUM])
        if self.spot.policy:
            self.adapt(minimum)

    def adapt(self, minimum):
        self.spot.policy = SizingPolicy(minimum, MAXIMUM, scale_down_delay=0.2, data_scale_down_delay=0.2, startup=0.2)

    async def outcomes(self, patience):
        """Each task's result, its exception, or PENDING. A death can undo a result, so the whole cluster must rest."""
        known = self._node.scheduler.tasks.values()
        with anyio.move_on_after(patience):
            while not all(each.done() for each in self.tasks.values()) or any(map(is_unfinished, known)):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        return {name: await outcome_of(task) for name, task in self.tasks.items()}


def is_unfinished(task):
    return task.state in ("waiting", "queued", "no-worker", "processing")


async def outcome_of(task):
    if task.status == "error":
        return await task.exception()
    if task.status != "finished":
        return PENDING
    return "a lock" if str(task.key).startswith("lock") else await task


def watch_copies(node, spot, breaches):
    """Notes each time that a copy is dropped although a scattered result would then not survive one preemption."""
    scheduler, drop = node.scheduler, node.scheduler.request_remove_replicas

    def checked_drop(address, keys, **arguments):
        preemptible = {pod.ip for pod in spot.pods}
        staying = {pod.ip for group in node.groups for pod in group.pods if not pod.drain}
        for task in (scheduler.tasks[key] for key in keys if scheduler.workers[address].host in staying):
            others = [each.host for each in task.who_has if each.address != address]
            if task.run_spec is None and len(others) < 2 and preemptible.issuperset(others):
                breaches.append(f"{task.key} was left with one copy, on the preemptible {others}")
        drop(address, keys, **arguments)

    scheduler.request_remove_replicas = checked_drop


def losses_by_choice(node):
    for _, event in node.scheduler.get_events("all"):
        if event.get("action") == "remove-worker" and event["worker"] not in node.killed:
            lost = {*event.get("lost-computed-tasks", ()), *event.get("lost-scattered-tasks", ())}
            yield from (f"{key} was lost with {event['worker']}" for key in lost)


def shuffles_ended_by_us(scheduler):
    for each in scheduler.transition_log:
        if str(each.key).startswith(BARRIER) and each.finish == "released" and "dask-autoscaler" in each.stimulus_id:
            yield f"{each.key} was released"


def describe(node):
    """For the log of a run that hangs."""
    needs = probe_in(node.scheduler).counter.needs
    tasks = [(task, needs.of(task)) for task in node.scheduler.tasks.values() if is_unfinished(task)]
    return pformat((tasks, [group.pods for group in node.groups]), width=200)


async def play(seed, with_us):
    """Returns the tasks' outcomes, and the promises that were broken on the way."""
    breaches = []
    async with (
        Scheduler(port=0, **LOOPBACK) as scheduler,
        Client(scheduler.address, asynchronous=True) as client,
        aclosing(Node(scheduler, has_fixed_ports=seed % 5 == 1)) as node,
        anyio.create_task_group() as tasks,
    ):
        run = Run(seed, node, client)
        if with_us:
            run.adapt(MAXIMUM)
            tasks.start_soon(operate, node)
            while "is_rootish" not in vars(scheduler):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            # A suspect task waits this long for a worker with no scattered data, at each restart of its shuffle.
            probe_globals(scheduler, "reservations")["_PATIENCE"] = 1
            watch_copies(node, run.spot, breaches)
        await run.play()
        outcomes = await run.outcomes(PATIENCE if with_us else ORACLES_PATIENCE)
        breaches += losses_by_choice(node)
        breaches += shuffles_ended_by_us(scheduler)
        if with_us and any(each is PENDING for each in outcomes.values()):
            print(describe(node), flush=True)
        breaches += (event for _, event in scheduler.get_events(EVENT_TOPIC) if event["action"] == "probe-failed")
        tasks.cancel_scope.cancel()
    for name, deaths in node.deaths.items():
        if deaths > MOST_DEATHS * (2 if name.startswith("shuffle") else 1):  # both outputs go by the shuffle's name
            breaches.append(f"{name} was running at {deaths} deaths")
    return outcomes, breaches


def is_as_good(outcome, on_fixed_pods, seed):
    if isinstance(outcome, KilledWorker) and not recovers_everywhere(seed):
        return True  # without maxMemory, chance decides which tasks share a worker with one that kills it
    # Dask can fail a shuffle by itself, when a worker dies while another is in the middle of one of its transfers.
    if on_fixed_pods is PENDING or isinstance(outcome, P2PConsistencyError):
        return True
    return outcome is not PENDING if isinstance(on_fixed_pods, Exception) else outcome == on_fixed_pods


async def check(seed):
    expected, _ = await play(seed, with_us=False)
    print("on fixed pods:", Counter(type(each).__name__ for each in expected.values()), flush=True)
    assert any(outcome is not PENDING for outcome in expected.values()), f"seed {seed} tests nothing"
    outcomes, breaches = await play(seed, with_us=True)
    for name, on_fixed_pods in expected.items():
        if not is_as_good(outcomes[name], on_fixed_pods, seed):
            breaches.append(f"{name} is {outcomes[name]!r}, and on fixed pods {on_fixed_pods!r}")
    assert not breaches, (seed, breaches)


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)  # each death is logged many times over
    for seed in map(int, sys.argv[1:] or "0"):
        print(seed, flush=True)
        settings = {
            "worker-saturation": "inf" if seed % 4 == 3 else 1.1,
            "allowed-failures": ALLOWED_FAILURES,
            "active-memory-manager.interval": "300ms",
        }
        with dask.config.set({f"distributed.scheduler.{name}": value for name, value in settings.items()}):
            asyncio.run(check(seed))
