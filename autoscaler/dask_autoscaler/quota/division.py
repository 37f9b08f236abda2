"""Divides a namespace's ResourceQuotas among its autoscaled groups, so that no cluster can starve another.

Each set of pods states its demand. The *budget* is what the quotas have free, plus what those sets take now. It is
handed out one pod at a time, always to the set that has fewest. A set that comes out below its present size is a
*donor*: it drains pods for the *recipients*, which come out above theirs.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from dask_autoscaler.pods import ORDINARY
from dask_autoscaler.quota.costs import PodCost, PodsToCharge, Quota, learn_cost

# By the name of a quota and of a resource in it, such as ("team", "requests.cpu").
QuotaAmounts = Mapping[tuple[str, str], float]

# A quota's `used` lags behind the removal of a pod by up to this many seconds.
USAGE_LAG = 3.0
_ROUNDING = 1e-9


class SetName(NamedTuple):
    """Names a group's pods of one size."""

    group: str
    size: int = ORDINARY


class QuotaDemand(Struct, frozen=True):
    """How many pods a set has, and would like."""

    minimum: int = 0
    # The pods that exist and are staying.
    pods: int = 0
    # How many its waiting tasks could use right now, and how many it wants for any reason.
    needed: int = 0
    wanted: int = 0
    # Its group's larger pods, and those of the groups that grow before it. It takes its turn as if it had those too.
    pods_ahead: int = 0
    # Whether one of its pods is draining for another set, with nothing in its way.
    is_making_way: bool = False


class QuotaUser(Struct, frozen=True):
    """A set of pods that some quota covers."""

    name: SetName
    # What one of its pods takes, and how many of them the quotas count now, terminating ones included.
    cost: QuotaAmounts
    charged: int
    demand: QuotaDemand

    def draws_on(self, quota: str) -> bool:
        return any(name == quota for name, _ in self.cost)


class QuotaShare(NamedTuple):
    """What one set may have."""

    pods: int
    # The quota that keeps it from having more, if any does, and the other groups that draw on that quota.
    quota: str = ""
    rivals: tuple[str, ...] = ()
    # Whether the next pod that fits should be this set's, and whether it must leave that pod to a set that is owed one.
    is_next: bool = False
    yields: bool = False
    # The groups that should give it a pod, and those that it should give one to.
    donors: tuple[str, ...] = ()
    recipients: tuple[str, ...] = ()
    donors_are_draining: bool = False

    @property
    def is_limiting(self) -> bool:
        """False if the set can have all that it wants, and at once."""
        return bool(self.quota or self.donors)


class QuotaDivision:
    """One namespace's division, which the planners of all its clusters use. It is worked out again only on a change."""

    def __init__(self, is_shared: bool = True) -> None:
        """Unless `is_shared`, each group divides only what is free among its own sets: first come, first served."""
        self.shares: dict[SetName, QuotaShare] = {}
        self._is_shared = is_shared
        self._quotas: Sequence[Quota] = ()
        self._free: QuotaAmounts = {}
        self._charged: Mapping[SetName, int] = {}
        self._demands: dict[SetName, tuple[PodCost, QuotaDemand]] = {}
        self._users: dict[SetName, QuotaUser] = {}
        # The highest recent budget in each amount, and since when it has been lower.
        self._highest: dict[tuple[str, str], tuple[float, float]] = {}
        self._affected: set[SetName] = set()

    @property
    def review_at(self) -> float:
        """When to `observe` again even if nothing changes."""
        return min((fell_at + USAGE_LAG for _, fell_at in self._highest.values()), default=math.inf)

    def observe(self, quotas: Sequence[Quota], charged: Mapping[SetName, int], now: float) -> None:
        """Read both together: they then add up to the right budget even after pods have come or gone."""
        self._quotas, self._charged = quotas, charged
        self._free = {(quota.name, name): amount for quota in quotas for name, amount in quota.free.items()}
        for name in self._demands:
            self._update_user(name)
        self._divide(now)

    def share_for(self, name: SetName, pods: PodsToCharge, demand: QuotaDemand, now: float) -> QuotaShare | None:
        """Replaces the set's demand. None if no quota covers its pods."""
        before = self._demands.get(name)
        self._demands[name] = learn_cost(before and before[0], pods), demand
        if self._free and self._demands[name] != before and self._update_user(name):
            self._divide(now)
        self._affected.discard(name)
        return self.shares.get(name)

    def withdraw(self, group: str, now: float, except_sizes: Collection[int] = ()) -> None:
        """The pods of a set with no demand count as a scheduler's do: they are in `used`, and are not shared out."""
        withdrawn = [name for name in self._demands if name.group == group and name.size not in except_sizes]
        for name in withdrawn:
            del self._demands[name]
            self._users.pop(name, None)
        if withdrawn:
            self._highest = {}
            self._divide(now)

    def take_affected(self) -> set[str]:
        """The groups whose share has changed since they were last told it. Each is returned once."""
        affected, self._affected = self._affected, set()
        return {name.group for name in affected}

    def _update_user(self, name: SetName) -> bool:
        """Returns whether that changed anything."""
        pod, demand = self._demands[name]
        covering = pod.refused_by | {quota.name for quota in self._quotas if quota.covers(pod.admitted)}
        cost = {key: pod.taken[key[1]] for key in self._free if key[0] in covering and pod.taken.get(key[1])}
        before = self._users.pop(name, None)
        if cost:
            self._users[name] = QuotaUser(name, cost, self._charged.get(name, 0), demand)
        if (before and before.cost) != (cost or None):
            self._highest = {}  # a budget can be compared only with one for the same sets at the same costs
        return self._users.get(name) != before

    def _divide(self, now: float) -> None:
        users, before, self.shares = list(self._users.values()), self.shares, {}
        free = self._steady_free(users, now)
        rivals: dict[str, list[QuotaUser]] = defaultdict(list)
        for user in users:
            rivals["" if self._is_shared else user.name.group].append(user)
        for together in rivals.values():
            self.shares |= share_quotas(free, together)
        for name in self._demands:
            shares = before.get(name), self.shares.get(name)
            if shares[0] != shares[1] and any(share and share.is_limiting for share in shares):
                self._affected.add(name)

    def _steady_free(self, users: Sequence[QuotaUser], now: float) -> QuotaAmounts:
        """Hides the dip in the budget while `used` lags, in which a pod that a donor gave up could go back to it."""
        before, self._highest, free = self._highest, {}, {}
        for key, amount in self._free.items():
            taken = _taken(users, key)
            highest, fell_at = before.get(key, (-math.inf, math.inf))
            is_dip = amount + taken < highest and now < fell_at + USAGE_LAG
            self._highest[key] = (highest, min(fell_at, now)) if is_dip else (amount + taken, math.inf)
            free[key] = self._highest[key][0] - taken
        return free


