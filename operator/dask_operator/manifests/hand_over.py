"""Runs in a worker's container as its preStop hook, and returns once the worker may be stopped.

While the operator drains the worker, this only waits. Otherwise it drains the worker itself: the operator may be down,
and the kubelet also stops containers without telling anyone. It is sent as text, so it may use only what Python 3.9 and
`distributed` bring; and it imports little of that, since the container may be near its memory limit.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import ssl
import struct
import sys
import time
from pathlib import Path
from typing import Any

import msgpack

DRAINS_KEY = "dask-autoscaler-drains"
# How long the operator has to take the drain on, and then to show each time that it still has it.
FIRST_CLAIM, NEXT_CLAIM = 2, 5
# With no operator: how long to wait for the worker's next heartbeat, and for somebody to take its results.
SILENCE, NO_RECIPIENT = 15, 30
# How long Dask gets to exit after SIGTERM, which it does not do while a task runs.
EXIT = 25
# How long to wait for a connection before checking that the worker still has one; and for a reply.
CONNECT, REPLY = 2, 60


def is_connected(ports: list[int]) -> bool:
    """Whether this pod has a connection to the scheduler."""
    tables = (Path(each) for each in ("/proc/net/tcp", "/proc/net/tcp6"))
    return any(f":{port:04X} 01 " in table.read_text() for table in tables if table.exists() for port in ports)


def connect(address: str, ports: list[int]) -> socket.socket:
    """Nothing answers at the address of a Service that has been deleted, not even to refuse."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    while True:
        try:
            return socket.create_connection((host.strip("[]"), int(port)), timeout=CONNECT)
        except socket.timeout:
            if not is_connected(ports):
                raise


class Scheduler:
    """One connection, in Dask's wire format."""

    def __init__(self, address: str, ports: list[int], tls_files: list[str]) -> None:
        self.socket = connect(address, ports)
        self.socket.settimeout(REPLY)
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

    def exchange(self, message: object) -> Any:
        frame = msgpack.packb(message)
        self.socket.sendall(struct.pack("<QQQ", 16 + len(frame), 1, len(frame)) + frame)
        _, frames = struct.unpack("<QQ", self.replies.read(16))
        parts = [self.replies.read(size) for size in struct.unpack(f"<{frames}Q", self.replies.read(8 * frames))]
        return msgpack.unpackb(parts[0], strict_map_key=False, use_list=False)


def is_ours(address: str, name: object, own_name: str, own_ip: str) -> bool:
    """`own_name` is given only where the pod has no address of its own. Its replacement has the same name."""
    if own_name:
        return own_name in (str(name), str(name).rpartition("-")[0])
    host = address.rpartition("://")[2].rpartition(":")[0].strip("[]")
    if host == own_ip or host.startswith("127."):
        return host == own_ip
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
        trial.bind((host, 0))  # the pod may have a second network
        return True
    return False


def hand_over(scheduler: Scheduler, own_name: str, seconds: float) -> None:
    workers, own_ip = scheduler.call("identity")["workers"], scheduler.socket.getsockname()[0]
    ours = [each for each in workers if is_ours(each, workers[each]["name"], own_name, own_ip)]
    began = heard_at = useful_at = time.monotonic()
    claim, claimed_until, beats, quiet = None, began + FIRST_CLAIM, None, 0
    while ours := [each for each in ours if each in workers]:
        now, own = time.monotonic(), [workers[each] for each in ours]
        if (latest := scheduler.call("get_metadata", keys=[DRAINS_KEY, ours[0]], default=None)) != claim:
            claim, claimed_until, useful_at = latest, now + NEXT_CLAIM, now
        counts = [each["metrics"].get("task_counts", {}) for each in own]
        busy = any(each.get("executing") or each.get("long-running") for each in counts)
        cordoned = all(each["status"] == "closing_gracefully" for each in own)
        if (latest := min(each["last_seen"] for each in own)) != beats:
            # The first heartbeat after a cordon may have been written before it.
            beats, heard_at, quiet = latest, now, quiet + 1 if cordoned and not busy else 0
        if busy and cordoned and now < began + seconds:
            useful_at = now
        if now > claimed_until and (now > heard_at + SILENCE or now > useful_at + NO_RECIPIENT):
            return
        if now > claimed_until and now == heard_at:
            if quiet > 2 or now > began + seconds:
                scheduler.call("retire_workers", workers=ours, close_workers=True, remove=True)
            elif not cordoned and set(ours) <= set(scheduler.call("workers_to_close", n=len(workers))):
                scheduler.call("retire_workers", workers=ours, close_workers=False, remove=False)
            elif not cordoned:
                useful_at = now  # a cordon would stall the shuffle that it takes part in
        time.sleep(0.5)
        workers = scheduler.call("identity")["workers"]


def end_container_soon() -> None:
    """From a process that outlasts the hook. From inside, SIGINT reaches the first process, and SIGKILL does not."""
    if os.fork():
        return
    os.closerange(0, 3)
    time.sleep(EXIT)
    # All three, so as to touch nothing else where the pod shares its node's processes.
    own = [
        f"{name}={os.environ[name]}".encode() for name in ("HOSTNAME", "HOME", "DASK_WORKER_NAME") if name in os.environ
    ]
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
    try:
        scheduler = Scheduler(os.environ["DASK_SCHEDULER_ADDRESS"], settings["ports"], settings["tls"])
        hand_over(scheduler, settings["name"], settings["seconds"])
    except (OSError, struct.error):
        # The scheduler is gone, or only out of reach of a new connection.
        if is_connected(settings["ports"]):
            raise
    end_container_soon()
