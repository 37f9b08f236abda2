"""Chooses which results are copied, and to whom.

There is one rule: **a result needs a copy on a worker that stays.** How much is done to keep it depends on how sure we
are that the result's present holder will go, so each worker falls under one row of the table below.

- A *steady* worker is expected to stay, but any worker can die with no notice. Nothing can be copied then, so the copy
  must exist already. That takes memory for as long as the result lives, so only what cannot be computed again gets
  one, and only where there is ample room. This copy is a *backup*. `backups.py` keeps track of them, since they have
  to move as workers come and go.
- A *spot* worker stays for now, but is likely to go in that way. So its costly results get a backup too.
- A *terminating* worker is going, at a time that we cannot change. All its results are copied at once, and each new one
  as it appears. Time may run out, so the order is by `worth`: what cannot be computed again goes first. Recipients are
  not filled until they pause, because the drain that follows can wait for a new pod. A spot node leaves no time for
  that, so there the rest goes to whoever can spill it.
- A *draining* worker goes when the autoscaler is ready. The autoscaler has already checked that its results fit, and
  names the recipients. They take all, and spill if they must.

Dask's own `retire_workers` sends results to the emptiest worker of all, even one that is hung or about to leave too.
Here a recipient must be sending heartbeats, and is chosen anew for each batch, so one that has just joined is used.

Copying needs no cordon, so it disturbs neither tasks nor shuffles. The replicator never drops the original either:
Dask's memory manager does, and is told which holders are `doubtful`, so that it drops theirs and keeps the new copy.

This module has no I/O. It sees Dask through `Cluster`, which `transfers.py` implements, and so does the simulation.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, Protocol

from .contract import LEASE


class Results(IntEnum):
    """Which of a worker's results are meant. Each level includes those before it."""

    NONE = 0
    # Scattered data, and results of scattered data that has been released.
    IRREPLACEABLE = 1
    # Those that took long to compute for their size.
    PRECIOUS = 2
    ALL = 3


class Rule(NamedTuple):
    """One row of the table."""

    name: str
    # Whether a copy on such a worker counts, and so whether the worker may be given copies.
    stays: bool
    # Which of its own results need a copy elsewhere, and up to what share of its memory limit a recipient takes them.
    copies: Results
    fills_to: float


STEADY = Rule("steady", stays=True, copies=Results.IRREPLACEABLE, fills_to=0.5)
SPOT = Rule("spot", stays=True, copies=Results.PRECIOUS, fills_to=0.5)
# Dask pauses a worker at 0.8. One that spills stays below 0.75, and so goes on taking results.
TERMINATING = Rule("terminating", stays=False, copies=Results.ALL, fills_to=0.75)
DRAINING = Rule("draining", stays=False, copies=Results.ALL, fills_to=math.inf)
# The autoscaler has not said what this worker is. It may be a spot worker, and even in the same pod as another.
UNLISTED = Rule("unlisted", stays=True, copies=Results.NONE, fills_to=0.5)

RUNNING, PAUSED, GONE = "running", "paused", "gone"
BATCH_KEYS, BATCH_BYTES = 1000, 100_000_000
# How long to wait for one batch to arrive before sending the next.
BATCH_WAIT = 10.0
# How long paused recipients get to spill and resume.
_RESUME_WAIT = 3.0
# How long a drain waits while no recipient sends heartbeats. By then the autoscaler sees that, and chooses others.
_HEARTBEAT_WAIT = 20.0


