import pytest

from dask_autoscaler.clock import ServerClock


@pytest.mark.parametrize("ahead", [25, -25, 3600])
def test_a_clock_that_is_off_follows_the_api_servers(ahead):
    clock = ServerClock(lambda: 1000.3 + ahead)
    clock.note_reply(date=1000, sent_at=1000.2 + ahead)
    assert clock() == pytest.approx(1000.3, abs=1)


def test_a_slow_reply_does_not_move_a_clock_that_is_right():
    clock = ServerClock(lambda: 1020.0)
    clock.note_reply(date=1001, sent_at=1000)
    assert clock() == 1020
