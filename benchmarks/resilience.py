"""Memory and time at the edges, which the tests exercise but do not measure."""

import time

import psutil

from benchmarks.stage import Figures, Stage
from harness.program import Service
from harness.specs import proxied_scheduler, workers
from harness.waiting import until


def flood(stage: Stage) -> Figures:
    """The operator's peak memory before and after a scheduler has answered with 1 GB for half a minute."""
    space, mode = stage.space, stage.space.sandbox.directory / "mode"
    space.cluster(workers(0), proxied_scheduler(mode))
    space.wait_for("daskclusters", "c", "Ready", True)
    before = _peak_megabytes(stage.operator.pid)
    mode.write_text("gigabyte")
    space.wait_for("daskclusters", "c", "Ready", False, saying="over the limit")
    time.sleep(30)
    return {"peak MB before": before, "peak MB after": _peak_megabytes(stage.operator.pid)}


def handover(stage: Stage) -> Figures:
    """From the leader's end until a standby leads."""
    sandbox, figures = stage.space.sandbox, {}
    arguments = ("operator", f"--kubeconfig={sandbox.kubeconfig}", "--leader-lease=measured")
    leader = stage.space.enter_context(Service(sandbox.directory / "first.log", *arguments))
    leader.wait_for_log("leading as")
    for name, end in {"SIGTERM": psutil.Process.terminate, "SIGKILL": psutil.Process.kill}.items():
        standby = stage.space.enter_context(Service(sandbox.directory / f"{name}.log", *arguments))
        standby.wait_until_ready()
        began = time.monotonic()
        end(psutil.Process(leader.process.pid))
        standby.wait_for_log("watching")
        figures[f"seconds after {name}"], leader = time.monotonic() - began, standby
    return figures


def sidecar(stage: Stage) -> Figures:
    """The peak memory of `adapt` over one round of growing and shrinking."""
    space = stage.space
    space.cluster(workers(0))
    client = space.connect(0)
    where = (f"--scheduler={space.scheduler_ip()}", f"--kubeconfig={space.sandbox.kubeconfig}", f"-n{space.name}")
    with Service(
        space.sandbox.directory / "adapt.log", "adapt", "--target=daskworkers/c-default", "--maximum=3", *where
    ) as adapt:
        client.gather(client.map(time.sleep, [0.2] * 100, pure=False))
        until("no Deployment", lambda: not space.deployments())
        return {"peak MB": _peak_megabytes(adapt.process.pid)}


def _peak_megabytes(pid: int) -> float:
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
