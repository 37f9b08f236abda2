"""Pods in this process: each has a loopback address and one real worker, which a stand-in nanny kills and restarts.

The real engine and monitor run on them. Memory is made up: a task says how much it takes, and `hungry` adds that up.
"""

import asyncio
import itertools
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import anyio
from distributed import Worker, get_worker
from distributed.core import Status

from dask_autoscaler.drain.causes import Drain
from dask_autoscaler.nodes import NodeState
from dask_autoscaler.observed import Autoscaling, FleetView, GroupConfig
from dask_autoscaler.planner import Planner
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.ports import DrainedFleet
from dask_autoscaler.reconcile import Reconciler
from dask_autoscaler.runtime.metrics import Series
from dask_autoscaler.scheduler.monitor import Monitor, SchedulerPort
from dask_autoscaler.scheduler.transport import Endpoint
from dask_autoscaler.settings import DrainPolicy
from tests.support import values

# Every worker reports this whole process as its memory, so the limits are far above that.
ORDINARY, THREADS = 8 * 10**9, 2


def hungry(share, name, *inputs):
    """Takes this share of an ordinary pod's memory for a moment."""
    worker, call = get_worker(), (name, threading.get_ident())
    worker.appetites[call] = share * ORDINARY
    time.sleep(0.05)
    if sum(list(worker.appetites.values())) > worker.pod.memory:
        worker.run_out_of_memory()
        while worker.status == Status.running:
            time.sleep(0.01)
    del worker.appetites[call]
    return 1 + max(inputs, default=0)


@dataclass(eq=False)
class Pod:
    name: str
    ip: str
    memory: int
    created: float
    drain: Drain | None = None
    worker: Worker | None = None


class Node:
    """Starts and kills the workers."""

    def __init__(self, scheduler, has_fixed_ports=False):
        self.scheduler, self._numbers, self._has_fixed_ports = scheduler, itertools.count(2), has_fixed_ports
        self.groups, self._workers, self._jobs = [], [], []
        # The workers that died through no choice of the autoscaler's, and how many deaths each task was running at.
        self.killed, self.deaths = set(), Counter()

    def start_pod(self, group, memory):
        number = next(self._numbers)
        pod = Pod(f"pod-{number}", f"127.0.0.{number}", memory, time.time())
        group.pods.append(pod)
        self._run(self._start_worker(group, pod))

    def stop_pod(self, group, pod):
        group.pods.remove(pod)
        if pod.worker:
            self._kill(pod.worker)

    def preempt(self, group, pod):
        if pod.worker:
            self.killed.add(pod.worker.address)
        self.stop_pod(group, pod)
        self.start_pod(group, pod.memory)

    async def _start_worker(self, group, pod, predecessor=None):
        port = None
        if predecessor and self._has_fixed_ports:
            port = predecessor.port
            await predecessor.finished()
        options = {"nthreads": THREADS, "memory_limit": pod.memory, "resources": group.resources, "dashboard": False}
        worker = Worker(self.scheduler.address, host=pod.ip, port=port, dashboard_address=f"{pod.ip}:0", **options)
        worker.pod, worker.appetites = pod, {}
        worker.run_out_of_memory = lambda: worker.loop.add_callback(self._kill_for_memory, group, pod, worker)
        self._workers.append(worker)
        await worker
        pod.worker = worker
        if pod not in group.pods:
            self.killed.add(worker.address)
            self._kill(worker)

    def _kill_for_memory(self, group, pod, worker):
        # A restarted worker can get the port of an earlier one, so its address does not say whether it is alive.
        if pod in group.pods and not worker.batched_stream.closed():
            self.killed.add(worker.address)
            self.deaths.update({name for name, _ in list(worker.appetites)})
            self.scheduler.log_event("worker-restart-memory", {"worker": worker.address, "rss": int(0.95 * pod.memory)})
            self._kill(worker)
            pod.worker = None
            self._run(self._start_worker(group, pod, worker))

    def _kill(self, worker):
        """The scheduler hears nothing more from it."""
        with suppress(KeyError):
            self.scheduler.stream_comms[worker.address].abort()
        worker.batched_stream.abort()
        self._run(worker.close(executor_wait=False))

    def _run(self, job):
        self._jobs.append(asyncio.ensure_future(job))

    async def aclose(self):
        for group in self.groups:
            group.pods.clear()
        await asyncio.gather(*self._jobs, return_exceptions=True)
        await asyncio.gather(*(worker.close(executor_wait=False) for worker in self._workers))


class Group(DrainedFleet):
    def __init__(self, node, name, replicas, *, preemptible=False, max_memory=0, **resources):
        self.name, self.replicas, self.resources, self.pods = name, replicas, resources, []
        self.policy, self._count_is_ours = None, False
        self._node, self._preemptible, self._max_memory = node, preemptible, max_memory
        offers = ["--resources", ",".join(f"{key}={value}" for key, value in resources.items())] if resources else []
        self._spec = values.pod_spec("dask", "worker", f"--nthreads={THREADS}", f"--memory-limit={ORDINARY}", *offers)
        node.groups.append(self)
        for _ in range(replicas):
            node.start_pod(self, ORDINARY)

    def observe(self, now):
        node_state = NodeState(is_preemptible=self._preemptible)

        def observed(pod):
            larger = pod.memory if pod.memory > ORDINARY else 0
            objects = (values.pod(pod.name, pod.ip),)
            return WorkerPod(
                pod.name, pod.name, pod.created, objects, drain=pod.drain, size=larger, node_state=node_state
            )

        others = (pod for group in self._node.groups if group is not self for pod in group.pods)
        return FleetView(
            self.replicas,
            self._count_is_ours,
            self._spec,
            [observed(pod) for pod in self.pods],
            foreign={pod.ip: values.pod(pod.name, pod.ip) for pod in others},
            max_memory=self._max_memory,
        )

    async def scale(self, replicas):
        self.replicas, self._count_is_ours = replicas, True
        return True

    async def add(self, pods, size=0):
        for _ in range(pods):
            self._node.start_pod(self, size or ORDINARY)

    async def record(self, pod, drain):
        for own in self._named(pod):
            own.drain = drain

    async def remove(self, removal, replicas):
        if replicas < self.replicas:
            await self.scale(replicas)
        for pod in removal.pods if await removal.confirm(removal.pods) else ():
            for own in self._named(pod):
                self._node.stop_pod(self, own)
            removal.done(pod)

    def _named(self, pod):
        return [own for own in self.pods if own.name == pod.uid]


async def operate(node):
    """Reconciles every group, for ever."""

    async def reconcile(group):
        reconciler = Reconciler(planner, SchedulerPort(monitor, lambda: None), time.time)
        while True:
            autoscaling = group.policy and Autoscaling("autoscaler", group.policy)
            await reconciler.reconcile(group, GroupConfig(group.name, DrainPolicy(), autoscaling), lambda report: None)
            await asyncio.sleep(0.05)

    planner = Planner()
    monitor = Monitor(Series("namespace", "cluster"), time.time, lambda: None, lambda: None)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(monitor.follow, Endpoint("127.0.0.1", node.scheduler.port))
        for group in node.groups:
            tasks.start_soon(reconcile, group)
