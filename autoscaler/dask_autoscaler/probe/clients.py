"""Tells clients what the autoscaler has to say, and notes when the scheduler is shut down on purpose."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from .contract import LEASE
from .feature import Feature, wrapping

STATUS_KEY = "dask-autoscaler-status"
# The kubelet copies this file into the status of a container that has ended.
TERMINATION_LOG = "/dev/termination-log"
SHUTDOWN_MESSAGE = "dask-autoscaler: a client shut the scheduler down"
IDLE_TIMEOUT_MESSAGE = "dask-autoscaler: the scheduler's own idle timeout shut it down"
# Messages outlast the lease, since they order nothing, and an idle scheduler then needs no call to keep them.
MESSAGES_LAST = 300.0
# A problem is over only once it has been absent for a while: a pod that crashes looks well between crashes, and an
# operator that has just started knows of no problem yet.
_CLEARED_AFTER = 8.0


def is_user(client: str) -> bool:
    """Not a task's own client, which stays for as long as its worker does, nor one that Dask makes up."""
    return not client.startswith("Client-worker-") and client != "fire-and-forget"


def connected_users(scheduler: Any) -> set[str]:
    """When `remove_client` is called, the client's comm is still there."""
    return set(filter(is_user, scheduler.client_comms.keys() & scheduler.clients.keys()))


class _Topic:
    def __init__(self, clients: set[str]) -> None:
        self.since = self.seen_at = time.monotonic()
        self.is_standing, self.cleared = True, ""
        self.there_at_first, self.told = clients, set[str]()


class MessageRelay(Feature):
    """Who has been told what is kept here, so that a restart of the operator repeats nothing."""

    def __init__(self, scheduler: Any, clock: Callable[[], float]) -> None:
        super().__init__(scheduler)
        self.clock, self._heard_at = clock, -math.inf
        # Each group's `scheduler.load.Outlook`. The group that is likeliest to grow for a client comes first.
        self.outlooks: list[Mapping[str, Any]] = []
        # By speaker: a `scheduler.calls.MessageSet`, and when it lapses.
        self._message_sets: dict[str, tuple[Mapping[str, Any], float]] = {}
        self._topics: dict[str, _Topic] = {}
        # By topic, for the lines that a client gets only once.
        self._ever_told: dict[str, set[str]] = {}

    def start(self) -> None:
        self.on_stop.enter_context(wrapping(self, "terminate", _terminate))
        self.on_stop.callback(self.scheduler.task_metadata.pop, STATUS_KEY, None)

    def tell(self, message_sets: Sequence[Mapping[str, Any]], withdrawn: Sequence[str]) -> bool:
        """Returns whether to call again with no change: a line may fall due, or an outlook's lease needs renewing."""
        now, known = time.monotonic(), self._message_sets.items()
        self._message_sets = {speaker: each for speaker, each in known if now < each[1] and speaker not in withdrawn}
        self._message_sets.update({each["speaker"]: (each, now + MESSAGES_LAST) for each in message_sets})
        self.restart(self.scheduler)
        outlooks = filter(None, (each.get("outlook") for each in self._by_group().values()))
        self.outlooks = sorted(outlooks, key=lambda outlook: (not outlook["adapts"], not outlook["is_default"]))
        self._heard_at = self.clock()
        notices = {notice["topic"]: notice for each, _ in self._message_sets.values() for notice in each["notices"]}
        clients = connected_users(self.scheduler)
        for name, topic in list(self._topics.items()):
            if name in notices or topic.is_standing:
                topic.seen_at, topic.is_standing = now, name in notices
            elif now > topic.seen_at + _CLEARED_AFTER:
                self._print(topic.cleared, topic.told & clients)
                del self._topics[name]
        for name, notice in notices.items():
            topic = self._topics.setdefault(name, _Topic(clients))
            topic.cleared = notice["cleared"]
            if time.monotonic() >= topic.since + notice["after"]:
                audience = clients if topic.cleared else clients & topic.there_at_first
                self._print(notice["line"], audience - topic.told - self._ever_told.get(name, set()))
                topic.told = audience
                if notice["once"]:
                    self._ever_told[name] = audience | (self._ever_told.get(name, set()) & clients)
        is_early = (now < self._topics[name].since + notice["after"] for name, notice in notices.items())
        return self.is_pod_starting or any(is_early) or any(topic.cleared for topic in self._topics.values())

    @property
    def is_lease_held(self) -> bool:
        return self.clock() < self._heard_at + LEASE

    @property
    def is_pod_starting(self) -> bool:
        return self.is_lease_held and any(outlook["is_starting"] for outlook in self.outlooks)

    @property
    def longest_hold(self) -> float:
        """`holdForClients`. A group of fixed size has only the default, so any autoscaler's setting comes first."""
        outlooks = [outlook for outlook in self.outlooks if outlook["adapts"]] or self.outlooks
        return float(max((outlook["hold"] for outlook in outlooks), default=0))

    @property
    def is_turned_off(self) -> bool:
        return bool(self.outlooks) and not self.longest_hold

    def advise(self, occasion: str, clients: set[str]) -> bool:
        """Returns whether there was anything to say."""
        line = self.outlooks[0]["advice"].get(occasion, "") if self.outlooks else ""
        self._print(line, clients)
        return bool(line)

    def note_idle_timeout(self) -> None:
        """Call when the scheduler begins to close."""
        timeout, idle_since = self.scheduler.idle_timeout, self.scheduler.idle_since
        if timeout and idle_since and time.time() > idle_since + timeout:
            _write_termination_log(IDLE_TIMEOUT_MESSAGE)

    def restart(self, scheduler: Any) -> None:
        if groups := [each["status"] for each in self._by_group().values()]:
            scheduler.task_metadata[STATUS_KEY] = {"groups": groups}
        else:
            scheduler.task_metadata.pop(STATUS_KEY, None)

    def _by_group(self) -> dict[str, Mapping[str, Any]]:
        """Where `adapt` sizes one of the operator's groups, both speak of it, and `adapt`, which sorts last, wins."""
        message_sets = (self._message_sets[speaker][0] for speaker in sorted(self._message_sets))
        return {each["status"]["name"]: each for each in message_sets if each["status"]}

    def _print(self, line: str, clients: set[str]) -> None:
        """This is what `distributed.print` sends, but to chosen clients."""
        event = time.time(), {"args": (line,), "file": 2, "flush": True}
        for client in clients if line else ():
            self.scheduler.client_send(client, {"op": "event", "topic": "print", "event": event})


async def _terminate(proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
    _write_termination_log(SHUTDOWN_MESSAGE)
    return await proceed()


def _write_termination_log(message: str) -> None:
    """Dask exits with 0 after SIGTERM too, so only this message tells a shutdown from an eviction or a failed probe."""
    with contextlib.suppress(OSError), os.fdopen(os.open(TERMINATION_LOG, os.O_WRONLY), "w") as log:
        log.write(message)
