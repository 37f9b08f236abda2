"""A container, as a local process. Its image is not pulled: the command runs in our own environment."""

import re
import time
from contextlib import suppress
from pathlib import Path

import anyio

from dask_autoscaler.model.objects import Json, instant
from dask_sandbox.network import connections_of, port_number
from dask_sandbox.processes import Process, kill_tree, spawn

POLL = 0.05
LONGEST_BACKOFF = 10


class Container:
    """`status` is its entry in the pod's `containerStatuses`."""

    def __init__(self, spec: Json, pod: Json, ip: str, env: dict[str, str], directory: Path) -> None:
        self.status: Json = {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0}
        self.status |= {"ready": False, "state": {"waiting": {"reason": "ContainerCreating"}}}
        self._spec, self._pod, self._ip = spec, pod, ip
        self._log = directory / f"{spec['name']}.log"
        self._env = dict(env)
        for variable in spec.get("env", ()):
            self._env[variable["name"]] = self._expand(variable.get("value", ""))
        self._process: Process | None = None
        self._stopping = False

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def run(self) -> None:
        """Start it, and restart it as the pod's policy says."""
        if ".invalid/" in self._spec["image"]:  # a domain that is reserved never to exist
            message = f'Back-off pulling image "{self._spec["image"]}"'
            self.status["state"] = {"waiting": {"reason": "ImagePullBackOff", "message": message}}
            await anyio.sleep_forever()
        while True:
            ended = await self._run_once()
            self.status |= {"ready": False, "state": {"terminated": ended}}
            policy = self._pod["restartPolicy"]
            if self._stopping or policy == "Never" or (policy == "OnFailure" and not ended["exitCode"]):
                return
            restarts = self.status["restartCount"]
            if restarts:
                waiting = {"reason": "CrashLoopBackOff", "message": "back-off restarting failed container"}
                self.status |= {"state": {"waiting": waiting}, "lastState": {"terminated": ended}}
            await anyio.sleep(min(2**restarts, LONGEST_BACKOFF))
            if self._stopping:
                return
            self.status |= {"restartCount": restarts + 1, "lastState": {"terminated": ended}}

    async def stop(self) -> None:
        """Cancel this at the end of the grace period."""
        self._stopping = True
        await self._end_process()

    async def _end_process(self) -> None:
        """The preStop hook, then SIGTERM, then once cancelled SIGKILL."""
        process = self._process
        try:
            await self._run_hook()
            if process and process.poll() is None:
                process.terminate()
                await _exit_of(process)
        finally:
            if process:
                kill_tree(process)

    async def _run_once(self) -> Json:
        # The only image whose entrypoint we know is our own.
        entrypoint = ["dask-autoscaler"] if "dask-autoscaler" in self._spec["image"] else []
        words = [*self._spec.get("command", entrypoint), *self._spec.get("args", ())]
        command, started = [self._expand(word) for word in words], instant(time.time())
        try:
            process = self._process = spawn(command, self._log, self._env)
        except (OSError, IndexError) as error:
            ended: Json = {"exitCode": 128, "reason": "StartError", "message": str(error)}
        else:
            self.status["state"] = {"running": {"startedAt": started}}
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._probe_readiness)
                    tasks.start_soon(self._probe_liveness)
                    code = await _exit_of(process)
                    tasks.cancel_scope.cancel()
            finally:
                kill_tree(process)
            ended = {"exitCode": code if code >= 0 else 128 - code, "reason": "Error" if code else "Completed"}
        return ended | {"startedAt": started, "finishedAt": instant(time.time())}

    async def _probe_readiness(self) -> None:
        probe = self._spec.get("readinessProbe", {})
        while "exec" in probe:
            checker = spawn([self._expand(word) for word in probe["exec"]["command"]], self._log, self._env)
            self.status["ready"] = await _exit_of(checker) == 0
            await anyio.sleep(0.25)
        port = (probe.get("httpGet") or probe.get("tcpSocket") or {}).get("port")
        while port and not await _is_open(self._ip, port_number(self._pod, port)):  # noqa: ASYNC110
            await anyio.sleep(0.1)
        self.status["ready"] = True

    async def _probe_liveness(self) -> None:
        """Only `exec` probes, and one failure is enough."""
        probe = self._spec.get("livenessProbe", {})
        while "exec" in probe and not self._stopping:
            await anyio.sleep(0.5)
            if await _exit_of(spawn(probe["exec"]["command"], self._log, self._env)):
                with anyio.move_on_after((self._pod | probe)["terminationGracePeriodSeconds"]):
                    await self._end_process()
                return

    async def _run_hook(self) -> None:
        command = self._spec.get("lifecycle", {}).get("preStop", {}).get("exec", {}).get("command")
        if not command or not self.alive:
            return
        connections = self._log.with_suffix(".tcp")

        def show_connections() -> None:
            draft = connections.with_suffix(".draft")
            draft.write_text(connections_of(self._ip))
            draft.replace(connections)

        show_connections()
        hook = spawn([word.replace("/proc/net/tcp", str(connections)) for word in command], self._log, self._env)
        try:
            while hook.poll() is None and self.alive:
                await anyio.sleep(0.2)
                show_connections()
        finally:
            kill_tree(hook)

    def _expand(self, text: str) -> str:
        return re.sub(r"\$\((\w+)\)", lambda match: self._env.get(match[1], match[0]), text)


async def _exit_of(process: Process) -> int:
    while (code := process.poll()) is None:  # noqa: ASYNC110
        await anyio.sleep(POLL)
    return code


async def _is_open(ip: str, port: int) -> bool:
    with suppress(OSError):
        await (await anyio.connect_tcp(ip, port)).aclose()
        return True
    return False
