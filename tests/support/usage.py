"""Usage records, as the operator would have stored them."""

import msgspec
from msgspec.structs import replace

from dask_autoscaler.scheduler.snapshot import Batch
from dask_autoscaler.usage.record import Companion, Period, Record, Setup, Use
from dask_operator.report.summary import ReportOptions, make_report, read_usage
from dask_operator.resources.usage import HISTORY_NAME, RUN_LABEL, StoredRecord

START, DAY, GIB = 1_700_000_000, 86400, 2**30


def stored(content, name="c", namespace="n", uid="", run="a"):
    metadata = {"name": f"{name}-default" if name else HISTORY_NAME, "namespace": namespace, "uid": uid}
    metadata["labels"] = {RUN_LABEL: run}
    body = {"metadata": metadata, "spec": {"cluster": name, "record": content}}
    return msgspec.json.decode(msgspec.json.encode(body), type=StoredRecord)


def report_of(*found, now=START + 1000, **settings):
    options = ReportOptions(now, **settings)
    by_cluster, left_out = read_usage(found, options)
    report = make_report(by_cluster, options)
    return replace(report, notes=[*report.notes, *left_out])


def fixed_cluster(requests=None):
    """Four pods for 1,000 s, with 40 s of work in the middle."""
    return Record(
        until=START + 1000,
        periods=(Period(START, START + 1000, Use(busy=160, idle=3840, tasks=160)),),
        setups=(Setup(START, None, 4, requests or {}),),
        batches=(Batch(1, START + 500, START + 540, 16, 160, 10, 16, 10),),
        startup_seconds=5,
    )


def short_run(name, since, use=None, **labels):
    """One pod of one core and 4 GiB for 100 s, and a scheduler of half a core."""
    return Record(
        until=since + 100,
        periods=(Period(since, since + 100, use or Use(busy=60, idle=40, tasks=55)),),
        setups=(Setup(since, None, 1, {"cpu": 1, "memory": 4 * GIB}),),
        companions=(Companion("scheduler", since, since + 100, {"cpu": 0.5}),),
        group=f"{name}-default",
        kind="DaskCluster",
        labels=tuple(labels.items()),
    )
