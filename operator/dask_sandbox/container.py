"""A container, run as a local process. No image is pulled: the command runs in our own Python environment."""

import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

from dask_autoscaler.kube.objects import Json, instant
from dask_sandbox.binaries import ensure_kubernetes
from dask_sandbox.network import connections_of, port_number
from dask_sandbox.processes import Process, Spawn, kill_tree

POLL = 0.1
LONGEST_BACKOFF = 10


@dataclass(frozen=True)
class PodContext:
    """What the containers of one pod have in common."""

    spec: Json
    ip: str
    env: dict[str, str]
    directory: Path
    spawn: Spawn
    on_status_change: Callable[[], None]
    has_kubelet: Callable[[], bool]


class LocalContainer:
    """`status` is the container's entry in the pod's `containerStatuses`. It is replaced, never changed in place."""

    def __init__(self, spec: Json, pod: PodContext) -> None:
        self.status: Json = {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0}
        self.status |= {"ready": False, "state": {"waiting": {"reason": "ContainerCreating"}}}
        self._spec, self._pod = spec, pod
        self._log = pod.directory / f"{spec['name']}.log"
        self._termination_log = self._log.with_suffix(".termination")
        self._env = pod.env | {"SANDBOX_TERMINATION_LOG": str(self._termination_log)}
        for variable in spec.get("env", ()):
            self._env[variable["name"]] = self._value_of(variable)
        self._process: Process | None = None
        self._stopping = False

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def run(self) -> None:
        """Start the container, and restart it as the pod's `restartPolicy` says."""
        if ".invalid/" in self._spec["image"]:  # a domain that is reserved never to exist
            message = f'Back-off pulling image "{self._spec["image"]}"'
            self._set_status(state={"waiting": {"reason": "ImagePullBackOff", "message": message}})
            await anyio.sleep_forever()
        while True:
            ended = await self._run_once()
            self._set_status(ready=False, state={"terminated": ended})
            policy = self._pod.spec["restartPolicy"]
            if self._stopping or policy == "Never" or (policy == "OnFailure" and not ended["exitCode"]):
                return
            restarts = self.status["restartCount"]
            if restarts:
                waiting = {"reason": "CrashLoopBackOff", "message": "back-off restarting failed container"}
                self._set_status(state={"waiting": waiting}, lastState={"terminated": ended})
            await anyio.sleep(min(2**restarts, LONGEST_BACKOFF))
            while not self._pod.has_kubelet():  # noqa: ASYNC110
                await anyio.sleep(1)
            if self._stopping:
                return
            self._set_status(restartCount=restarts + 1, lastState={"terminated": ended})

    async def stop(self) -> None:
        """Stop the container for good. The caller cancels this when the grace period ends."""
        self._stopping = True
        await self._end_process()

    async def _end_process(self) -> None:
        """Run the preStop hook, then send SIGTERM and wait. Being cancelled sends SIGKILL."""
        if (process := self._process) is None:
            return
        with ExitStack() as at_end:
            at_end.callback(kill_tree, process)
            await self._run_hook(at_end)
            if process.poll() is None:
                process.terminate()
                await _exit_of(process)

    async def _run_once(self) -> Json:
        words = [*self._spec.get("command", _entrypoint_of(self._spec["image"])), *self._spec.get("args", ())]
        command, started = [self._in_volume(self._expand(word)) for word in words], instant(time.time())
        self._termination_log.write_text("")
        try:
            process = self._process = self._spawn(command)
        except (OSError, IndexError) as error:
            ended: Json = {"exitCode": 128, "reason": "StartError", "message": str(error)}
        else:
            self._set_status(state={"running": {"startedAt": started}})
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._probe_readiness)
                    tasks.start_soon(self._probe_liveness)
                    code = await _exit_of(process)
                    tasks.cancel_scope.cancel()
            finally:
                kill_tree(process)
            ended = {"exitCode": code if code >= 0 else 128 - code, "reason": "Error" if code else "Completed"}
            ended["message"] = self._termination_log.read_text()
        return ended | {"startedAt": started, "finishedAt": instant(time.time())}

    async def _probe_readiness(self) -> None:
        probe = self._spec.get("readinessProbe", {})
        while "exec" in probe:
            checker = self._spawn([self._expand(word) for word in probe["exec"]["command"]])
            self._set_status(ready=await _exit_of(checker) == 0)
            await anyio.sleep(0.25)
        port = (probe.get("httpGet") or probe.get("tcpSocket") or {}).get("port")
        while port and not await _is_open(self._pod.ip, port_number(self._pod.spec, port)):  # noqa: ASYNC110
            await anyio.sleep(0.1)
        self._set_status(ready=True)

    async def _probe_liveness(self) -> None:
        """Runs only `exec` probes, and stops the container at the first failure."""
        probe = self._spec.get("livenessProbe", {})
        while "exec" in probe and not self._stopping:
            await anyio.sleep(0.5)
            if await _exit_of(self._spawn(probe["exec"]["command"])):
                with anyio.move_on_after((self._pod.spec | probe)["terminationGracePeriodSeconds"]):
                    await self._end_process()
                return

    async def _run_hook(self, at_end: ExitStack) -> None:
        """Processes that the hook leaves behind last until the container ends."""
        command = self._spec.get("lifecycle", {}).get("preStop", {}).get("exec", {}).get("command")
        if not command or not self.alive:
            return
        # Hooks read /proc/net/tcp, which here lists every pod's connections. They get a file with only this pod's.
        connections = self._log.with_suffix(".tcp")

        def write_connections() -> None:
            draft = connections.with_suffix(".draft")
            draft.write_text(connections_of(self._pod.ip))
            draft.replace(connections)

        write_connections()
        hook = self._spawn([word.replace("/proc/net/tcp", str(connections)) for word in command])
        at_end.callback(kill_tree, hook)
        while hook.poll() is None and self.alive:
            await anyio.sleep(0.2)
            write_connections()

    def _spawn(self, command: list[str]) -> Process:
        return self._pod.spawn(command, self._log, self._env)

    def _set_status(self, **fields: object) -> None:
        self.status = self.status | fields
        self._pod.on_status_change()

    def _value_of(self, variable: Json) -> str:
        if variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath") == "metadata.name":
            return self._pod.directory.name
        return self._in_volume(self._expand(variable.get("value", "")))

    def _in_volume(self, value: str) -> str:
        """Nothing can be mounted here, so a path into a volume becomes that of the kubelet's copy."""
        for mount in self._spec.get("volumeMounts", ()):
            copy = self._pod.directory / "volumes" / mount["name"]
            if copy.is_dir() and Path(value).is_relative_to(mount["mountPath"]):
                return str(copy / Path(value).relative_to(mount["mountPath"]))
        return value

    def _expand(self, text: str) -> str:
        """Replace each `$(NAME)` with that environment variable, as Kubernetes does."""
        return re.sub(r"\$\((\w+)\)", lambda match: self._env.get(match[1], match[0]), text)


def _entrypoint_of(image: str) -> list[str]:
    """It is known only for our own image and for kubectl's."""
    if "/kubectl:" in image:
        return [str(ensure_kubernetes() / "kubectl")]
    return ["dask-autoscaler"] if "dask-autoscaler" in image else []


async def _exit_of(process: Process) -> int:
    if process.poll() is None:
        with suppress(OSError), ExitStack() as at_end:  # kernels before 5.3 have no pidfd
            descriptor = os.pidfd_open(process.pid)
            at_end.callback(os.close, descriptor)
            await anyio.wait_readable(descriptor)
    while (code := process.poll()) is None:  # noqa: ASYNC110
        await anyio.sleep(POLL)
    return code


async def _is_open(ip: str, port: int) -> bool:
    with suppress(OSError):
        await (await anyio.connect_tcp(ip, port)).aclose()
        return True
    return False
