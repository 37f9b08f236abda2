"""Pods and snapshots made briefly, and a way to put them to the real planner."""

import msgspec

from dask_autoscaler.kube.objects import Pod, PodSpec
from dask_autoscaler.observed import Autoscaling, FleetView, GroupConfig, Observed
from dask_autoscaler.plan import Applied
from dask_autoscaler.pods import WorkerPod
from dask_autoscaler.scheduler.snapshot import SchedulerView, Snapshot, Worker
from dask_autoscaler.settings import DrainPolicy
from dask_autoscaler.sizing.shape import ShapeOverride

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
    view, timeouts = (
        None if answers else SchedulerView(),
        {"pending_timeout": pending_timeout, "join_timeout": join_timeout},
    )
    return tracker.track(observed(pods, now=now, view=view, **timeouts))


def observed(pods, replicas=None, *, now=NOW, view=None, config=None, replies=(), is_fresh=True, **fleet):
    """By default the group has as many replicas as pods, and the scheduler knows only their workers."""
    fleet = {"count_is_ours": False, "pod_spec": PodSpec()} | fleet
    fleet = FleetView(len(pods) if replicas is None else replicas, pods=pods, **fleet)
    config, view = config or GroupConfig("g", DrainPolicy()), view or SchedulerView(snapshot(pods))
    return Observed(now, config, fleet, view, pods, replies=replies, is_fresh=is_fresh)


def reconcile(planner, seen):
    """Returns the plan, and the report once all of it has been carried out."""
    plan = planner.plan(seen)
    applied = Applied(went_ahead=True, removed={pod.uid for pod, _ in plan.drains.removals})
    return plan, planner.conclude(plan, applied, seen.now)


def autoscaled(group, pods, load, policy, *, now=NOW, siblings=(), others=(), replicas=None, startup=20):
    """`group` has a name, a shape and `is_default`. `others` are the workers that are not its own."""
    shape = group.shape
    stated = ShapeOverride(shape.processes, shape.threads, shape.memory, shape.resources or None)
    policy = msgspec.structs.replace(policy, shape=stated, startup=startup)
    config = GroupConfig(group.name, None, Autoscaling("autoscaler", policy, siblings))
    view = SchedulerView(snapshot(pods, others=others), load=load)
    fleet = {"count_is_ours": True, "is_default": group.is_default, "stored_shape": shape}
    return observed(pods, replicas, now=now, view=view, config=config, **fleet)