class Cluster(Protocol):
    """What the replicator needs from Dask. Beyond this it reads only a worker's `address` and a task's `nbytes`."""

    def workers(self) -> Mapping[str, Any]: ...

    def status(self, worker: Any) -> str:
        """The name of Dask's status, or `GONE`."""

    def is_responsive(self, worker: Any) -> bool: ...

    def memory_limit(self, worker: Any) -> int: ...

    def used_bytes(self, worker: Any) -> int:
        """The memory of its process."""

    def held_bytes(self, worker: Any) -> int:
        """The size of its results, spilled or not."""

    def results(self, worker: Any) -> Collection[Any]: ...

    def holders(self, task: Any) -> Collection[Any]: ...

    def is_actor(self, task: Any) -> bool: ...

    def seconds_to_recompute(self, task: Any, measured: float | None = None) -> float:
        """Infinite if it could not be computed again. `measured` is its own duration, where that is known."""

    def may_take(self, worker: Any, task: Any) -> bool:
        """False if the result is known not to travel to this worker."""

    def most_bytes_at_once(self, source: Any) -> float: ...

    def request(self, tasks: Iterable[Any], source: Any, recipient: Any) -> None:
        """Has the recipient fetch the results, in this order. One that is on its way is not asked for again."""

    def is_under_way(self, task: Any, source: Any, recipient: Any) -> bool: ...

    def drop(self, task: Any, holder: Any) -> None:
        """Removes one copy, unless its holder needs it for a task of its own."""

    def doubtful(self) -> set[str]:
        """Spare copies are dropped first from the addresses that are added to this set."""

    async def wait_until(self, seconds: float, has_happened: Callable[[], bool]) -> bool: ...

    async def pace(self, source: Any, batch: Sequence[Any]) -> None:
        """The pause between two batches."""


class Listing(NamedTuple):
    """What the autoscaler has said of a worker that stays."""

    rule: Rule
    pod: str = ""
    node: str = ""
    # Which of its results get a backup: those that its row says, unless its group has turned backups off.
    copies: Results = Results.NONE


_UNLISTED = Listing(UNLISTED)


