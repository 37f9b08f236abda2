"""A namespace's history, what a new group learns from it, and the reports on many runs."""

import csv
import io

import msgspec
import pytest
from msgspec.structs import replace

from dask_autoscaler.events import Resize
from dask_autoscaler.kube.resources import parse_selector
from dask_autoscaler.probe.tally import short_hash
from dask_autoscaler.scheduler.load import Load, Stage
from dask_autoscaler.scheduler.snapshot import Batch
from dask_autoscaler.sizing.profile import Duration, WorkloadProfile
from dask_autoscaler.sizing.shape import Shape
from dask_autoscaler.usage.history import (
    NamespaceHistory,
    compacted_sums,
    profile_of,
    sums_of,
    with_profile,
)
from dask_autoscaler.usage.record import Period, Record, Setup, Use, aged
from dask_operator.report.formats import as_csv, as_html, as_text
from tests.support.usage import DAY, GIB, START, fixed_cluster, report_of, short_run, stored

PRICES = {"cpu": 36, "memory": 9}


def folded(records, horizon=0, before=()):
    rows = (row for each in records for row in sums_of(each, each.group.removesuffix("-default"), each.group, 0, True))
    return compacted_sums([*before, *rows], horizon)


def test_thousands_of_runs_with_names_and_labels_of_their_own_fit_and_keep_each_teams_cost():
    sums, runs = (), 3000
    for first in range(0, runs, 500):
        batch = range(first, first + 500)
        sums = folded((short_run(f"run-{n}", START + 2000 * n, team="ab"[n % 2], id=f"id-{n}") for n in batch), 0, sums)
        assert len(msgspec.json.encode(sums)) <= 600_000
    found, now = stored(NamespaceHistory(sums=sums), ""), START + 2000 * runs
    report = report_of(found, now=now, since=90 * DAY, prices=PRICES, by=["team"])
    assert {(each.value, each.totals.runs) for each in report.labels} == {("a", runs / 2), ("b", runs / 2)}
    for each in report.labels:
        assert (each.totals.cost, each.totals.scheduler_cost) == pytest.approx((runs, runs / 4))
    assert {f"run-{runs - 1}", "(earlier runs)"} <= {each.name for each in report.clusters}
    assert "The records begin on 2023-11-14" in as_text(report)


def test_what_is_older_than_the_retention_goes():
    sums = folded([short_run("old", START), short_run("new", START + DAY)], horizon=START + 1000)
    assert {row.cluster for row in sums} == {"new"}


def test_a_record_that_a_crash_left_beside_its_sums_counts_once():
    run = short_run("c", START)
    report = report_of(stored(run, uid="u"), stored(NamespaceHistory(sums=folded([run]), folded=("u",)), ""))
    assert [(each.totals.runs, each.totals.task_seconds) for each in report.clusters] == [(1, 55)]


@pytest.mark.parametrize(
    ("selector", "names"),
    [("team=a", "x"), ("team != a", "yz"), ("team in (a, b),!env", "y"), ("team notin (b)", "xz"), ("env", "x")],
)
def test_a_selector_chooses_by_the_clusters_labels(selector, names):
    labels = {"x": {"team": "a", "env": "dev"}, "y": {"team": "b"}, "z": {}}
    found = [stored(short_run(name, START, **own), name) for name, own in labels.items()]
    assert sorted(each.name for each in report_of(*found, selects=parse_selector(selector)).clusters) == list(names)


def test_time_without_a_node_costs_nothing_and_a_larger_pod_costs_more():
    def totals(use):
        return report_of(stored(short_run("c", START, use)), prices=PRICES).clusters[0].totals

    never_ran = totals(Use(starting=100, unscheduled=100))
    assert (never_ran.pod_seconds, never_ran.cost, never_ran.total_cost) == (100, 0, 0.5)
    assert totals(Use(busy=100, extra_memory=400)).cost == 3


@pytest.mark.parametrize(
    ("use", "peak", "requests", "threads"),
    [
        (Use(busy=1000, cpu=900), GIB, None, None),
        (Use(busy=2000, cpu=1800), GIB, {"memory": "1792Mi"}, None),
        (Use(busy=2000, cpu=1800), 3 * GIB, None, None),
        (Use(busy=2000, cpu=200), 3 * GIB, {"cpu": "0.25"}, None),
        (Use(busy=2000, cpu=200, tasks=2000, working=100, queuing=90), GIB, {}, 2),
        (Use(busy=2000, cpu=1800, deaths=1, out_of_memory=1), GIB, {"memory": "8Gi"}, None),
    ],
    ids=["too little evidence", "spare memory", "well sized", "spare cores", "waits for I/O", "a death"],
)
def test_a_pod_size_is_suggested_only_on_evidence(use, peak, requests, threads):
    report = report_of(stored(replace(short_run("c", START, use), peak_memory=peak)), prices=PRICES, name="c")
    (group,) = report.clusters[0].groups
    advice = group.pod_suggestion
    assert (group.memory.requested_bytes, group.memory.peak_bytes) == (4 * GIB, peak)
    assert (advice and advice.requests, advice and advice.threads) == (requests, threads)
    assert advice is None or ((advice.saving < 0) == bool(use.deaths) and "Give the pods" in as_text(report))


