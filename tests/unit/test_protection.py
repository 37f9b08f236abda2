"""For how long a scheduler is protected from eviction."""

import math

from dask_autoscaler.scheduler.snapshot import MeterReading, Outage, SchedulerView, Snapshot, Worker
from dask_operator.controllers.cluster.protection import Protection

HOUR, NOW = 3600, 100_000


def view(*, running=0, results=0, idle_since=None, has_probe=True, **counts):
    workers = (Worker("tcp://w:1", running=running, results=results),)
    meter = MeterReading(0, **counts) if has_probe else None
    return SchedulerView(Snapshot(0, workers, busy=idle_since is None, idle_since=idle_since, meter=meter))


def silent(**how):
    return SchedulerView(outage=Outage(0, "no reply", **how))


def test_a_task_is_protected_however_long_it_runs_and_its_result_for_an_hour_from_its_last_use():
    protection = Protection("uid", is_protected=False)
    assert protection.until(view(idle_since=0), NOW) < NOW
    assert protection.until(view(running=1), NOW) == protection.until(view(running=1), NOW + 9 * HOUR) == math.inf
    ended = NOW + 10 * HOUR
    assert protection.until(view(results=1, idle_since=ended), ended + 1) == ended + HOUR
    assert (
        protection.until(view(results=1, idle_since=ended, last_transfer=ended + 50), ended + 60) == ended + 50 + HOUR
    )
    assert protection.until(view(idle_since=ended), ended + 70) == ended + 80
    assert protection.until(view(idle_since=ended), ended + 75) == ended + 80


def test_a_restart_of_the_operator_neither_ends_the_protection_nor_starts_the_hour_again():
    protection = Protection("uid", is_protected=True)
    assert protection.until(SchedulerView(), NOW) > NOW
    assert protection.until(view(results=1, idle_since=NOW - 2 * HOUR), NOW + 1) < NOW


def test_tasks_that_never_start_are_protected_for_an_hour_from_the_last_submission():
    protection = Protection("uid", is_protected=False)
    assert protection.until(view(runnable=1), NOW) == protection.until(view(runnable=1), NOW + 500) == NOW + HOUR
    assert protection.until(view(runnable=2), NOW + 600) == NOW + 600 + HOUR


def test_data_that_is_scattered_to_a_long_idle_scheduler_is_protected_with_or_without_the_probe():
    for has_probe in (True, False):
        protection = Protection("uid", is_protected=False)
        protection.until(view(idle_since=1, has_probe=has_probe), NOW - 10)
        assert protection.until(view(results=1, idle_since=1, has_probe=has_probe), NOW) == NOW + HOUR


def test_a_silent_scheduler_is_protected_for_five_minutes_and_a_broken_one_not_at_all():
    busy, loading, never_seen = (Protection("uid", is_protected=False) for _ in range(3))
    busy.until(view(running=1), NOW)
    assert busy.until(silent(), NOW + 1) == busy.until(silent(slow=True), NOW + 200) == NOW + 301
    assert busy.until(silent(down=True), NOW + 210, broken=True, has_runner=True) < NOW
    assert busy.until(silent(), NOW + 220) < NOW
    loading.until(view(idle_since=1), NOW)
    assert loading.until(silent(slow=True), NOW + 1) == NOW + 301
    assert never_seen.until(silent(slow=True), NOW) < NOW