class Replicator:
    """Knows each worker's row, and copies the results of those that do not stay."""

    def __init__(self, cluster: Cluster, clock: Callable[[], float]) -> None:
        self.cluster, self.clock = cluster, clock
        # By address. Each entry has the time at which it lapses.
        self._listings: dict[str, tuple[Listing, float]] = {}
        self._terminating_until: dict[str, float] = {}
        self._draining_until: dict[str, float] = {}
        self._copied_from: dict[str, weakref.WeakSet[Any]] = defaultdict(weakref.WeakSet)
        # By recipient: the bytes that are on their way to it.
        self._incoming: Counter[Any] = Counter()

    def list_workers(self, sites: Mapping[str, Sequence[Any]]) -> list[Any]:
        """Takes a `scheduler.calls.Site` by address. Returns the workers whose results need backups from now on."""
        workers, until, newly_exposed = self.cluster.workers(), self.clock() + LEASE, []
        for address in filter(workers.__contains__, sites):
            pod, node, is_preemptible, has_backups = sites[address]
            rule = SPOT if is_preemptible else STEADY
            listing = Listing(rule, pod, node, rule.copies if has_backups else Results.NONE)
            if listing.copies > self.listing(workers[address]).copies:
                newly_exposed.append(workers[address])
            self._listings[address] = listing, until
        return newly_exposed

    def mark_terminating(self, worker: Any) -> None:
        self._terminating_until[worker.address] = self.clock() + LEASE

    def mark_draining(self, workers: Iterable[Any], seconds: float) -> None:
        """For the time before a cordon. From then on the worker's status says so."""
        self._draining_until.update({each.address: self.clock() + seconds for each in workers})

    def expire(self) -> None:
        now = self.clock()
        self._listings = {address: each for address, each in self._listings.items() if now < each[1]}
        self._terminating_until = {each: until for each, until in self._terminating_until.items() if now < until}
        self._draining_until = {each: until for each, until in self._draining_until.items() if now < until}

    def forget(self, address: str) -> int:
        """For a worker that has left. Returns how many of its results outlived it because they had been copied."""
        for marks in (self._listings, self._terminating_until, self._draining_until):
            marks.pop(address, None)
        return sum(bool(self.cluster.holders(task)) for task in self._copied_from.pop(address, ()))

    def listing(self, worker: Any) -> Listing:
        listed = self._listings.get(worker.address)
        return listed[0] if listed else _UNLISTED

    def rule_for(self, worker: Any) -> Rule:
        if worker.address in self._terminating_until:
            return TERMINATING
        if worker.address in self._draining_until or self.cluster.status(worker) not in (RUNNING, PAUSED):
            return DRAINING
        return self.listing(worker).rule

    def stays(self, worker: Any) -> bool:
        return self.rule_for(worker).stays

    def is_steady(self, worker: Any) -> bool:
        return self.listing(worker).rule is STEADY

    def recipients(self) -> list[Any]:
        """The workers that stay, and can take a copy now."""
        running = filter(self._is_running, self.cluster.workers().values())
        return [each for each in running if self.stays(each) and self.cluster.is_responsive(each)]

    def worth(self, task: Any, measured: float | None = None) -> float:
        """The seconds of work in each byte of a result."""
        return float(self.cluster.seconds_to_recompute(task, measured) / max(task.nbytes, 1))

    def note_copies(self, source: Any, tasks: Iterable[Any]) -> None:
        self._copied_from[source.address].update(tasks)

    async def evacuate(self, source: Any) -> None:
        """One pass over a terminating worker's results. It goes on running tasks, so call this again and again."""
        self.cluster.doubtful().add(source.address)
        at_risk = await self._copy([source], TERMINATING, self.recipients, self.stays)
        if self.listing(source).rule is SPOT and any(self._is_at_risk(self.stays, task) for task in at_risk):
            staying = [address for address, each in self.cluster.workers().items() if self.stays(each)]
            await self.drain([source.address], staying, [], heartbeat_wait=0)

    async def drain(
        self,
        sources: Sequence[str],
        recipients: Sequence[str],
        silent: Sequence[str],
        heartbeat_wait: float = _HEARTBEAT_WAIT,
    ) -> None:
        """Copies to `recipients` whatever only `sources`, `silent` workers and others that do not stay hold."""
        doubtful, named = {*sources, *silent}, set(recipients)
        self.cluster.doubtful().update(doubtful)
        self.cluster.doubtful().difference_update(named)

        def present(addresses: Sequence[str]) -> list[Any]:
            workers = self.cluster.workers()
            return [workers[each] for each in addresses if each in workers]

        def is_safe_on(worker: Any) -> bool:
            is_usable = worker.address in named or (self._is_running(worker) and self.stays(worker))
            return is_usable and worker.address not in doubtful

        await self._copy(present(sources), DRAINING, partial(present, recipients), is_safe_on, heartbeat_wait)

    async def _copy(
        self,
        sources: Sequence[Any],
        rule: Rule,
        recipients: Callable[[], list[Any]],
        is_safe_on: Callable[[Any], bool],
        heartbeat_wait: float = 0,
    ) -> list[Any]:
        """Offers each result that is at risk to a recipient, the most precious first. Returns those results."""
        cluster, is_at_risk = self.cluster, partial(self._is_at_risk, is_safe_on)
        found: list[Any] = []

        def any_runs() -> bool:
            return any(map(self._is_running, recipients()))

        def any_answers() -> bool:
            return any(map(cluster.is_responsive, present := recipients())) or not present

        stays_paused = False
        for source in sources:
            # The end of this list goes first.
            remaining = sorted(filter(is_at_risk, cluster.results(source)), key=self.worth)
            found += remaining
            while remaining and cluster.status(source) != GONE:
                if not stays_paused and recipients() and any(map(is_at_risk, remaining[-BATCH_KEYS:])):
                    stays_paused = not await cluster.wait_until(_RESUME_WAIT, any_runs)
                await cluster.wait_until(heartbeat_wait, any_answers)
                if not (candidates := list(filter(cluster.is_responsive, recipients()))):
                    return found
                if takers := self._takers_of_next(remaining, candidates):
                    recipient, batch = self._choose_batch(remaining, source, takers, rule, is_at_risk)
                    stays_paused = stays_paused and not self._is_running(recipient)
                    remaining += await self._send(batch, source, recipient, is_at_risk)
        return found

    def _takers_of_next(self, remaining: list[Any], candidates: Sequence[Any]) -> list[Any]:
        """The candidates that can take the last task of the list. Tasks that none can take are removed from its end."""
        while remaining:
            if takers := [each for each in candidates if self.cluster.may_take(each, remaining[-1])]:
                return takers
            remaining.pop()
        return []

    def _choose_batch(
        self, remaining: list[Any], source: Any, takers: Sequence[Any], rule: Rule, is_at_risk: Callable[[Any], bool]
    ) -> tuple[Any, list[Any]]:
        """The best of the takers, and the results that it gets next. Those are taken from `remaining`."""
        cluster, doubtful = self.cluster, self.cluster.doubtful()
        most_bytes = cluster.most_bytes_at_once(source)

        def headroom(worker: Any) -> float:
            return rule.fills_to * cluster.memory_limit(worker) - cluster.used_bytes(worker) - self._incoming[worker]

        def preference(worker: Any) -> tuple[float, ...]:
            room = headroom(worker)
            has_room = room >= max(most_bytes, remaining[-1].nbytes)
            is_lasting = self.stays(worker) and worker.address not in doubtful
            # With no limit on filling, preferring steady workers would pile everything on them.
            is_steady_with_room = has_room and room < math.inf and self.is_steady(worker)
            emptiness = room if room < math.inf else -cluster.held_bytes(worker)
            return self._is_running(worker), has_room, is_lasting, is_steady_with_room, emptiness

        recipient = max(takers, key=preference)
        can_travel = partial(cluster.may_take, recipient)
        return recipient, next_batch(remaining, is_at_risk, most_bytes, headroom(recipient), can_travel)

    async def _send(
        self, batch: list[Any], source: Any, recipient: Any, is_at_risk: Callable[[Any], bool]
    ) -> list[Any]:
        """Has the recipient fetch the batch. Returns the tasks that need another recipient."""
        cluster, status_before = self.cluster, self.cluster.status(recipient)

        def has_failed() -> bool:
            return cluster.status(recipient) not in (status_before, RUNNING) or not cluster.is_responsive(recipient)

        def is_awaited(task: Any) -> bool:
            return is_at_risk(task) and cluster.is_under_way(task, source, recipient)

        if batch:
            if self.rule_for(source) is TERMINATING:
                self.note_copies(source, batch)
            incoming = Counter({recipient: sum(task.nbytes for task in batch)})
            self._incoming += incoming
            try:
                cluster.request(batch, source, recipient)
                await cluster.wait_until(BATCH_WAIT, lambda: has_failed() or not any(map(is_awaited, batch)))
            finally:
                self._incoming -= incoming
        await cluster.pace(source, batch)
        needs_another = batch if has_failed() else [task for task in batch if not cluster.may_take(recipient, task)]
        return needs_another[::-1]

    def _is_at_risk(self, is_safe_on: Callable[[Any], bool], task: Any) -> bool:
        holders = self.cluster.holders(task)
        return bool(holders) and not any(map(is_safe_on, holders)) and not self.cluster.is_actor(task)

    def _is_running(self, worker: Any) -> bool:
        return self.cluster.status(worker) == RUNNING


def next_batch(
    remaining: list[Any],
    is_at_risk: Callable[[Any], bool],
    most_bytes: float,
    headroom: float = math.inf,
    can_travel: Callable[[Any], bool] = lambda task: True,
) -> list[Any]:
    """Takes tasks from the end of the list, as far as the first that cannot travel to this batch's recipient.

    One that would not fit in the recipient's `headroom` is passed over.
    """
    batch: list[Any] = []
    size = 0
    for _ in range(min(BATCH_KEYS, len(remaining))):
        if not can_travel(remaining[-1]) or (batch and size + remaining[-1].nbytes > most_bytes):
            break
        if is_at_risk(task := remaining.pop()) and size + task.nbytes <= headroom:
            batch.append(task)
            size += task.nbytes
    return batch
