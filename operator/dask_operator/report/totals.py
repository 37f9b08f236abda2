"""Adds up and prices rows of usage."""

from collections.abc import Mapping, Sequence

from dask_autoscaler.usage.record import INCIDENTS, total
from dask_autoscaler.usage.sums import WORKER, Sum
from dask_operator.report.views import Incidents, Totals

Prices = Mapping[str, float]
GIB = 2**30
_PRICED_PER_GIB = ("memory", "ephemeral-storage", "hugepages-")


def price_per_second(requests: Mapping[str, float], prices: Prices) -> float:
    units = {name: amount / GIB if name.startswith(_PRICED_PER_GIB) else amount for name, amount in requests.items()}
    return sum(price * units.get(name, 0) for name, price in prices.items()) / 3600


def cost_of(row: Sum, prices: Prices) -> float:
    return _cost(row, row.use.billed_seconds, row.use.extra_memory, prices)


def _idle_cost_of(row: Sum, prices: Prices) -> float:
    return _cost(row, row.use.idle + row.use.held, row.use.idle_extra_memory, prices)


def _cost(row: Sum, pod_seconds: float, extra_gib_seconds: float, prices: Prices) -> float:
    """Every pod at an ordinary one's price, and the memory that the larger ones had on top."""
    return pod_seconds * price_per_second(row.requests, prices) + extra_gib_seconds * prices.get("memory", 0) / 3600


def totals_of(rows: Sequence[Sum], prices: Prices) -> Totals:
    workers, schedulers, runners = (
        [r for r in rows if r.component == each] for each in (WORKER, "scheduler", "runner")
    )
    use = total(row.use for row in workers).rounded()

    def cost(paid_for: Sequence[Sum]) -> float | None:
        return round(sum(cost_of(row, prices) for row in paid_for), 6) if prices else None

    idle_cost = sum(_idle_cost_of(row, prices) for row in workers)
    return Totals(
        pod_seconds=round(use.pod_seconds, 2),
        pod_seconds_by_state=use.by_state,
        task_seconds=use.tasks,
        queuing_seconds=use.queuing,
        task_waiting_seconds=use.waiting,
        cost=cost(workers),
        idle_cost=round(idle_cost, 6) if prices else None,
        runs=sum(row.runs for row in rows),
        unscheduled_seconds=use.unscheduled,
        scheduler_seconds=round(sum(row.use.busy for row in schedulers), 2),
        scheduler_cost=cost(schedulers),
        runner_seconds=round(sum(row.use.busy for row in runners), 2),
        runner_cost=cost(runners),
        total_cost=cost(rows),
        incidents=Incidents(*(round(getattr(use, name)) for name in INCIDENTS)),
    )
