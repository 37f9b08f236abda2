"""What a report on one name lists and suggests, and why it suggests nothing."""

import pytest
from msgspec.structs import replace

from dask_autoscaler.events import Resize
from dask_autoscaler.scheduler.snapshot import Batch
from dask_autoscaler.usage.history import NamespaceHistory, compacted_sums, sums_of
from dask_autoscaler.usage.record import Period, Setup, Use
from dask_operator.report.formats import as_html, as_text
from tests.support.usage import DAY, GIB, START, fixed_cluster, report_of, short_run, stored

PRICES = {"cpu": 36, "memory": 9}


def night(number, use=None):
    return replace(short_run("c", START + number * DAY, use), kind="DaskJob")


def with_max_memory(record, size=8 * GIB):
    return replace(record, peak_memory=GIB, setups=(replace(record.setups[0], max_memory=size),))


def prose(report):
    return " ".join(as_text(report).split())


def test_each_run_of_a_recurring_job_is_listed_whether_or_not_its_record_has_been_folded():
    folded = [night(0), night(1, Use(busy=100, preemptions=2))]
    sums = compacted_sums((row for each in folded for row in sums_of(each, "c", each.group, 0, True)), 0)
    second_group = replace(night(3, Use(busy=50, deaths=1)), group="c-gpu", companions=())
    found = [stored(night(3), run="d"), stored(second_group, run="d"), stored(night(2), run="c")]
    report = report_of(stored(NamespaceHistory(sums=sums), ""), *found, now=START + 4 * DAY, name="c", prices=PRICES)

    (job,) = report.clusters
    assert [(run.since.timestamp(), run.until.timestamp()) for run in job.runs] == [
        (START + number * DAY, START + number * DAY + 100) for number in range(4)
    ]
    assert [run.totals.total_cost for run in job.runs] == [2.5, 2.5, 2.5, 3.5]
    assert [(run.totals.incidents.preemptions, run.totals.incidents.deaths) for run in job.runs] == [
        (0, 0),
        (2, 0),
        (0, 0),
        (0, 1),
    ]
    assert "2023-11-15 22:13:20 1m40s 2.50 1m40s 0% 0s 2 preemptions 2023-11-16" in prose(report)
    assert "<caption>Runs</caption>" in as_html(report)


def test_the_report_gives_its_prices_as_the_flag_takes_them_or_says_how_to_set_some():
    assert "cpu=0.04,memory=0.00005." in prose(report_of(stored(night(0)), prices={"cpu": 0.04, "memory": 5e-05}))
    assert "give --price, or set the chart's usage.prices" in prose(report_of(stored(night(0))))


def test_runs_that_were_folded_into_one_day_say_how_many_they_are():
    runs = [short_run("c", START + 200 * number) for number in range(3)]
    sums = compacted_sums((row for each in runs for row in sums_of(each, "c", each.group, 0, True)), 0)
    report = report_of(stored(NamespaceHistory(sums=sums), ""), name="c")
    assert [run.totals.runs for run in report.clusters[0].runs] == [3]
    assert "2023-11-14 22:13:20 3 runs" in prose(report)


def test_only_the_latest_runs_decisions_are_printed():
    nights = [replace(night(n), resizes=(Resize(START + n * DAY, 0, 1, "Load", f"night {n}"),)) for n in range(2)]
    report = report_of(*(stored(each, run=str(n)) for n, each in enumerate(nights)), now=START + 2 * DAY, name="c")
    assert len(report.clusters[0].groups[0].decisions) == 2
    assert ["night 0" in prose(report), "night 1" in prose(report)] == [False, True]


WAITS_FOR_IO = Use(busy=2000, cpu=140, tasks=2000, working=100, queuing=90)


@pytest.mark.parametrize(
    ("use", "changes", "saying"),
    [
        (WAITS_FOR_IO * 0.1, {}, "busy for 3m20s, and a pod size is suggested only after 30m. So far, 2 threads each"),
        (WAITS_FOR_IO * 0.1, {"peak_memory": 2 * GIB}, "0.07 cores, but the memory would not hold more threads"),
        (WAITS_FOR_IO, {"setups": (Setup(START),)}, "do not request both CPU and memory"),
        (Use(busy=2000, cpu=1800), {"peak_memory": 3 * GIB}, "No smaller request would save a quarter"),
        (Use(busy=2000), {"peak_memory": 0}, "was not measured"),
    ],
    ids=["too short", "memory is full", "no requests", "well sized", "not measured"],
)
def test_it_says_why_it_suggests_no_pod_size(use, changes, saying):
    record = replace(short_run("c", START, use), **{"peak_memory": GIB} | changes)
    report = report_of(stored(record), name="c")
    assert report.clusters[0].groups[0].pod_suggestion is None
    assert saying in prose(report)
    assert "No finished work is recorded in detail" in prose(report)


def at_its_maximum(tasks):
    """Two pods, and tasks of a second that queue for them."""
    seconds = tasks / 2
    use = Use(busy=tasks, tasks=tasks, working=seconds, queuing=seconds - 1)
    return replace(
        fixed_cluster(),
        until=START + seconds,
        periods=(Period(START - 10, START, Use(idle=20)), Period(START, START + seconds, use)),
        setups=(Setup(START - 10, {"minimum": 2, "maximum": 2}),),
        batches=(Batch(1, START, START + seconds, tasks, tasks, 1, tasks, 1),),
    )


def test_a_higher_maximum_is_suggested_where_tasks_queued_although_no_resize_met_the_maximum():
    (cluster,) = report_of(stored(at_its_maximum(400)), name="c").clusters
    assert {"maximum": 4} in [each.settings for each in cluster.suggestions]


def test_it_says_which_settings_it_replayed_and_how_near_the_best_came():
    report = report_of(stored(at_its_maximum(40)), name="c")
    assert report.clusters[0].suggestions == []
    assert "The quickest was maximum=4: the elapsed time went from 20s to" in prose(report)


@pytest.mark.parametrize(
    "record",
    [
        with_max_memory(short_run("c", START, Use(busy=60, deaths=1, out_of_memory=1, extra_memory=40))),
        with_max_memory(short_run("c", START, Use(busy=60, deaths=1, out_of_memory=1))),
        replace(short_run("c", START, Use(busy=60, deaths=1, out_of_memory=1, extra_memory=40)), peak_memory=GIB),
    ],
    ids=["on a larger pod", "alone", "in a record that does not store the setting"],
)
def test_a_death_that_max_memory_dealt_with_calls_for_no_larger_pods(record):
    report = report_of(stored(record), name="c")
    assert report.clusters[0].groups[0].pod_suggestion is None
    assert "1 worker ran out of memory. Tasks that need more already get larger pods" in prose(report)


def test_a_task_that_max_memory_did_not_save_is_told_of_until_the_setting_is_raised():
    failed = with_max_memory(night(0, Use(busy=60, deaths=2, out_of_memory=2, memory_failures=1)))
    raised = with_max_memory(night(1, Use(busy=60, deaths=1, out_of_memory=1)), 16 * GIB)
    saying = "1 task failed for lack of memory with a maxMemory of 8Gi"
    assert saying in prose(report_of(stored(failed), name="c"))
    assert "Raise" not in prose(report_of(stored(failed), stored(raised, run="b"), now=START + 2 * DAY, name="c"))
