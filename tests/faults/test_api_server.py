"""The API server fails, lags, forgets and restarts."""

import random

import pytest

from harness.outages import api_server_down, back_up_etcd, restore_etcd
from harness.specs import unplaced_scheduler, unplaced_workers
from harness.waiting import until
from tests.faults.stories import LONG_PATIENCE, STORIES, create, drain, job, play, rollout
from tests.support import api_proxy, chart
from tests.support.api_proxy import fail, lose_reply

WRITE_FAULTS = {"409": fail(409), "429": fail(429), "500": fail(500), "lost-reply": lose_reply()}
WATCH_FAULTS = {"lag": api_proxy.lag, "410": api_proxy.expire_at_next_change, "silent": api_proxy.go_silent}


def sweep(faults, quick):
    """Every story with every fault; all but the `quick` pairs are for `make soak`."""
    return [
        pytest.param(story, fault, marks=() if (story, fault) in quick else pytest.mark.soak)
        for story in STORIES
        for fault in faults
    ]


@pytest.mark.parametrize(
    ("story", "fault"), sweep([*WRITE_FAULTS, "mixed"], [(create, "lost-reply"), (drain, "409"), (job, "mixed")])
)
def test_half_of_all_writes_fail(story, fault, space, proxy, operator):
    chance, faults = (
        random.Random(story.__name__),
        list(WRITE_FAULTS.values()) if fault == "mixed" else [WRITE_FAULTS[fault]],
    )

    def fault_for(request):
        return chance.choice(faults) if request.is_write and (not proxy.faults or chance.random() < 0.5) else None

    play(story, space, lambda: setattr(proxy, "fault_for", fault_for))
    assert proxy.faults


@pytest.mark.parametrize(("story", "fault"), sweep(WATCH_FAULTS, [(rollout, "lag")]))
def test_every_watch_goes_wrong(story, fault, space, proxy, operator):
    spoilt = set()

    def fault_for(request):
        watched = request.path.partition("&resourceVersion")[0]  # Services have two watches, with unlike selectors
        if not request.is_watch or (fault == "silent" and watched in spoilt):
            return None
        spoilt.add(watched)
        return WATCH_FAULTS[fault]

    def switch_on():
        proxy.fault_for = fault_for
        operator.restart()  # so that its watches are opened afresh
        until("every watch", lambda: len(spoilt) == 14)

    play(story, space, switch_on)


@pytest.mark.parametrize(("story", "fault"), sweep(["rotation"], [(create, "rotation")]))
def test_the_token_rotates(story, fault, space, proxy, operator, operator_token):
    def rotate():
        token = space.sandbox.kubectl("create", "token", chart.RELEASE).strip()
        space.sandbox.write_kubeconfig(operator.kubeconfig, token, server=proxy.url)
        proxy.fault_for = lambda request: fail(401) if request.token == operator_token else None

    play(story, space, rotate)
    assert proxy.faults


@pytest.mark.parametrize(("story", "fault"), sweep(["restart"], []))
def test_the_api_server_restarts(story, fault, control_plane, space, start_operator):
    operator = start_operator()
    operator.wait_until_ready()

    def restart():
        with api_server_down(control_plane):
            operator.wait_for_log("cannot watch")

    play(story, space, restart)
    assert operator.probe("/healthz") == 200


def test_the_operator_follows_etcd_back_to_a_backup(control_plane, space, start_operator):
    start_operator()
    space.cluster(unplaced_workers(1), unplaced_scheduler())
    space.wait_for_size(1)
    back_up_etcd(control_plane)
    # Further than the restart will take the restored history.
    for number in range(200):
        space.patch("serviceaccounts", "default", {"metadata": {"labels": {"number": str(number)}}})
    space.scale(3)
    space.wait_for_size(3)
    forgotten = space.get("daskworkergroups", "c-default")

    with api_server_down(control_plane):
        restore_etcd(control_plane)
    space.scale(2)
    restored = space.get("daskworkergroups", "c-default")
    assert int(restored["metadata"]["resourceVersion"]) < int(forgotten["metadata"]["resourceVersion"])
    until("two Deployments", lambda: len(space.deployments()) == 2)


@pytest.mark.soak  # it takes a minute to fail
def test_healthz_fails_while_the_watches_cannot_recover(space, proxy, operator):
    proxy.fault_for = lambda request: fail(500) if request.is_watch else None
    operator.restart()
    until("/healthz to fail", lambda: operator.probe("/healthz") == 503, LONG_PATIENCE, every=1)
    proxy.fault_for = lambda request: None
    space.cluster(unplaced_workers(1), unplaced_scheduler())
    space.wait_for_size(1)
    until("/healthz to pass", lambda: operator.probe("/healthz") == 200)


def test_a_request_that_fails_at_start_up_is_tried_again(start_operator, proxy):
    proxy.fault_for = lambda request: None if proxy.faults else lose_reply()
    start_operator(server=proxy.url).wait_until_ready()
    assert proxy.faults == 1
