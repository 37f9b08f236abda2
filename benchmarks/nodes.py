"""What watching nodes costs the operator. The Node objects are as large as a cloud's, and have no kubelet."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.stage import Figures, Meter, Stage
from dask_autoscaler.kube.objects import Json, instant

# A kubelet reports an unchanged status every 5 minutes. These report five times as often.
SECONDS_BETWEEN_REPORTS = 60


def watched_nodes(stage: Stage, size: int) -> Figures:
    """The operator's CPU time in a minute in which each node's status is written once, and its memory afterwards."""
    space, names = stage.space, [f"node-{number}" for number in range(size)]

    def report(number: int) -> None:
        time.sleep(max(began + SECONDS_BETWEEN_REPORTS * number / size - time.monotonic(), 0))
        space.call("PATCH", f"/api/v1/nodes/{names[number]}/status", {"status": {"conditions": _conditions()}})

    with ThreadPoolExecutor(4) as writers:
        list(writers.map(lambda name: space.call("POST", "/api/v1/nodes", _node(name)) and None, names))
        time.sleep(5)
        meter, began = Meter(stage), time.monotonic()
        list(writers.map(report, range(size)))
    time.sleep(max(began + SECONDS_BETWEEN_REPORTS - time.monotonic(), 0))
    return meter.read() | {"seconds": time.monotonic() - began}


def _node(name: str) -> Json:
    labels = {f"topology.example.com/label-{number}": f"{name}-{number}" for number in range(25)}
    images = [{"names": [f"registry.example.com/image-{number}@sha256:{number:064x}"]} for number in range(30)]
    return {
        "metadata": {"name": name, "labels": labels | {"karpenter.sh/capacity-type": "spot"}, "annotations": labels},
        "status": {"allocatable": {"cpu": "8", "pods": "0"}, "conditions": _conditions(), "images": images},
    }


def _conditions() -> list[Json]:
    statuses = {"Ready": "True", "MemoryPressure": "False", "DiskPressure": "False", "PIDPressure": "False"}
    now = instant(time.time()).isoformat()
    return [{"type": kind, "status": status, "lastHeartbeatTime": now} for kind, status in statuses.items()]
