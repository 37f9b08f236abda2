"""Prints the source of a picture in the docs: `python -m tools.picture report` or `pods`."""

import io
import sys
from random import Random

import leather

from dask_autoscaler.settings import SizingPolicy
from dask_autoscaler.simulation.kubernetes import SimPodSpec
from dask_autoscaler.simulation.tasks import SimTask
from dask_operator.report.formats import as_html
from dask_operator.report.summary import ReportOptions, StoredUsage, make_report
from harness.simulation.workloads import Workload, prepare
from harness.usage import DAY, made_up_run

NOW = 1_796_083_200
JOBS = {"forecast": "ocean", "reanalysis": "ocean", "tiles": "maps", "geocode": "maps", "features": "search"}


def report() -> str:
    """The page that docs/report.png shows: a month of made-up jobs. Take the picture 1,040 by 960 pixels."""
    chance, by_cluster = Random(0), {}
    for name, team in JOBS.items():
        starts = sorted(NOW - chance.uniform(0.1, 30) * DAY for _ in range(chance.randint(30, 300)))
        runs = {str(start): [made_up_run(name, start, chance, team=team)] for start in starts}
        by_cluster["dask", name] = StoredUsage(runs, [])
    return as_html(make_report(by_cluster, ReportOptions(NOW, 30 * DAY, {"cpu": 0.04, "memory": 0.005}, by=["team"])))


def pods() -> str:
    """docs/pods-and-load.svg: the simulation of a chain of steps and then a wide stage, whose results are kept."""

    def graph(steps: int, width: int) -> list[SimTask]:
        chain: list[SimTask] = []
        for _ in range(steps):
            chain.append(SimTask("load", 10, dependencies=chain[-1:]))
        return [*chain, *(SimTask("fit", 5, dependencies=chain[-1:], wanted=width > 1) for _ in range(width))]

    group = prepare(Workload(SimPodSpec(startup=20, threads=1), SizingPolicy(1, 8), list, lambda: graph(1, 1)))
    timeline, dask, tasks = group.world.timeline, group.world.dask, graph(6, 96)
    timeline.after(10, lambda: dask.submit(tasks))
    requested, joined, load = [], [], []
    for second in range(200):
        runnable = sum(
            task in dask.unfinished and dask.unfinished.keys().isdisjoint(task.dependencies) for task in tasks
        )
        requested.append((second, len(group.fleet.deployments)))
        joined.append((second, len(dask.workers)))
        load.append((second, min(runnable, 10)))
        timeline.run(1)
    chart = leather.Chart()
    chart.add_x_axis(list(range(0, 201, 20)), name="seconds")
    chart.add_y_axis(list(range(0, 11, 2)))
    chart.add_line(requested, name="pods", stroke_color="#9db4cc", width=7)
    chart.add_line(joined, name="pods whose worker has joined", stroke_color="#1f5c99", width=2)
    chart.add_line(load, name="tasks that can run (cut off at 10)", stroke_color="#e07b00", width=2)
    chart.to_svg(drawing := io.StringIO(), 800, 320)
    return drawing.getvalue()


if __name__ == "__main__":
    print({"report": report, "pods": pods}[sys.argv[1]]())
