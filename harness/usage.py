"""Made-up usage records, for the benchmark of history and the picture in the docs."""

from random import Random

from dask_autoscaler.events import Resize
from dask_autoscaler.scheduler.snapshot import Batch
from dask_autoscaler.usage.record import Companion, Period, Record, Setup, Use

DAY, GIB = 86400, 2**30


def made_up_run(name: str, since: float, chance: Random, **labels: str) -> Record:
    """A job of 5 to 30 minutes on 2 to 20 pods, each of four cores and 16 GiB."""
    minutes, pods, since = chance.randint(5, 30), chance.randint(2, 20), round(since)
    until, busy = since + 60 * minutes, round(60 * pods * chance.uniform(0.6, 0.95), 2)
    use = Use(busy=busy, idle=round(60 * pods - busy, 2), tasks=round(3.6 * busy, 2), cpu=round(3.2 * busy, 2))
    return Record(
        until=until,
        periods=tuple(Period(start, start + 60, use) for start in range(since, until, 60)),
        resizes=(Resize(since, 0, pods, "Load", "the tasks call for them"),),
        setups=(Setup(since, {"maximum": 20}, 0, {"cpu": 4, "memory": 16 * GIB}),),
        batches=(Batch(1, since, until, 1000, minutes * use.tasks, 60, 1000),),
        companions=tuple(
            Companion(each, since, until, {"cpu": 1, "memory": 2 * GIB}) for each in ("scheduler", "runner")
        ),
        threads=4,
        group=f"{name}-default",
        kind="DaskJob",
        labels=tuple(labels.items()),
        peak_memory=round(chance.uniform(2, 4) * GIB),
        peak_cpu=3.9,
    )
