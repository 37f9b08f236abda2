"""Runs in a worker's container as its preStop hook, and returns once the worker may be stopped.

While the operator drains the worker, this script only waits. Otherwise it drains the worker itself: the operator may
be down, and the kubelet sometimes stops a container without deleting its pod. The script is passed as text, so it can
use only Python 3.9 and the dependencies of `distributed`. It imports little, since memory may be nearly full.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import socket
import ssl
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack

from dask_autoscaler.scheduler.probing import RECIPIENT_SOURCE  # `prestop.py` puts the text in place of this line

# Scheduler metadata: a value for each worker that the operator is draining, which changes while the operator is alive.
DRAINS_KEY = "dask-autoscaler-drains"
# As in the probe's `copying.py`.
LEAVING_TOPIC, EVACUATIONS_KEY = "dask-autoscaler-leaving", "dask-autoscaler-evacuations"
# A large cluster is polled less often, so that many hooks at once do not block its scheduler.
POLL_INTERVAL, WORKERS_POLLED_PER_SECOND, WORKERS_DESCRIBED_PER_SECOND = 0.5, 200, 60
# Seconds that the operator has to set that value, and then to renew it.
FIRST_CLAIM, NEXT_CLAIM = 2, 5
# Without the operator: seconds to wait for the worker's next heartbeat, and for another worker to take its results.
HEARTBEAT_TIMEOUT, RECIPIENT_TIMEOUT = 15, 30
# Seconds that Dask gets to exit after SIGTERM. It does not exit while a task is running.
EXIT_TIMEOUT = 25
CONNECT_TIMEOUT, REPLY_TIMEOUT = 2, 60
# Without the probe: the size of a batch of results, and how many workers are offered one that cannot be loaded.
BATCH_BYTES, BATCH_KEYS, RECIPIENTS_TRIED = 50_000_000, 1000, 3
FETCH = f"(lambda scope: exec({RECIPIENT_SOURCE!r}, scope) or scope['fetch_copies_or_raise'])({{}})"
CORDON = "lambda dask_worker: setattr(dask_worker, 'status', type(dask_worker.status).closing_gracefully)"


def is_connected(ports: list[int]) -> bool:
    """Whether this pod has a connection to the scheduler."""
    tables = (Path(each) for each in ("/proc/net/tcp", "/proc/net/tcp6"))
    return any(f":{port:04X} 01 " in table.read_text() for table in tables if table.exists() for port in ports)


def connect(address: str, ports: list[int]) -> socket.socket:
    """Retries a timeout only while the worker is still connected: a deleted Service's address drops all packets."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    while True:
        try:
            return socket.create_connection((host.strip("[]"), int(port)), timeout=CONNECT_TIMEOUT)
        except socket.timeout:
            if not is_connected(ports):
                raise


class Evaluated:
    """Unpickles to the value of an expression, whatever the worker's version of Python."""

    def __init__(self, expression: str) -> None:
        self.expression = expression

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (self.expression,)


class SchedulerConnection:
    """Speaks Dask's wire format without importing `distributed`."""

    def __init__(self, address: str, ports: list[int], tls_files: list[str]) -> None:
        self.socket = connect(address, ports)
        self.socket.settimeout(REPLY_TIMEOUT)
        if address.startswith("tls"):
            import dask.config

            names = ("ca-file", "worker.cert", "worker.key")
            files = [dask.config.get(f"distributed.comm.tls.{name}", None) for name in names]
            authority, *identity = (flag or setting for flag, setting in zip(tls_files, files))
            context = ssl.create_default_context(cafile=authority)
            context.check_hostname, context.verify_flags = False, ssl.VERIFY_DEFAULT
            context.load_cert_chain(*identity)
            self.socket = context.wrap_socket(self.socket)
        self.replies = self.socket.makefile("rb")
        self.exchange({"compression": None, "python": sys.version_info[:3], "pickle-protocol": 4})

    def call(self, op: str, **arguments: object) -> Any:
        return self.exchange({"op": op, "reply": True, **arguments})

    def run_on(self, worker: str, function: str, *arguments: object) -> str | None:
        """As `Client.run`. Returns the function's error, which is empty if it had none, or None if it did not run."""
        message = {"op": "run", "function": pickle.dumps(Evaluated(function), 4), "args": pickle.dumps(arguments, 4)}
        reply = self.call("broadcast", msg=message, workers=[worker]).get(worker)
        return str(reply.get("exception_text", "")) if reply else None

    def exchange(self, message: object) -> Any:
        frame = msgpack.packb(message)
        self.socket.sendall(struct.pack("<QQQ", 16 + len(frame), 1, len(frame)) + frame)
        _, frames = struct.unpack("<QQ", self.replies.read(16))
        parts = [self.replies.read(size) for size in struct.unpack(f"<{frames}Q", self.replies.read(8 * frames))]
        return msgpack.unpackb(parts[0], strict_map_key=False, use_list=False)


