"""How ResourceQuotas are divided among groups."""

from itertools import permutations

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dask_autoscaler.kube.objects import PodSpec
from dask_autoscaler.quota.costs import PodsToCharge, Quota
from dask_autoscaler.quota.division import USAGE_LAG, QuotaDemand, QuotaDivision, QuotaUser, SetName, share_quotas

PODS, CPU, GPU = ("team", "pods"), ("team", "requests.cpu"), ("gpus", "requests.nvidia.com/gpu")
ANY_COST = st.fixed_dictionaries({PODS: st.just(1), CPU: st.sampled_from([0.5, 1, 4])}, optional={GPU: st.just(1)})
ONE_POD = st.just({PODS: 1})


def user(name, pods, needed, cost=None, minimum=0, wanted=0):
    return QuotaUser(
        SetName(name), cost or {PODS: 1}, pods, QuotaDemand(minimum, pods, needed, max(needed, wanted, minimum))
    )


@st.composite
def namespaces(draw, costs=ANY_COST):
    """What is free of each quota, and the groups."""
    few = st.integers(0, 8)
    users = [
        user(name, draw(few), draw(few), draw(costs), draw(st.integers(0, 3)), draw(few))
        for name in "abcde"[: draw(st.integers(1, 5))]
    ]
    return {key: draw(st.integers(0, 4)) for key in (PODS, CPU, GPU)}, users


def shares_of(free, users):
    return {name.group: share for name, share in share_quotas(free, users).items()}


def sizes(free, users):
    return {name: share.pods for name, share in shares_of(free, users).items()}


def carried_out(free, users):
    """The namespace once every group has its share."""
    shares = sizes(free, users)
    left = {
        key: amount - sum(each.cost.get(key, 0) * (shares[each.name.group] - each.charged) for each in users)
        for key, amount in free.items()
    }
    resized = [
        replace(each, charged=shares[each.name.group], demand=replace(each.demand, pods=shares[each.name.group]))
        for each in users
    ]
    return left, resized


@given(namespaces())
def test_the_shares_fit_in_every_quota_and_leave_nothing_that_a_group_wants_and_could_have(namespace):
    left, users = carried_out(*namespace)
    assert min(left.values()) >= 0
    for each in users:
        fits = all(amount <= left[key] for key, amount in each.cost.items())
        assert each.demand.pods >= each.demand.wanted or not fits


@given(namespaces())
def test_no_group_gives_up_a_pod_within_its_minimum(namespace):
    shares = sizes(*namespace)
    for each in namespace[1]:
        assert shares[each.name.group] >= min(each.demand.minimum, each.demand.pods)


@given(namespaces(ONE_POD))
def test_a_group_with_waiting_tasks_is_at_most_one_pod_behind_another_that_is_above_its_minimum(namespace):
    shares = sizes(*namespace)
    for short, other in permutations(namespace[1], 2):
        if shares[short.name.group] < short.demand.needed and shares[other.name.group] > other.demand.minimum:
            assert shares[other.name.group] <= shares[short.name.group] + 1


@given(namespaces())
def test_once_the_shares_are_reached_no_pod_moves(namespace):
    left, users = carried_out(*namespace)
    assert sizes(left, users) == sizes(*namespace)
    assert not any(share.donors or share.recipients for share in shares_of(left, users).values())


@given(namespaces())
def test_a_group_gives_up_a_pod_only_for_one_that_has_waiting_tasks_and_fewer_pods(namespace):
    shares, demands = shares_of(*namespace), {each.name.group: each.demand for each in namespace[1]}
    for name, share in shares.items():
        if share.recipients:
            waiting = [demands[each] for each in share.recipients if demands[each].needed > demands[each].pods]
            assert any(each.pods < demands[name].pods for each in waiting)


def test_both_sides_of_a_transfer_know_of_the_other():
    shares = shares_of({PODS: 0}, [user("a", 4, 50), user("b", 0, 1)])
    assert (shares["a"].pods, shares["a"].recipients, shares["a"].quota) == (3, ("b",), "team")
    assert (shares["b"].pods, shares["b"].donors) == (1, ("a",))


def test_a_slot_that_was_freed_for_one_group_is_not_offered_to_another():
    shares = shares_of({PODS: 1}, [user("a", 2, 50), user("b", 0, 1)])
    assert (shares["a"].pods, shares["a"].is_next, shares["b"].pods) == (2, False, 1)


def test_several_small_pods_make_way_for_a_large_one():
    assert sizes({CPU: 0}, [user("a", 8, 50, {CPU: 1}), user("b", 0, 1, {CPU: 4})]) == {"a": 4, "b": 1}


def test_no_pod_is_given_up_for_a_group_that_another_quota_holds_back():
    users = [user("a", 4, 50), user("b", 0, 2, {PODS: 1, GPU: 1})]
    shares = shares_of({PODS: 0, GPU: 0}, users)
    assert (shares["a"].pods, shares["a"].recipients, shares["b"].pods) == (4, (), 0)


def team_quota(hard, used):
    status = {"hard": {"pods": str(hard)}, "used": {"pods": str(used)}}
    return msgspec.convert({"metadata": {"name": "team"}, "status": status}, Quota)


def ask(division, group, pods, needed, now=0):
    demand = QuotaDemand(pods=pods, needed=needed, wanted=needed)
    return division.share_for(SetName(group), PodsToCharge(PodSpec(), 1, ()), demand, now).pods


def test_a_group_is_reconciled_when_another_groups_demand_changes_its_share_and_only_then():
    division = QuotaDivision()
    division.observe([team_quota(4, used=3)], {SetName("a"): 3}, 0)
    assert (ask(division, "a", 3, 3), ask(division, "b", 0, 1), division.take_affected()) == (3, 1, set())
    assert (ask(division, "b", 0, 9), division.take_affected()) == (2, {"a"})
    division.withdraw("b", 0)
    assert (division.take_affected(), division.take_affected(), ask(division, "a", 3, 3)) == ({"a"}, set(), 3)


def test_without_sharing_a_group_gets_only_what_is_free():
    division = QuotaDivision(is_shared=False)
    division.observe([team_quota(4, used=3)], {SetName("a"): 3}, 0)
    assert [ask(division, "a", 3, 3), ask(division, "b", 0, 9)] == [3, 1]


def test_a_share_does_not_dip_while_the_quota_still_counts_a_pod_that_has_gone():
    division, shares = QuotaDivision(), []
    for now, charged in ((0, 4), (1, 3), (1 + USAGE_LAG, 3)):
        division.observe([team_quota(4, used=4)], {SetName("a"): charged}, now)
        shares.append(ask(division, "a", charged, 9, now))
    assert shares == [4, 4, 3]
