"""The sandbox's nodes: this schedules pods, runs them as local processes, and reports their status.

There is one node to begin with, which takes any number of pods. A Node object that is added takes those that select
it, up to its `allocatable.pods`. While its condition `Ready` is not True it reports and restarts nothing, and its
pods run on.
"""

import base64
import itertools
import json
import logging
import math
import signal
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.objects import Json, Key, Untyped, instant
from dask_autoscaler.kube.resources import CONFIG_MAPS, NODES, PODS, SECRETS, SERVICES
from dask_autoscaler.runtime.queue import DONE, Result, WorkQueue
from dask_sandbox.container import LocalContainer, PodContext
from dask_sandbox.network import pod_address, pod_environment, publish_service
from dask_sandbox.processes import Spawn, spawn

NODE = "sandbox"
UNSCHEDULABLE = "0/1 nodes are available: 1 node(s) didn't match Pod's node affinity/selector."


@dataclass
class _RunningPod:
    uid: str
    context: PodContext
    containers: list[LocalContainer]
    # Cancelling either scope kills the containers. The deadline of `grace` is the end of the grace period.
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    grace: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    started: float = field(default_factory=time.time)
    reported: Json = field(default_factory=dict)
    ended_containers: int = 0
    stopping: bool = False
    stopped: bool = False

    async def run(self) -> None:
        async def run_one(container: LocalContainer) -> None:
            await container.run()
            self.ended_containers += 1
            self.context.on_status_change()

        with self.scope:
            async with anyio.create_task_group() as tasks:
                for container in self.containers:
                    tasks.start_soon(run_one, container)

    async def stop(self) -> None:
        with self.grace:
            async with anyio.create_task_group() as tasks:
                for container in self.containers:
                    tasks.start_soon(container.stop)
        self.stopped = True
        self.context.on_status_change()

    def status(self) -> Json:
        statuses = [container.status for container in self.containers]
        if self.ended_containers == len(statuses):
            failed = any(status["state"].get("terminated", {"exitCode": 1})["exitCode"] for status in statuses)
            phase = "Failed" if failed else "Succeeded"
        else:
            started = all("lastState" in each or "waiting" not in each["state"] for each in statuses)
            phase = "Running" if started else "Pending"
        ip = self.context.ip
        return {"phase": phase, "podIP": ip, "podIPs": [{"ip": ip}], "containerStatuses": statuses}


