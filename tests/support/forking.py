"""Starts `dask` and `dask-autoscaler` from fork servers, which the whole test run shares.

Each takes about a second of CPU to import its modules, and the tests start them several hundred times.
"""

import errno
import functools
import hashlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from dask_sandbox import processes
from harness.program import COMMAND

SERVERS_VARIABLE = "FORK_SERVERS"
# A module that reads a setting as it is imported would keep the server's value, so `distributed.http.scheduler` is
# not among these.
DASK_MODULES = (
    "dask.__main__",
    "distributed.cli.dask_scheduler",
    "distributed.cli.dask_spec",
    "distributed.cli.dask_ssh",
    "distributed.cli.dask_worker",
    "distributed.http.health",
    "distributed.http.statics",
    "distributed.http.worker.prometheus",
    "distributed.shuffle",
    "multiprocessing.popen_spawn_posix",
    "multiprocessing.resource_tracker",
    "prometheus_client",
)
OUR_MODULES = (
    "dask_operator.cli",
    "dask_operator.manager",
    # What those import only when they run.
    "anyio._backends._asyncio",
    "httpcore",
    "httpx_ws",
    "kr8s.asyncio",
    "uvloop",
)


def spawn(command, log, env, errors=None):
    """Like `dask_sandbox.processes.spawn`, which starts any command but those two."""
    match command:
        case ["dask", *arguments]:
            return fork([Path(sys.executable).with_name("dask"), *arguments], DASK_MODULES, log, env, errors)
        case [program, *_] if program == COMMAND:
            return fork(command, OUR_MODULES, log, env, errors)
    return processes.spawn(command, log, env, errors)


def fork(argv, modules, log, env, errors=None):
    """Run the Python script `argv[0]` in a process that has `modules` imported."""
    request = json.dumps({"argv": list(map(str, argv)), "env": dict(env), "directory": str(log.parent)})
    server = _server_for(modules, env.get("PYTHONPATH", ""))
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs, log.open("ab") as stdout, (errors or log).open("ab") as stderr:
        socket.send_fds(server, [request.encode()], [each.fileno() for each in (theirs, stdout, stderr)])
    return ForkedProcess(argv, ours)


@contextmanager
def shared_servers():
    """While this is entered, this process and all that it starts use the same servers. They exit when it does."""
    with tempfile.TemporaryDirectory(prefix="fork-servers-") as directory:
        os.environ[SERVERS_VARIABLE] = f"{os.getpid()}:{directory}"
        yield


@functools.cache
def _server_for(modules, python_path):
    """A socket that is connected to the server. The first process to bind the server's address starts it."""
    owner, _, directory = os.environ[SERVERS_VARIABLE].partition(":")
    address = f"{directory}/{hashlib.sha256(repr((modules, python_path)).encode()).hexdigest()[:16]}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
        try:
            requests.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            # -P keeps this directory off sys.path, where its modules could hide others.
            command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), owner, *modules]
            env = {"PYTHONPATH": python_path, "OPENBLAS_NUM_THREADS": "1"}  # threads do not survive a fork
            as_stdin = (os.POSIX_SPAWN_DUP2, requests.fileno(), 0)
            os.posix_spawn(sys.executable, command, env, file_actions=[as_stdin], setsid=True)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    connection.connect(address)
    return connection


class ForkedProcess:
    """The part of `subprocess.Popen` that we use.

    The socket brings the process's ID, and later its exit code. Closing it kills the process, so keep this object.
    """

    def __init__(self, command, reports):
        self._command, self._reports = command, reports
        self.pid, self.returncode = int(reports.recv(16)), None

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._reports], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self._command, timeout)
            with self._reports:
                self.returncode = int(self._reports.recv(16))
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)
        return None

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)
