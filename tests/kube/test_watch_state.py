"""The watch's state machine, alone."""

import pytest

from dask_autoscaler.kube.store import LONGEST_BACKOFF, WatchEnd, WatchPhase, WatchState

RESUMABLE = (WatchEnd.ON_TIME, WatchEnd.TRY_AGAIN)


@pytest.fixture
def watching():
    state = WatchState()
    state.listed(10)
    state.opened()
    return state


@pytest.mark.parametrize("end", WatchEnd)
def test_a_watch_resumes_only_where_no_restore_can_have_happened(end, watching):
    watching.ended(end, now=0)
    assert watching.phase is (WatchPhase.WATCH if end in RESUMABLE else WatchPhase.LIST)


@pytest.mark.parametrize("end", WatchEnd)
def test_only_a_list_settles_the_need_for_one(end):
    state = WatchState()
    state.ended(end, now=0)
    assert state.phase is WatchPhase.LIST


def test_only_a_list_takes_the_version_back(watching):
    assert [watching.advance(version) for version in (10, 12, 11)] == [True, True, False]
    assert watching.version == 12
    watching.ended(WatchEnd.WENT_BACK, now=0)
    assert watching.version == 0
    watching.listed(3)
    assert (watching.phase, watching.version) == (WatchPhase.WATCH, 3)


def test_the_backoff_grows_to_a_limit_though_lists_work_and_ends_with_a_whole_watch(watching):
    waits = []
    for _ in range(2000):
        watching.ended(WatchEnd.FAILED, now=0)
        waits.append(watching.backoff)
        watching.listed(10)
    assert 0 < waits[0] < waits[1] < waits[-1] == max(waits) == LONGEST_BACKOFF
    watching.ended(WatchEnd.ON_TIME, now=0)
    assert watching.backoff == 0


def test_failing_is_timed_from_the_first_failure_until_a_watch_opens(watching):
    watching.ended(WatchEnd.FAILED, now=0)
    watching.listed(10)
    watching.ended(WatchEnd.TRY_AGAIN, now=20)
    assert watching.seconds_failing(now=30) == 30
    watching.opened()
    assert watching.seconds_failing(now=30) == 0


def test_after_a_silent_watch_the_next_must_send_an_event_to_count_as_working(watching):
    watching.ended(WatchEnd.SILENT, now=0)
    watching.listed(10)
    watching.opened()
    assert watching.seconds_failing(now=30) == 30
    watching.advance(11)
    assert watching.seconds_failing(now=30) == 0