def _taken(users: Sequence[QuotaUser], key: tuple[str, str]) -> float:
    return sum(user.cost.get(key, 0) * user.charged for user in users)


def share_quotas(free: QuotaAmounts, users: Sequence[QuotaUser]) -> dict[SetName, QuotaShare]:
    """`free` is `hard` less `used`, which is negative for a quota that has been lowered below what is in use."""
    given, blocked_by = _hand_out({key: amount + _taken(users, key) for key, amount in free.items()}, users)
    blocked = [user for user in users if user.name in blocked_by]
    # A set stays a donor while its pod drains, since the quota still counts that pod.
    donors = {user.name: user for user in blocked if max(user.demand.pods, user.charged) > given[user.name]}
    owed = {user.name: user for user in users if user.demand.pods < given[user.name]}

    # By the name of each quota that has run out: the groups that draw on it, and those that are owed pods from it.
    takers = [user for user in users if user.charged or user.demand.pods or user.demand.wanted]
    spent = set(blocked_by.values())
    rivals = {quota: _groups_of(user for user in takers if user.draws_on(quota)) for quota in spent}
    recipients = {quota: _groups_of(user for user in owed.values() if user.draws_on(quota)) for quota in spent}

    def turn(user: QuotaUser) -> tuple[bool, int, SetName]:
        return given[user.name] >= user.demand.needed, given[user.name] + user.demand.pods_ahead, user.name

    first_in_line = {blocked_by[user.name]: user for user in sorted(blocked, key=turn, reverse=True)}

    def share_of(user: QuotaUser) -> QuotaShare:
        quota, is_owed = blocked_by.get(user.name, ""), user.name in owed
        own_donors = [donor for donor in donors.values() if user.draws_on(blocked_by[donor.name])] if is_owed else []
        waiting = recipients.get(quota, ())
        return QuotaShare(
            pods=given[user.name],
            quota=quota,
            rivals=tuple(group for group in rivals.get(quota, ()) if group != user.name.group),
            # While a set has yet to get its share of a quota, no other may be waiting to take the pod meant for it.
            is_next=first_in_line.get(quota) is user and not waiting,
            yields=bool(waiting) and not is_owed,
            donors=_groups_of(own_donors),
            recipients=waiting if user.name in donors else (),
            donors_are_draining=any(donor.demand.is_making_way for donor in own_donors),
        )

    return {user.name: share_of(user) for user in users}


def _hand_out(
    budget: dict[tuple[str, str], float], users: Sequence[QuotaUser]
) -> tuple[dict[SetName, int], dict[SetName, str]]:
    """Returns the pods that each set is given, and the quota that stopped those which wanted more.

    Pods within a minimum come first. Then come pods that exist or have tasks waiting for them, and last all others.
    """
    most = {user.name: max(user.demand.pods, user.demand.needed, user.demand.wanted) for user in users}
    if all(sum(user.cost.get(key, 0) * most[user.name] for user in users) <= left for key, left in budget.items()):
        return most, {}
    given, blocked_by = dict.fromkeys(most, 0), {}

    def turn(user: QuotaUser) -> tuple[int, bool, SetName, QuotaUser]:
        # In a tie the pod stays where it is, so that sets which differ by one pod do not trade it for ever.
        return given[user.name] + user.demand.pods_ahead, given[user.name] >= user.demand.pods, user.name, user

    rounds: Sequence[Callable[[QuotaDemand], int]] = (
        lambda demand: min(demand.minimum, demand.pods),
        lambda demand: max(demand.needed, demand.pods),
        lambda demand: demand.wanted,
    )
    for up_to in rounds:
        queue = sorted(map(turn, users))
        while queue:
            user = heapq.heappop(queue)[-1]
            if given[user.name] >= up_to(user.demand):
                continue
            if spent := next((key for key, amount in user.cost.items() if amount > budget[key] + _ROUNDING), None):
                blocked_by[user.name] = spent[0]
                continue
            budget.update({key: budget[key] - amount for key, amount in user.cost.items()})
            given[user.name] += 1
            heapq.heappush(queue, turn(user))
    return given, blocked_by


def _groups_of(users: Iterable[QuotaUser]) -> tuple[str, ...]:
    return tuple(sorted({user.name.group for user in users}))
