"""The engine's values, made briefly."""

import msgspec

from dask_autoscaler.model.fleet import FleetView
from dask_autoscaler.model.goal import Goal
from dask_autoscaler.model.objects import Pod, PodSpec
from dask_autoscaler.model.snapshot import Snapshot, Worker
from dask_autoscaler.model.worker_pod import WorkerPod
from dask_autoscaler.retirement.counts import count_replicas
from dask_autoscaler.retirement.inputs import DrainInputs
from dask_autoscaler.retirement.plan import make_plan

GB = 10**9
NOW = 10_000.0


def pod_spec(*args, env=None, limits=None, **container):
    variables = [{"name": key, "value": value} for key, value in (env or {}).items()]
    own = {"name": "main", "args": args, "env": variables, "resources": {"limits": limits or {}}}
    return msgspec.convert({"containers": [own | container]}, PodSpec)


def pod(name, ip=None, spec=None, phase="Running", metadata=None, **status):
    body = {
        "metadata": {"name": name, "uid": name, **(metadata or {})},
        "spec": msgspec.to_builtins(spec or PodSpec()),
        "status": {"phase": phase, "podIPs": [{"ip": ip}] if ip else [], **status},
    }
    return msgspec.convert(body, Pod)


def joined(name, created=0, *, tasks=0, held=0, cordoned=False, memory=10 * GB, **fields):
    status = "closing_gracefully" if cordoned else "running"
    worker = Worker(name, name, status, memory_limit=memory, held_bytes=held, running=tasks, assigned=tasks)
    return WorkerPod(name, name, created, (pod(name),), (worker,), **fields)


def unjoined(name, created=0, *, running=False, **fields):
    return WorkerPod(name, name, created, (pod(name, phase="Running" if running else "Pending"),), **fields)


def snapshot(pods, protected=(), others=()):
    """As a scheduler would answer: the idle and the emptiest rank first."""
    workers = (*(worker for each in pods for worker in each.workers), *others)
    ranked = sorted(workers, key=lambda worker: (worker.busy, worker.held_bytes))
    ranking = tuple(worker.address for worker in ranked if worker.address not in protected)
    busy = any(worker.busy for worker in workers)
    return Snapshot(NOW, workers, busy=busy, detailed=True, ranking=ranking, shuffles_avoid_cordons=True)


def track(tracker, pods, now, answers=True, pending_timeout=600, join_timeout=600):
    fleet = FleetView(len(pods), False, PodSpec(), pods, pending_timeout=pending_timeout, join_timeout=join_timeout)
    return tracker.track(pods, fleet, snapshot(pods) if answers else None, now)


def plan(pods, goal, **fields):
    goal = Goal(goal) if isinstance(goal, int) else goal
    inputs = DrainInputs(**{"now": NOW, "pods": pods, "goal": goal, "snapshot": snapshot(pods)} | fields)
    return make_plan(inputs, count_replicas(pods, goal))