class LeavingPod:
    """This pod's workers, as the scheduler lists them. Only `identity` is costly for a scheduler with many workers."""

    def __init__(self, scheduler: SchedulerConnection, own_ip: str, own_name: str) -> None:
        """`own_name` is for a pod with no IP of its own. Others go by IP, since a replacement reuses the name."""
        self.scheduler, self.own_ip, self.own_name = scheduler, own_ip, own_name
        self.is_own: dict[str, bool] = {}
        self.workers: list[str] = []
        self.cluster_size = 0

    @property
    def pause(self) -> float:
        return min(max(POLL_INTERVAL, self.cluster_size / WORKERS_POLLED_PER_SECOND), NEXT_CLAIM)

    def announce(self) -> None:
        """The probe then copies the results of this pod's workers away, and for a while lets no other of them join."""
        news = {"pod": self.own_name or self.own_ip, "workers": self.workers, "seconds": 4 * self.pause}
        self.scheduler.call("log_event", topic=LEAVING_TOPIC, msg=news)

    def find_workers(self) -> list[str]:
        addresses = self.scheduler.call("ncores")
        if unknown := addresses.keys() - self.is_own.keys():
            described = self.scheduler.call("identity")["workers"] if self.own_name else {}
            self.is_own.update({each: self.has(each, str(described.get(each, {}).get("name"))) for each in unknown})
        self.workers, self.cluster_size = [each for each in addresses if self.is_own[each]], len(addresses)
        self.announce()
        return self.workers

    def has(self, address: str, name: str) -> bool:
        if self.own_name:
            return self.own_name in (name, name.rpartition("-")[0])
        host = address.rpartition("://")[2].rpartition(":")[0].strip("[]")
        if host == self.own_ip or host.startswith("127."):
            return host == self.own_ip
        with contextlib.suppress(OSError), socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as test:
            test.bind((host, 0))  # succeeds if the address is on a second network of this pod
            return True
        return False


class OwnDrain:
    """Drains the pod's workers while no operator does."""

    def __init__(self, pod: LeavingPod, seconds: float) -> None:
        self.pod, self.call = pod, pod.scheduler.call
        self.heard_at = self.progress_at = self.due = time.monotonic()
        self.deadline, self.last_heartbeat, self.idle_heartbeats = self.due + seconds, 0, 0
        self.was_refused = False

    def step(self, now: float) -> bool:
        """Returns False when there is no more to hope for."""
        if now < self.due:
            return True
        # False while the probe makes its first copies, and None if there is no probe.
        evacuated = self.call("get_metadata", keys=[EVACUATIONS_KEY, self.pod.workers[0]], default=None)
        if evacuated is False:
            self.heard_at = self.progress_at = now if now < self.deadline else self.progress_at
            return now < self.progress_at + RECIPIENT_TIMEOUT
        self.due = now + self.pod.cluster_size / WORKERS_DESCRIBED_PER_SECOND
        workers = self.call("identity")["workers"]
        own = {each: workers[each] for each in self.pod.workers if each in workers}
        counts = [each["metrics"].get("task_counts", {}) for each in own.values()]
        busy = any(each.get("executing") or each.get("long-running") for each in counts)
        cordoned = all(each["status"] == "closing_gracefully" for each in own.values())
        heartbeat, before = min((each["last_seen"] for each in own.values()), default=0), self.last_heartbeat
        if heartbeat != before:
            self.last_heartbeat, self.heard_at = heartbeat, now
            self.idle_heartbeats = self.idle_heartbeats + 1 if cordoned and not busy else 0
        if busy and cordoned and now < self.deadline:
            self.progress_at = now
        if now > min(self.heard_at + HEARTBEAT_TIMEOUT, self.progress_at + RECIPIENT_TIMEOUT):
            return False
        # A call about a worker that is hung would never return, so each waits for a new heartbeat.
        if not own or before in (0, heartbeat):
            return True
        # Dask's own copying hangs on a result that cannot travel, unless the probe is there to refuse the retirement.
        error = self.copy_results(workers) if evacuated is None or self.was_refused else ""
        if error and now < self.deadline and (busy or not (cordoned or self.may_cordon())):
            self.progress_at = now
        elif error:
            self.abandon(workers, error)
            return False
        # One idle heartbeat is not enough: the first after a cordon may have been sent before it.
        elif self.idle_heartbeats > 2 or now > self.deadline:
            self.retire(list(own), close_workers=True, remove=True)
        elif not cordoned and self.may_cordon():
            self.retire(list(own), close_workers=False, remove=False)
        elif not cordoned:
            self.progress_at = now
        return True

    def may_cordon(self) -> bool:
        """A cordon would stall a worker's shuffle or seceded task."""
        return set(self.pod.workers) <= set(self.call("workers_to_close", n=self.pod.cluster_size))

    def retire(self, own: list[str], **options: bool) -> None:
        self.was_refused = not set(own) <= set(self.call("retire_workers", workers=own, **options))

    def abandon(self, workers: dict[str, Any], error: str) -> None:
        """Dask's memory manager drops spare copies from a cordoned worker first, so these last copies stay."""
        for address in self.pod.workers:
            self.pod.scheduler.run_on(address, CORDON)
        self.copy_results(workers)
        line = f"dask-autoscaler: a worker's pod is being stopped, and a result cannot be copied from it: {error}"
        self.call("log_event", topic="print", msg={"args": [line], "file": 2})

    def copy_results(self, workers: dict[str, Any]) -> str:
        """Copies what only this pod holds, each batch to the emptiest worker. Returns why a result could not travel.

        Dask's memory manager may drop these copies, so they are made again at each step.
        """
        heard_since = max(each["last_seen"] for each in workers.values()) - HEARTBEAT_TIMEOUT
        used_bytes = {
            address: each["metrics"].get("memory", 0)
            for address, each in workers.items()
            if address not in self.pod.workers and each["status"] == "running" and each["last_seen"] > heard_since
        }
        error = ""
        for source, keys, size in self.batches(set(used_bytes)) if used_bytes else ():
            for recipient in sorted(used_bytes, key=used_bytes.__getitem__)[:RECIPIENTS_TRIED]:
                used_bytes[recipient] += size
                failure = self.pod.scheduler.run_on(recipient, FETCH, source, keys)
                if failure is None:  # `run` or `broadcast` is blocked
                    self.call("replicate", keys=keys, n=1, workers=[recipient], delete=False)
                if not (failure and failure.startswith("PickleError")):
                    break
            else:
                error = "".join(filter(str.isprintable, str(failure)))
        return error

    def batches(self, recipients: set[str]) -> Iterator[tuple[str, list[Any], int]]:
        """(source, keys, bytes) for the results that none of the recipients holds."""
        for source, held in self.call("has_what", workers=self.pod.workers).items():
            holders = self.call("who_has", keys=held)
            at_risk = [key for key in held if holders.get(key) and recipients.isdisjoint(holders[key])]
            sizes = self.call("nbytes", keys=at_risk, summary=False)
            while at_risk:
                keys, size = list[Any](), 0
                while at_risk and size < BATCH_BYTES and len(keys) < BATCH_KEYS:
                    keys.append(at_risk.pop())
                    size += sizes.get(keys[-1], 0)
                yield source, keys, size


