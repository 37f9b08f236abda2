"""Each setting of `optimizeFor` over varied workloads, in the simulation."""

import statistics
import time

from msgspec.structs import replace

from benchmarks.stage import OURS, Figures
from dask_autoscaler.settings import OPTIMIZE_FOR, SizingPolicy
from harness.modelled import varied
from harness.simulation.workloads import Bill, Workload, play
from tests.simulation.histories import SeededHistory

_DEFAULT = SizingPolicy(0, 0)
POLICIES = {
    "Balanced": _DEFAULT,
    **{name: replace(_DEFAULT, profile=OPTIMIZE_FOR[name]) for name in ("Cost", "Speed")},
    "targetDuration: 5s": replace(_DEFAULT, target_duration=5, data_scale_down_delay=300),
}


def tuning() -> dict[str, Figures]:
    """Time is relative to asking for the maximum at the first submit, and pod time is relative to the work itself."""
    quickest = [play(workload, at_maximum=True).seconds for workload in varied(_DEFAULT).values()]
    columns = {}
    for name, policy in POLICIES.items():
        workloads = list(varied(policy).values())
        bills = [play(workload) for workload in workloads]
        times = [bill.seconds / least for bill, least in zip(bills, quickest, strict=True)]
        costs = [_overhead(workload, bill) for workload, bill in zip(workloads, bills, strict=True)]
        columns[name] = {
            "workloads": float(len(bills)),
            "time, geometric mean": statistics.geometric_mean(times),
            "time, worst": max(times),
            "pod time, geometric mean": statistics.geometric_mean(costs),
            "pod time, worst": max(costs),
        }
    return columns


def _overhead(workload: Workload, bill: Bill) -> float:
    """Pod time over work time. One start-up is added to both, or very short work would dominate the mean."""
    paid, startup = bill.pod_seconds + workload.policy.minimum * bill.seconds, workload.pods.startup
    return (paid + startup) / (bill.task_seconds / workload.pods.threads + startup)


def simulation_speed() -> dict[str, Figures]:
    """Counts each seeded history up to the user's last step, since the idle hour after it would inflate the figure."""
    simulated = 0.0
    began = time.process_time()
    for seed in range(500):
        history = SeededHistory(seed)
        history.play()
        simulated += history.active_seconds
    return {OURS: {"simulated seconds in one of CPU": simulated / (time.process_time() - began)}}