class Kubelet:
    """Runs each pod on a loopback address of its own. A pod is unschedulable until a node fits its selector."""

    def __init__(self, api: Api, tasks: TaskGroup, kubeconfig: Path, network: str, spawn: Spawn) -> None:
        self._api, self._tasks, self._kubeconfig, self._spawn = api, tasks, kubeconfig, spawn
        self._ips = (pod_address(network, number) for number in itertools.count())
        self._pods = Cache(
            api,
            PODS.read_as(Untyped),
            index=lambda pod: pod.spec.get("nodeName") and pod.namespace,
            other_index=_node_key,
        )
        self._services = Cache(api, SERVICES, index=lambda service: service.namespace)
        self._nodes = Cache(api, NODES.read_as(Untyped))
        self._unschedulable: set[Key] = set()
        # The node of each pod that has been bound, until the cache shows that.
        self._binding: dict[Key, str] = {}
        self._queue = WorkQueue("pod")
        self._running: dict[Key, _RunningPod] = {}

    async def run(self) -> None:
        await self._api.create(NODES, {"metadata": {"name": NODE}})
        self._pods.listen(self._on_pod)
        self._services.listen(self._publish)
        self._nodes.listen(self._on_node)
        for cache in (self._pods, self._services, self._nodes):
            self._tasks.start_soon(cache.run)
        await self._queue.run(self._reconcile)

    def _on_pod(self, pod: Untyped) -> None:
        self._queue.add(pod.key)
        if pod.spec.get("nodeName", NODE) != NODE and self._pods.get(pod.key) is None:
            self._retry_unschedulable()
        for service in self._services.under(pod.namespace) if pod.spec.get("nodeName") else ():
            self._publish(service)

    def _on_node(self, node: Untyped) -> None:
        for pod in self._pods.under(node.key) if node.name != NODE else ():
            self._queue.add(pod.key)
        self._retry_unschedulable()

    def _retry_unschedulable(self) -> None:
        while self._unschedulable:
            self._queue.add(self._unschedulable.pop())

    def _publish(self, service: Untyped) -> None:
        pods = self._pods.under(service.namespace) if self._services.get(service.key) else ()
        publish_service(self._kubeconfig.parent, service, pods)

    async def _reconcile(self, key: Key) -> Result:
        pod, running = self._pods.get(key), self._running.get(key)
        if pod is None or pod.spec.get("nodeName"):
            self._binding.pop(key, None)
        if running and (pod is None or pod.uid != running.uid):
            self._running.pop(key).scope.cancel()
            running = None
        if pod is None:
            return DONE
        if not pod.spec.get("nodeName"):
            await self._schedule(pod)
            return DONE
        if not self._has_kubelet(pod):
            return DONE
        if running is None and not pod.deleting:
            running = self._running[key] = await self._start(pod)
        if running:
            deadline = running.started + pod.spec.get("activeDeadlineSeconds", math.inf)
            if (pod.deleting or time.time() >= deadline) and not running.stopping:
                running.stopping = True
                self._tasks.start_soon(running.stop)
            if running.stopping:  # deleting the pod again can shorten its grace period
                grace_period = pod.metadata.deletion_grace_period_seconds or 1
                running.grace.deadline = min(running.grace.deadline, anyio.current_time() + grace_period)
            await self._report(pod, running)
        if pod.deleting and (running is None or running.stopped):
            body = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
            await self._api.request("DELETE", PODS.path(*key), body)
        return Result(deadline) if running and not running.stopping else DONE

    async def _schedule(self, pod: Untyped) -> None:
        if pod.deleting or pod.spec.get("schedulingGates") or pod.spec["schedulerName"] != "default-scheduler":
            return
        if node := self._binding.get(pod.key) or self._find_node(pod.spec.get("nodeSelector", {})):
            self._binding[pod.key] = node
            binding = {"metadata": {"name": pod.name}, "target": {"kind": "Node", "name": node}}
            await self._api.request("POST", PODS.path(*pod.key, "binding"), binding)
            return
        self._unschedulable.add(pod.key)
        # As with kube-scheduler, a pod that was gated keeps its transition time, since the status stays False.
        before = _scheduled_condition(pod) or {"type": "PodScheduled", "lastTransitionTime": instant(time.time())}
        condition = before | {"status": "False", "reason": "Unschedulable", "message": UNSCHEDULABLE}
        if condition != before:
            await self._pods.replace(pod, {"/status/conditions": [condition]}, subresource="status")

    def _has_kubelet(self, pod: Untyped) -> bool:
        return _is_ready(self._nodes.get(_node_key(pod)))

    def _find_node(self, selector: Json) -> str:
        """The first that fits, by name."""

        def fits(node: Untyped) -> bool:
            most = float(node.status.get("allocatable", {}).get("pods", math.inf))
            bound = {pod.key for pod in self._pods.under(node.key)} if most < math.inf else set()
            bound.update(key for key, name in self._binding.items() if name == node.name)
            return len(bound) < most and _is_ready(node)

        selected = (node for node in self._nodes if selector.items() <= node.metadata.labels.items())
        return min((node.name for node in selected if fits(node)), default="") if selector else NODE

    async def _start(self, pod: Untyped) -> _RunningPod:
        sandbox, ip = self._kubeconfig.parent, next(self._ips)
        directory = sandbox / "pods" / pod.namespace / pod.name
        directory.mkdir(parents=True, exist_ok=True)
        env = pod_environment(sandbox, ip, pod.namespace) | {"HOME": str(directory), "TMPDIR": str(directory)}
        if pod.spec.get("serviceAccountName", "default") != "default":
            env["KUBECONFIG"] = str(await self._write_credentials(pod, directory / "kubeconfig"))
        for volume in pod.spec.get("volumes", ()):
            for name, content in (await self._read_volume(pod.namespace, volume)).items():
                file = anyio.Path(directory, "volumes", volume["name"], name)
                await file.parent.mkdir(parents=True, exist_ok=True)
                await file.write_bytes(content)
        on_change, has_kubelet = partial(self._queue.add, pod.key), partial(self._has_kubelet, pod)
        context = PodContext(pod.spec, ip, env, directory, self._spawn, on_change, has_kubelet)
        running = _RunningPod(pod.uid, context, [LocalContainer(each, context) for each in pod.spec["containers"]])
        self._tasks.start_soon(running.run)
        return running

    async def _read_volume(self, namespace: str, volume: Json) -> dict[str, bytes]:
        """The files of a Secret or a ConfigMap. If that does not exist yet, this fails and the pod is tried again."""
        if secret := volume.get("secret"):
            found = json.loads(await self._api.request("GET", SECRETS.path(namespace, secret["secretName"])))
            return {name: base64.b64decode(encoded) for name, encoded in found.get("data", {}).items()}
        if config_map := volume.get("configMap"):
            found = json.loads(await self._api.request("GET", CONFIG_MAPS.path(namespace, config_map["name"])))
            return {name: text.encode() for name, text in found.get("data", {}).items()}
        return {}

    async def _write_credentials(self, pod: Untyped, path: Path) -> Path:
        account = f"/api/v1/namespaces/{pod.namespace}/serviceaccounts/{pod.spec['serviceAccountName']}"
        config = json.loads(self._kubeconfig.read_text())
        reply = json.loads(await self._api.request("POST", f"{account}/token", {"spec": {}}))
        config["users"][0]["user"]["token"] = reply["status"]["token"]
        config["contexts"][0]["context"]["namespace"] = pod.namespace
        await anyio.Path(path).write_text(json.dumps(config))
        return path

    async def _report(self, pod: Untyped, running: _RunningPod) -> None:
        status = running.status()
        if status == running.reported:
            return
        ready, now = str(all(each["ready"] for each in status["containerStatuses"])), instant(time.time())
        kinds = ("Ready", "ContainersReady")
        conditions = [{"type": kind, "status": ready, "lastTransitionTime": now} for kind in kinds]
        conditions += filter(None, [_scheduled_condition(pod)])
        await self._api.patch(self._pods.resource, pod.key, {"status": status | {"conditions": conditions}}, "status")
        running.reported = status


def _node_key(pod: Untyped) -> Key:
    return Key("", pod.spec.get("nodeName", ""))


def _is_ready(node: Untyped | None) -> bool:
    conditions = node.status.get("conditions", ()) if node else ()
    return all(each["status"] == "True" for each in conditions if each["type"] == "Ready")


def _scheduled_condition(pod: Untyped) -> Json | None:
    return next((each for each in pod.status.get("conditions", ()) if each["type"] == "PodScheduled"), None)


async def _serve(kubeconfig: Path, network: str, spawn: Spawn) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        async with Api.connect(Source(kubeconfig)) as api, anyio.create_task_group() as tasks:
            tasks.start_soon(Kubelet(api, tasks, kubeconfig, network, spawn).run)
            await anext(signals)
            tasks.cancel_scope.cancel()


def main(spawn: Spawn) -> None:
    logging.basicConfig()
    anyio.run(_serve, Path(sys.argv[1]), sys.argv[2], spawn)


if __name__ == "__main__":
    main(spawn)
