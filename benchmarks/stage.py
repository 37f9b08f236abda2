"""A fresh sandbox with one operator in it, and what that operator costs."""

import json
import sys
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from dask_sandbox.processes import running
from harness import incumbent
from harness.audit import audit_log, open_audited_sandbox
from harness.gateway import WORKERS
from harness.space import Space
from harness.waiting import until

Figures = dict[str, float]
OURS, THEIRS = "dask-autoscaler", "dask-kubernetes"
# Our operator, told to start all the pods at the first submit and to keep them. No autoscaler can be quicker.
AT_MAXIMUM = "the maximum from the start"
GATEWAY, THROUGH_GATEWAY = "Dask Gateway", "dask-autoscaler through Gateway"


@dataclass(frozen=True)
class Stage:
    space: Space
    operator: psutil.Process
    contender: str = OURS

    def workers(self) -> Sized:
        """Those that are paid for. Gateway's own backend makes bare pods, and leaves them when they have ended."""
        if self.contender == THROUGH_GATEWAY:
            return self.space.names("deployments", WORKERS)
        if self.contender != GATEWAY:
            return self.space.deployments()
        return [pod for pod in self.space.list("pods", WORKERS) if pod["status"]["phase"] in ("Pending", "Running")]


@contextmanager
def open_stage(operator: str = OURS) -> Iterator[Stage]:
    with open_audited_sandbox() as sandbox, Space(sandbox, leave_full=True) as space:
        space.kubectl("create", "serviceaccount", "measured")
        binding = ("measured", "--clusterrole=cluster-admin", f"--serviceaccount={space.name}:measured")
        sandbox.kubectl("create", "clusterrolebinding", *binding)
        token = space.kubectl("create", "token", "measured", "--duration=2h").strip()
        kubeconfig = sandbox.write_kubeconfig(sandbox.directory / "measured.kubeconfig", token)
        ours = [sys.executable, "-m", "dask_operator", "operator", "--listen=127.0.0.1:0"]
        command, env = (incumbent.COMMAND, incumbent.environment(space)) if operator == THEIRS else (ours, {})
        log = sandbox.directory / "operator.log"
        with running(command, log, env | {"KUBECONFIG": str(kubeconfig)}) as process:
            until("the operator", lambda: "watching" in log.read_text() or "authentication has" in log.read_text())
            yield Stage(space, psutil.Process(process.pid), operator)


class Meter:
    """The operator's requests and CPU time since this was made, and its memory now."""

    def __init__(self, stage: Stage) -> None:
        self._operator, self._audit_log = stage.operator, audit_log(stage.space.sandbox)
        self._cpu, self._offset = self._cpu_seconds(), self._audit_log.stat().st_size

    def read(self) -> Figures:
        with self._audit_log.open() as log:
            log.seek(self._offset)
            entries = [json.loads(line) for line in log if line.endswith("\n")]
        return {
            "API requests": sum(each["verb"] != "watch" and "measured" in each["user"]["username"] for each in entries),
            "CPU seconds": self._cpu_seconds() - self._cpu,
            "resident MB": self._operator.memory_info().rss / 2**20,
        }

    def _cpu_seconds(self) -> float:
        return float(sum(self._operator.cpu_times()[:2]))
