"""Prints the page that docs/report.png shows: a month of made-up jobs. Take the picture 1,040 by 960 pixels."""

from random import Random

from dask_operator.report.formats import as_html
from dask_operator.report.summary import ReportOptions, StoredUsage, make_report
from harness.usage import DAY, made_up_run

NOW = 1_796_083_200
JOBS = {"forecast": "ocean", "reanalysis": "ocean", "tiles": "maps", "geocode": "maps", "features": "search"}

if __name__ == "__main__":
    chance, by_cluster = Random(0), {}
    for name, team in JOBS.items():
        starts = sorted(NOW - chance.uniform(0.1, 30) * DAY for _ in range(chance.randint(30, 300)))
        by_cluster["dask", name] = StoredUsage([made_up_run(name, each, chance, team=team) for each in starts], [])
    print(as_html(make_report(by_cluster, ReportOptions(NOW, 30 * DAY, {"cpu": 0.04, "memory": 0.005}, by=["team"]))))
