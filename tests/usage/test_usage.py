"""The usage ledger, the compaction of old records, and the reports that are made from them."""

from random import Random

import msgspec
import pytest
from msgspec.structs import replace

from dask_autoscaler.events import Resize
from dask_autoscaler.scheduler.snapshot import Batch
from dask_autoscaler.simulation.replay import Replay
from dask_autoscaler.sizing.shape import Shape
from dask_autoscaler.usage.ledger import Ledger, LedgerEntry, with_entry
from dask_autoscaler.usage.record import Period, Record, Setup, Use
from dask_operator.report.formats import as_html, as_text
from dask_operator.resources.usage import UnreadableRecord
from tests.support.usage import DAY, START, fixed_cluster, report_of, stored


def ledger_of(rate, since, until, pods_created=()):
    ledger = Ledger()
    ledger.note_setup(Setup(since, {"maximum": 4}), Shape(threads=1), 20)
    ledger.note_use(rate, Use(), pods_created, since)
    ledger.note_use(rate, Use(), pods_created, until)
    return ledger


def test_an_entry_whose_reply_was_lost_counts_once():
    entry = ledger_of(Use(busy=2), START, START + 65).take_entry()
    record = with_entry(Record(), entry)
    assert record.totals.busy == record.use_within(START, START + DAY).busy == 130
    assert with_entry(record, entry) == record


def test_operator_downtime_counts_as_unknown_for_the_pods_that_are_still_there():
    record = with_entry(Record(), ledger_of(Use(idle=1), START, START + 60).take_entry())
    after = with_entry(record, ledger_of(Use(idle=2), START + 160, START + 170, [START, START + 129]).take_entry())
    assert after.totals == Use(idle=80, unknown=130)
    assert len(after.setups) == 1


def test_a_group_with_no_pod_has_nothing_to_write():
    assert not ledger_of(Use(), START, START + DAY).has_entry


def test_a_busy_week_of_a_large_group_fits_and_keeps_its_sums():
    chance, record, hour = Random(1), Record(), 3600
    for since in range(START, START + 8 * DAY, 2 * hour):
        times = range(since, since + 2 * hour, 40)
        stretch = Record(
            until=since + 2 * hour,
            periods=tuple(
                Period(t, t + 40, Use(*(round(chance.uniform(0, 4e5), 2) for _ in range(11)))) for t in times
            ),
            resizes=tuple(Resize(t, 9000, 9999, "Load", "w" * 300) for t in times),
            setups=tuple(Setup(t, None, t % 10_000, {"cpu": 1}) for t in times[:5]),
            batches=tuple(Batch(t, t, t + 30, 1000, 500, 1, 1000, after=(t - 40,)) for t in times),
        )
        record = with_entry(record, LedgerEntry(stretch))
        assert len(msgspec.json.encode(record)) < 185_000
    week = 7 * DAY // 40
    assert record.until - record.periods[0].since == pytest.approx(7 * DAY, abs=2 * hour)
    assert record.use_within(0, record.until).busy == pytest.approx(record.totals.busy * 7 / 8, rel=0.02)
    assert sum(each.changes for each in record.resizes) == pytest.approx(week, rel=0.05)
    assert sum(each.seconds for each in record.batches) == pytest.approx(500 * week, rel=0.05)
    assert (record.resizes[-1].why, record.periods[-1].until - record.periods[-1].since) == ("w" * 300, 40)


def test_a_long_lived_group_keeps_its_days_for_the_retention():
    record = Record()
    for since in range(START, START + 40 * DAY, DAY):
        record = with_entry(record, ledger_of(Use(busy=1), since, since + DAY).take_entry(), retention=30 * DAY)
    assert record.use_within(0, record.until).busy == pytest.approx(30 * DAY, abs=DAY)


def test_a_record_of_a_later_format_or_a_damaged_one_is_refused_by_name():
    with pytest.raises(UnreadableRecord, match="n/c-default has format 2"):
        stored(Record(format=2)).read(START)
    with pytest.raises(UnreadableRecord, match="damaged"):
        stored({"format": 1, "periods": "none"}).read(START)


def test_prices_follow_the_requests_of_their_time_and_the_most_expensive_comes_first():
    record = fixed_cluster({"cpu": 1, "memory": 2**31})
    with_gpu = replace(record, setups=(*record.setups, Setup(START + 500, None, 4, {"nvidia.com/gpu": 1})))
    prices = {"cpu": 3.6, "memory": 1.8, "nvidia.com/gpu": 36}
    report = report_of(stored(record, "a"), stored(with_gpu, "b", "m"), prices=prices)
    assert [(each.name, each.totals.cost) for each in report.clusters] == [("b", 4 + 20), ("a", 8)]
    assert [each.name for each in report.namespaces] == ["m", "n"]


def test_an_idle_fixed_cluster_is_advised_to_autoscale_when_a_replay_shows_a_saving():
    (cluster,) = report_of(stored(fixed_cluster()), name="c").clusters
    best = cluster.suggestions[0]
    assert best.settings["maximum"] == 4
    assert best.changed.pod_seconds < best.unchanged.pod_seconds / 2


def test_a_replay_shows_what_fewer_pods_and_none_would_have_done():
    replay = Replay(fixed_cluster(), START, START + 1000)
    assert replay.play({}).seconds_waited == pytest.approx(40)
    assert replay.play({"minimum": 1, "maximum": 1}).seconds_waited == pytest.approx(160)
    assert not replay.play({"maximum": 0}).finished


def test_names_and_reasons_stay_text():
    record = replace(fixed_cluster(), resizes=(Resize(START + 1, 0, 4, "<b>", "<script>alert(1)</script>\x1b[2J"),))
    report = report_of(stored(record, "<img src=x>"), name="<img src=x>")
    page = as_html(report)
    assert "&lt;script&gt;" in page
    assert not any(markup in page for markup in ("<script", "<img", "<b>"))
    assert "\x1b" not in as_text(report)