def test_a_replay_that_is_far_from_what_happened_says_so_and_suggests_nothing():
    record = fixed_cluster()
    (period,) = record.periods
    troubled = replace(record, periods=(replace(period, use=replace(period.use, working=200, deaths=4)),))
    report = report_of(stored(troubled), name="c")
    (cluster,) = report.clusters
    assert (cluster.groups[0].replays.recorded.seconds_waited, cluster.suggestions) == (200, [])
    assert all(words in as_text(report) for words in ("far from what happened", "4 worker deaths"))


def test_no_suggestion_triples_a_short_wait():
    record = replace(fixed_cluster(), batches=(Batch(1, START + 500, START + 503, 4, 12, 3, 4, 3),))
    assert report_of(stored(record), name="c").clusters[0].suggestions == []


@pytest.mark.parametrize(
    "damage",
    [
        {"resizes": (Resize(START, 0, 1, "x" * 50_000),)},
        {"totals": Use(busy=1e30)},
        {"until": START + 400 * DAY},
        {"until": START * 1000},
        {"periods": (Period(START, START + 400 * DAY, Use(busy=1)),)},
        {"setups": (Setup(START, {"maximum": "many"}),)},
        {"format": 2},
    ],
    ids=["long reason", "huge total", "future", "milliseconds", "future period", "bad settings", "later format"],
)
def test_a_bad_record_is_named_and_changes_no_other(damage):
    report = report_of(stored(short_run("good", START), "good"), stored(replace(fixed_cluster(), **damage), "bad"))
    assert [(each.name, each.totals.task_seconds) for each in report.clusters] == [("good", 55)]
    assert "Left out: DaskUsageRecord n/bad-default" in report.notes[-1]


def test_a_spreadsheet_takes_no_cell_for_a_formula():
    found = stored(short_run("c", START, team=" =1+1;@x"), "-2+3")
    (by_cluster,), (by_team,) = (csv.DictReader(io.StringIO(as_csv(report_of(found, by=by)))) for by in ([], ["team"]))
    assert (by_cluster["name"], by_team["value"], by_team["taskSeconds"]) == ("'-2+3", "'=1+1,@x", "55")


def test_the_page_has_round_ticks_and_headings_and_no_control_character():
    record = replace(fixed_cluster(), resizes=(Resize(START + 1, 0, 4, "Load", "\x1b[2J\u202eevil"),))
    page = as_html(report_of(stored(record), name="c"))
    assert all(tick in page for tick in (">22:15<", ">22:20<", ">22:25<"))
    assert page.count("<caption>") == page.count("<thead>") == page.count("<table>") == 3
    assert not {"\x1b", "\u202e"} & set(page)


def test_a_remembered_duration_holds_until_it_is_measured_or_overrun():
    workload_profile = WorkloadProfile(durations=(Duration(function=7, mean=2, longest=3),))
    stages = (Stage(function=7), Stage(function=8), Stage(function=7, seconds=9), Stage(function=7, elapsed=8))
    assert [stage.seconds for stage in workload_profile.fill_durations(Load(stages)).stages] == [2, None, 9, None]


def test_no_function_gets_the_remembered_duration_of_another():
    ran = tuple(Batch(1, START, START, 1, 60, 60, 1, function=short_hash(f"slow_{n}")) for n in range(150))
    workload_profile = profile_of(stored(Record(until=START, batches=ran)).read(START))
    names = ["slow_7", *(f"quick_{n}" for n in range(2000))]
    stages = workload_profile.fill_durations(Load(tuple(Stage(function=short_hash(name)) for name in names))).stages
    assert [name for name, stage in zip(names, stages, strict=True) if stage.seconds] == ["slow_7"]


def test_batches_that_were_merged_to_shrink_a_record_mix_no_durations():
    seconds = {short_hash("slow"): 60, short_hash("quick"): 1}
    batches = tuple(
        Batch(n, START + n, START + n + 1, 1, each, each, 1, function=function)
        for n in range(1000)
        for function, each in seconds.items()
    )
    record = aged(Record(until=START + 1000, batches=batches))
    assert len(record.batches) < len(batches)
    assert {each.function: each.mean for each in profile_of(record).durations} == seconds


def test_a_remembered_shape_fills_in_only_what_the_spec_does_not_say():
    workload_profile = WorkloadProfile(processes=2, threads=8, memory=5, resources=(("GPU", 1),))
    assert workload_profile.completing(Shape(threads=2, memory=9)) == Shape(threads=2, memory=9)
    assert workload_profile.completing(Shape(may_have_more_resources=True)) == Shape(2, 8, 5, {"GPU": 1}, 0, True)


def test_a_later_run_replaces_what_it_measured_and_keeps_the_rest():
    first = WorkloadProfile("like", 1, startup_seconds=20, threads=1, durations=(Duration(1, 5, 5), Duration(2, 5, 5)))
    never_joined = WorkloadProfile("like", 2, durations=(Duration(1, 9, 9),))
    for order in ((first, never_joined), (never_joined, first)):
        known = with_profile(with_profile({}, order[0]), order[1])["like"]
        assert (known.startup_seconds, known.durations) == (20, (Duration(1, 9, 9), Duration(2, 5, 5)))
