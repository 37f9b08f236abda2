"""The sandbox's one node: it schedules pods, runs them as local processes, and reports their status."""

import copy
import itertools
import json
import logging
import math
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.resources import NODES, PODS, SERVICES
from dask_autoscaler.model.objects import Json, Key, Untyped, instant
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_sandbox.container import Container
from dask_sandbox.network import pod_address, pod_environment, publish_service

NODE = "sandbox"
STATUS_INTERVAL = 0.1
UNSCHEDULABLE = "0/1 nodes are available: 1 node(s) didn't match Pod's node affinity/selector."


@dataclass
class _Running:
    uid: str
    ip: str
    containers: list[Container]
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    grace: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    started: float = field(default_factory=time.time)
    reported: Json = field(default_factory=dict)
    ended: int = 0
    stopping: bool = False
    stopped: bool = False


class Kubelet:
    """Binds every pod that has no node selector, and gives it a loopback address of its own."""

    def __init__(self, api: Api, tasks: TaskGroup, kubeconfig: Path, network: str) -> None:
        self._api, self._tasks, self._kubeconfig = api, tasks, kubeconfig
        self._ips = (pod_address(network, number) for number in itertools.count())
        self._pods = Cache(api, PODS.read_as(Untyped), index=lambda pod: pod.spec.get("nodeName") and pod.namespace)
        self._services = Cache(api, SERVICES, index=lambda service: service.namespace)
        self._queue = WorkQueue("pod")
        self._running: dict[Key, _Running] = {}

    async def run(self) -> None:
        await self._api.create(NODES, {"metadata": {"name": NODE}})
        self._pods.listen(self._on_pod)
        self._services.listen(self._publish)
        self._tasks.start_soon(self._pods.run)
        self._tasks.start_soon(self._services.run)
        await self._queue.run(self._reconcile)

    def _on_pod(self, pod: Untyped) -> None:
        self._queue.add(pod.key)
        for service in self._services.under(pod.namespace) if pod.spec.get("nodeName") else ():
            self._publish(service)

    def _publish(self, service: Untyped) -> None:
        pods = self._pods.under(service.namespace) if self._services.get(service.key) else ()
        publish_service(self._kubeconfig.parent, service, pods)

    async def _reconcile(self, key: Key) -> Result:
        pod, running = self._pods.get(key), self._running.get(key)
        if running and (pod is None or pod.uid != running.uid):
            self._running.pop(key).scope.cancel()
            running = None
        if pod is None:
            return DONE
        if not pod.spec.get("nodeName"):
            await self._schedule(pod)
            return DONE
        if running is None and not pod.deleting:
            running = self._running[key] = await self._start(pod)
        if running:
            expired = time.time() >= running.started + pod.spec.get("activeDeadlineSeconds", math.inf)
            grace_period = pod.metadata.deletion_grace_period_seconds or 1
            if (pod.deleting or expired) and not running.stopping:
                running.stopping = True
                self._tasks.start_soon(_stop, running)
            if running.stopping:  # deleting it again can shorten the period
                running.grace.deadline = min(running.grace.deadline, anyio.current_time() + grace_period)
            await self._report(pod, running)
        if pod.deleting and (running is None or running.stopped):
            body = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
            await self._api.request("DELETE", PODS.path(*key), body)
            return DONE
        return Result(time.time() + STATUS_INTERVAL)

    async def _schedule(self, pod: Untyped) -> None:
        if pod.deleting or pod.spec.get("schedulingGates") or pod.spec["schedulerName"] != "default-scheduler":
            return
        if not pod.spec.get("nodeSelector"):
            binding = {"metadata": {"name": pod.name}, "target": {"kind": "Node", "name": NODE}}
            await self._api.request("POST", PODS.path(*pod.key, "binding"), binding)
        elif not pod.status.get("conditions"):
            condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": UNSCHEDULABLE}
            await self._pods.replace(pod, {"/status/conditions": [condition]}, subresource="status")

    async def _start(self, pod: Untyped) -> _Running:
        sandbox, ip = self._kubeconfig.parent, next(self._ips)
        directory = sandbox / "pods" / pod.namespace / pod.name
        directory.mkdir(parents=True, exist_ok=True)
        env = pod_environment(sandbox, ip, pod.namespace) | {"HOME": str(directory), "TMPDIR": str(directory)}
        if pod.spec.get("serviceAccountName", "default") != "default":
            env["KUBECONFIG"] = str(await self._write_credentials(pod, directory / "kubeconfig"))
        running = _Running(
            pod.uid, ip, [Container(each, pod.spec, ip, env, directory) for each in pod.spec["containers"]]
        )
        self._tasks.start_soon(_run, running)
        return running

    async def _write_credentials(self, pod: Untyped, path: Path) -> Path:
        account = f"/api/v1/namespaces/{pod.namespace}/serviceaccounts/{pod.spec['serviceAccountName']}"
        config = json.loads(self._kubeconfig.read_text())
        reply = json.loads(await self._api.request("POST", f"{account}/token", {"spec": {}}))
        config["users"][0]["user"]["token"] = reply["status"]["token"]
        config["contexts"][0]["context"]["namespace"] = pod.namespace
        await anyio.Path(path).write_text(json.dumps(config))
        return path

    async def _report(self, pod: Untyped, running: _Running) -> None:
        statuses = copy.deepcopy([container.status for container in running.containers])
        if running.ended == len(statuses):
            failed = any(status["state"].get("terminated", {"exitCode": 1})["exitCode"] for status in statuses)
            phase = "Failed" if failed else "Succeeded"
        else:
            started = all("lastState" in each or "waiting" not in each["state"] for each in statuses)
            phase = "Running" if started else "Pending"
        status = {"phase": phase, "podIP": running.ip, "podIPs": [{"ip": running.ip}], "containerStatuses": statuses}
        if status != running.reported:
            ready, now = str(all(each["ready"] for each in statuses)), instant(time.time())
            kinds = ("Ready", "ContainersReady")
            conditions = [{"type": kind, "status": ready, "lastTransitionTime": now} for kind in kinds]
            await self._api.patch(
                self._pods.resource, pod.key, {"status": status | {"conditions": conditions}}, "status"
            )
            running.reported = status


async def _run(running: _Running) -> None:
    async def run_one(container: Container) -> None:
        await container.run()
        running.ended += 1

    with running.scope:
        async with anyio.create_task_group() as tasks:
            for container in running.containers:
                tasks.start_soon(run_one, container)


async def _stop(running: _Running) -> None:
    with running.grace:
        async with anyio.create_task_group() as tasks:
            for container in running.containers:
                tasks.start_soon(container.stop)
    running.stopped = True


async def _main(kubeconfig: Path, network: str) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        async with Api.connect(Source(kubeconfig)) as api, anyio.create_task_group() as tasks:
            tasks.start_soon(Kubelet(api, tasks, kubeconfig, network).run)
            await anext(signals)
            tasks.cancel_scope.cancel()


if __name__ == "__main__":
    logging.basicConfig()
    anyio.run(_main, Path(sys.argv[1]), sys.argv[2])
