"""Notes the workers that a client has been told hold its results, since it may come back to those very workers.

XGBoost's `DaskDMatrix` calls `who_has` once and keeps the addresses, and `train` fails if one of them has gone.

A client that gathers directly from the workers makes the very same call, and needs them no longer once it has the
results. Only the workers see the difference, so they are asked: a lookup was for a gather if they have served one of
its results to a client as often as that was looked up, or gathered through the scheduler.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from .callers import client_hosts, host_of, is_from_dask
from .clients import MessageRelay, is_user
from .feature import Feature, wrapping
from .remote import pickled_lambda, run_at

# The ages at which a lookup is checked. A large transfer is logged only when it has ended.
_CHECKED_AT = (2.0, 6.0, 20.0, 60.0)
# A worker dates its transfers by its estimate of the scheduler's clock.
_CLOCK_ERROR = 1.0
_WORKER_TIMEOUT = 10.0
_MOST_LOOKUPS = 2000
# The transfers of these keys whose recipient gave no address: a client, or the scheduler on behalf of one.
_WORKER_QUESTION = """lambda keys, dask_worker: [
    [keys[key], transfer["start"]]
    for transfer in dask_worker.transfer_outgoing_log
    if transfer["who"] is None
    for key in transfer["keys"].keys() & keys.keys()
]"""


class _Lookup:
    """One call of `who_has`, while it may yet turn out to have been for a gather."""

    def __init__(self, holders: Mapping[Any, Sequence[str]], now: float) -> None:
        self.at, self.checks = time.time(), 0
        # By the clock of the leases, while `at` can be compared with the workers' times.
        self.located_at = now
        # By address.
        self.keys: dict[str, list[Any]] = defaultdict(list)
        for key, addresses in holders.items():
            for address in addresses:
                self.keys[address].append(key)


class Locations(Feature):
    """A worker is *located* while a client holds one of those results, and has located or used it of late."""

    def __init__(
        self, relay: MessageRelay, rank_copy: Callable[[Any, str], Any], on_change: Callable[[], None]
    ) -> None:
        """`rank_copy(key, address)` is lowest for the copy of a result that a client had best rely on."""
        super().__init__(relay.scheduler)
        self._relay, self._clock, self._rank_copy, self._on_change = relay, relay.clock, rank_copy, on_change
        self._lookups: deque[_Lookup] = deque()
        # When each recent `who_has` and `gather` came, with its keys.
        self._calls: deque[tuple[float, Collection[Any]]] = deque(maxlen=5 * _MOST_LOOKUPS)
        # By address, for the lookups that were no gathers: the keys, and when one of them was last located or used.
        self._keys: dict[str, dict[Any, None]] = {}
        self._used_at: dict[str, float] = {}
        self._located: set[str] = set()
        self._reviewed_at = 0.0
        self._check: asyncio.Future[None] | None = None

    def start(self) -> None:
        self.on_stop.enter_context(wrapping(self, "who_has", self._who_has, needs_comm=True))
        self.on_stop.enter_context(wrapping(self, "gather", self._gather))
        self.on_stop.callback(lambda: self._check and self._check.cancel())

    def read(self) -> dict[str, Any]:
        """This feature's part of the load. It leaves out lookups that have had no check, so no gather delays a pod."""
        return {"located": sorted(self._located)}

    def to_keep(self) -> list[str]:
        """For drains, which must not begin before a lookup's first check either."""
        unchecked = (address for lookup in self._lookups if not lookup.checks for address in lookup.keys)
        return sorted(self._located.union(unchecked)) if self._relay.longest_hold and not self.failure else []

    def hand_over(self) -> dict[str, list[Any]]:
        for lookup in self._lookups:
            self._settle(lookup)
        return {address: list(keys) for address, keys in self._keys.items()}

    def take_over(self, keys_by_address: Mapping[str, Iterable[Any]]) -> None:
        for address, keys in keys_by_address.items():
            self._keys[address], self._used_at[address] = dict.fromkeys(keys), self._clock()
        self._located = set(self._keys)

    def update_graph(self, *args: Any, **kwargs: Any) -> None:
        """A task that uses a located result may have ended by the next review. Dask has yet to make it wait."""
        if self._keys:
            asyncio.get_running_loop().call_soon(self.attempt, self._note_use)

    def tick(self) -> None:
        if self._clock() < self._reviewed_at + 1:
            return
        self._reviewed_at = self._clock()
        self._review()
        due = [each for each in self._lookups if time.time() >= each.at + _CHECKED_AT[each.checks]]
        if due and (self._check is None or self._check.done()):
            self._check = asyncio.ensure_future(self._check_or_fail(due))

    async def _who_has(self, proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        holders = await proceed()
        # With no keys it lists every result, and locates none in particular.
        if arguments.get("keys") is None or self._relay.is_turned_off or not self._is_from_user(arguments["comm"]):
            return holders
        for key, addresses in holders.items():
            if len(addresses) > 1:  # libraries take the first address
                addresses.sort(key=partial(self._rank_copy, key))
        self._calls.append((time.time(), list(holders)))
        self._lookups.append(_Lookup(holders, self._clock()))
        if len(self._lookups) > _MOST_LOOKUPS:
            self._settle(self._lookups.popleft())
        return holders

    async def _gather(self, proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        self._calls.append((time.time(), arguments.get("keys") or ()))
        return await proceed()

    def _is_from_user(self, comm: Any) -> bool:
        """Where a host has both, as behind a proxy, a worker's call passes for a client's."""
        host = host_of(comm)
        is_from_worker = host in self.scheduler.host_info and host not in client_hosts(self.scheduler).values()
        return is_from_dask(comm) and not is_from_worker

    def _is_held(self, key: Any) -> bool:
        """Whether the worker still has the result does not matter: the client goes by what it was told."""
        task = self.scheduler.tasks.get(key)
        return bool(task and task.who_has) and any(is_user(client.client_key) for client in task.who_wants or ())

    def _review(self) -> None:
        """Forgets released results. It looks only for the first that is still held, so a review is quick."""
        now, workers = self._clock(), self.scheduler.workers
        for lookup in self._lookups:
            for address, keys in list(lookup.keys.items()):
                while keys and not self._is_held(keys[-1]):
                    keys.pop()
                if not keys or address not in workers:
                    del lookup.keys[address]
        self._lookups = deque(lookup for lookup in self._lookups if lookup.keys)
        oldest = self._lookups[0].at if self._lookups else time.time()
        while self._calls and self._calls[0][0] < oldest - _CLOCK_ERROR:
            self._calls.popleft()

        for address, settled in list(self._keys.items()):
            while settled and not self._is_held(next(reversed(settled))):
                settled.popitem()
            if not settled or address not in workers:
                del self._keys[address], self._used_at[address]
        self._note_use()

        used_since = now - self._relay.longest_hold
        located = {address for address, used_at in self._used_at.items() if used_at > used_since}
        located.update(*(lookup.keys for lookup in self._lookups if lookup.checks and lookup.located_at > used_since))
        if located != self._located:
            self._located = located
            self._on_change()

    def _note_use(self) -> None:
        """One result speaks for each worker's, since a library that has located them uses them all together."""
        for address, keys in self._keys.items():
            if (task := self.scheduler.tasks.get(next(reversed(keys)))) and task.waiters:
                self._used_at[address] = self._clock()

    def _settle(self, lookup: _Lookup) -> None:
        for address, keys in lookup.keys.items():
            self._keys.setdefault(address, {}).update(dict.fromkeys(keys))
            self._used_at[address] = max(self._used_at.get(address, 0), lookup.located_at)

    async def _check_or_fail(self, lookups: Sequence[_Lookup]) -> None:
        try:
            gathers = await self._find_gathers(lookups)
            for lookup in lookups:
                lookup.checks += 1
                if lookup not in gathers and lookup.checks == len(_CHECKED_AT):
                    self._settle(lookup)
            still_open = (each for each in self._lookups if each not in gathers and each.checks < len(_CHECKED_AT))
            self._lookups = deque(still_open)
            self._review()
        except Exception as error:
            self.fail(error)

    async def _find_gathers(self, lookups: Sequence[_Lookup]) -> set[_Lookup]:
        """A gather fetches all of its results, so one key of each lookup tells."""
        samples = {lookup: next(iter(lookup.keys.values()))[-1] for lookup in lookups if lookup.keys}
        keys = list(set(samples.values()))
        tasks = filter(None, map(self.scheduler.tasks.get, keys))
        holders = {worker.address for task in tasks for worker in task.who_has or ()}
        numbers = {key: number for number, key in enumerate(keys)}
        transfers = await asyncio.gather(*(self._transfers_from(address, numbers) for address in holders))

        # By key: +1 at the time of each call for it, and -1 at that of each transfer.
        changes: dict[Any, Counter[float]] = defaultdict(Counter)
        for at, called_for in self._calls:
            for key in numbers.keys() & called_for:
                changes[key][at] += 1
        for number, at in (transfer for of_worker in transfers for transfer in of_worker):
            changes[keys[number]][at] -= 1

        def unmatched_calls(key: Any, since: float) -> int:
            return sum(change for at, change in changes[key].items() if at >= since - _CLOCK_ERROR)

        return {lookup for lookup, key in samples.items() if unmatched_calls(key, lookup.at) <= 0}

    async def _transfers_from(self, address: str, numbers: Mapping[Any, int]) -> Sequence[tuple[int, float]]:
        """Each is a key's number, and the time."""
        answer = run_at(self.scheduler, address, pickled_lambda(_WORKER_QUESTION), numbers)
        try:
            return list(await asyncio.wait_for(answer, _WORKER_TIMEOUT))
        except Exception:  # it has gone, or does not take `run`: keeping a pod in vain is the safe mistake
            return []