def hand_over(pod: LeavingPod, seconds: float) -> None:
    drain, claim, claimed_until = OwnDrain(pod, seconds), None, time.monotonic() + FIRST_CLAIM
    pod.announce()  # so that a worker which is not found below can no longer join
    while pod.find_workers():
        now = time.monotonic()
        if (latest := pod.scheduler.call("get_metadata", keys=[DRAINS_KEY, pod.workers[0]], default=None)) != claim:
            claim, claimed_until = latest, now + NEXT_CLAIM
            drain.heard_at = drain.progress_at = now
        if now > claimed_until and not drain.step(now):
            return
        time.sleep(pod.pause)


def end_container_soon(pod: LeavingPod | None) -> None:
    """Forks a process that stops the container if Dask ignores SIGTERM. SIGINT is first: PID 1 ignores our SIGKILL."""
    if os.fork():
        return
    os.closerange(0, 3)
    deadline = time.monotonic() + EXIT_TIMEOUT
    with contextlib.suppress(OSError, struct.error):
        if pod:
            pod.scheduler.socket.settimeout(EXIT_TIMEOUT)
        while pod and time.monotonic() < deadline:
            pod.announce()
            time.sleep(pod.pause)
    time.sleep(max(deadline - time.monotonic(), 0))
    # Signal only processes with these same variables, since the pod may share the node's PID namespace.
    names = ("HOSTNAME", "HOME", "DASK_WORKER_NAME")
    own = [f"{name}={os.environ[name]}".encode() for name in names if name in os.environ]
    for number in (signal.SIGINT, signal.SIGINT, signal.SIGINT, signal.SIGKILL):
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                variables = (process / "environ").read_bytes().split(b"\0")
                same = (process / "root").samefile("/") and len(own) > 1 and all(each in variables for each in own)
                if same and int(process.name) != os.getpid():
                    os.kill(int(process.name), number)
        time.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    this_pod = None
    try:
        scheduler = SchedulerConnection(os.environ["DASK_SCHEDULER_ADDRESS"], settings["ports"], settings["tls"])
        this_pod = LeavingPod(scheduler, scheduler.socket.getsockname()[0], settings["name"])
        hand_over(this_pod, settings["seconds"])
    except (OSError, struct.error):
        # If the worker is still connected, only new connections fail. Exit with an error, so that the shell waits.
        if is_connected(settings["ports"]):
            raise
    end_container_soon(this_pod)
