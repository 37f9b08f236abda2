"""Divides a namespace's ResourceQuotas among its autoscaled groups, so that no cluster can starve another."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

# By the name of a quota and of a resource in it, such as ("team", "requests.cpu").
QuotaAmounts = Mapping[tuple[str, str], float]

USAGE_LAG = 3.0
_ROUNDING = 1e-9


class Appetite(Struct, frozen=True):
    """How many pods a group has, and would like."""

    minimum: int = 0
    # The pods that exist and are staying.
    pods: int = 0
    # How many its waiting tasks could use right now, and how many it wants for any reason.
    needed: int = 0
    wanted: int = 0
    # Its larger pods, and those of its cluster's groups that grow before it. It takes its turn as if it had those too.
    pods_ahead: int = 0


class QuotaUser(Struct, frozen=True):
    """An autoscaled group that some quota covers."""

    name: str
    # What one of its pods takes, and how many of them the quotas count now, terminating ones included.
    cost: QuotaAmounts
    charged: int
    appetite: Appetite = Appetite()


class QuotaView(Struct, frozen=True):
    """The quotas of a namespace, as one group sees them."""

    # `hard` less `used`, which is negative for a quota that has been lowered below what is in use.
    free: QuotaAmounts
    own: QuotaUser
    # The other groups that share. Empty where sharing is turned off.
    others: Sequence[QuotaUser] = ()


class Budgets(Struct, frozen=True):
    """The most that the same groups have lately had of each quota between them, and since when it has been less.

    A quota's `used` lags behind the removal of a pod. Each share would dip for that moment, and the pod that a donor
    has just given up could go back to it.
    """

    users: frozenset[str] = frozenset()
    highest: Mapping[tuple[str, str], tuple[float, float]] = {}

    def steadying(self, view: QuotaView, now: float) -> tuple["Budgets", QuotaView]:
        users = [view.own, *view.others]
        names, highest = frozenset(user.name for user in users), {}
        for key, free in view.free.items():
            budget, last = free + _taken(users, key), self.highest.get(key) if names == self.users else None
            # Reconciles are rare while nothing changes, so a fall is timed from when it was first seen.
            if last and budget < last[0] and now < last[1] + USAGE_LAG:
                highest[key] = last[0], min(last[1], now)
            else:
                highest[key] = budget, math.inf
        steady = {key: budget - _taken(users, key) for key, (budget, _) in highest.items()}
        return Budgets(names, highest), replace(view, free=steady)

    @property
    def review_at(self) -> float:
        return min((fell_at + USAGE_LAG for _, fell_at in self.highest.values()), default=math.inf)


def _taken(users: Sequence[QuotaUser], key: tuple[str, str]) -> float:
    return sum(user.cost.get(key, 0) * user.charged for user in users)


class QuotaShare(NamedTuple):
    """What one group may have."""

    pods: int
    # The quota that keeps it from having more, if any does.
    quota: str
    # Whether the next pod that fits should be this group's.
    is_next: bool
    # The groups that should give it a pod, and those that it should give one to.
    donors: tuple[str, ...]
    recipients: tuple[str, ...]


def share_quotas(free: QuotaAmounts, users: Sequence[QuotaUser]) -> dict[str, QuotaShare]:
    """As if every pod were given back, and then handed out one at a time to the group that has fewest.

    Pods within a minimum come first. Then come pods that exist or have tasks waiting for them, and last all others.
    """
    budget = {key: amount + _taken(users, key) for key, amount in free.items()}
    given, blocked_by = dict.fromkeys((user.name for user in users), 0), dict[str, str]()

    def pods_counted(user: QuotaUser) -> int:
        return given[user.name] + user.appetite.pods_ahead

    def hand_out(up_to: Callable[[Appetite], int]) -> None:
        def turn(user: QuotaUser) -> tuple[int, bool, str, QuotaUser]:
            # In a tie the pod stays where it is, so that groups which differ by one pod do not trade it for ever.
            return pods_counted(user), given[user.name] >= user.appetite.pods, user.name, user

        queue = sorted(map(turn, users))
        while queue:
            user = heapq.heappop(queue)[-1]
            if given[user.name] >= up_to(user.appetite):
                continue
            costs = {key: amount for key, amount in user.cost.items() if amount and key in budget}
            if spent := [quota for (quota, name), amount in costs.items() if amount > budget[quota, name] + _ROUNDING]:
                blocked_by[user.name] = spent[0]
                continue
            budget.update({key: budget[key] - amount for key, amount in costs.items()})
            given[user.name] += 1
            heapq.heappush(queue, turn(user))

    hand_out(lambda appetite: min(appetite.minimum, appetite.pods))
    hand_out(lambda appetite: max(appetite.needed, appetite.pods))
    hand_out(lambda appetite: appetite.wanted)

    # A group stays a donor while its pod drains, since the quota still counts that pod.
    blocked = (user for user in users if user.name in blocked_by)
    donors = [user for user in blocked if max(user.appetite.pods, user.charged) > given[user.name]]
    recipients = [user for user in users if user.appetite.pods < given[user.name]]
    transfers = [
        (donor.name, recipient.name)
        for donor in donors
        for recipient in recipients
        if any(quota == blocked_by[donor.name] for quota, _ in recipient.cost)
    ]
    order = {user.name: (given[user.name] >= user.appetite.needed, pods_counted(user), user.name) for user in users}
    in_line = sorted(blocked_by, key=order.__getitem__, reverse=True)
    # While a group has yet to get its share of a quota, no other may be waiting to take the pod that is meant for it.
    owing = {quota for user in recipients for quota, _ in user.cost}
    next_in_line = {blocked_by[name]: name for name in in_line if blocked_by[name] not in owing}.values()
    return {
        name: QuotaShare(
            pods=pods,
            quota=blocked_by.get(name, ""),
            is_next=name in next_in_line,
            donors=tuple(donor for donor, recipient in transfers if recipient == name),
            recipients=tuple(recipient for donor, recipient in transfers if donor == name),
        )
        for name, pods in given.items()
    }
