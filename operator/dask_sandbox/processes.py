"""Starts child processes that are killed when their parent dies."""

import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from dask_autoscaler.runtime.service import SetupError

START_TIMEOUT = 90.0
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl
_port_reservations: list[socket.socket] = []

Process = subprocess.Popen[bytes]
Spawn = Callable[[Sequence[str], Path, Mapping[str, str]], Process]


def spawn(
    command: Sequence[str | Path],
    log: Path,
    env: Mapping[str, str] | None = None,
    errors: Path | None = None,
    orphan_signal: int = signal.SIGKILL,
) -> Process:
    """The process has its own session, out of reach of Ctrl-C. It gets `orphan_signal` if this thread dies."""
    with log.open("ab") as stdout, (errors or log).open("ab") as stderr:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=env,
            cwd=log.parent,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, int(orphan_signal)),
        )


def kill_tree(process: Process) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextmanager
def running(
    command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None, grace: float = 0
) -> Iterator[Process]:
    """Kills the process on leaving. With `grace`, it first gets SIGTERM and that many seconds to end its children."""
    process = spawn(command, log, env, orphan_signal=signal.SIGTERM if grace else signal.SIGKILL)
    try:
        yield process
    finally:
        try:
            if grace:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(grace)
        finally:
            kill_tree(process)


class Daemon:
    """A server that runs from entering until leaving. In between, it can be stopped and started again."""

    def __init__(self, command: Sequence[str], log: Path) -> None:
        self._command, self._log = command, log

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self.process = spawn(self._command, self._log)

    def stop(self) -> None:
        kill_tree(self.process)

    def wait_until_up(self, name: str, is_up: Callable[[], object]) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while not is_up():
            if self.process.poll() is not None or time.monotonic() > deadline:
                last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise SetupError(f"the sandbox's {name} did not start: {last_line}")
            time.sleep(0.05)


def free_port() -> int:
    """A port that refuses connections until a server is told to use it. It stays reserved while this process lives.

    Linux gives a bound port to nobody who asks for any port, but lets a server with `SO_REUSEADDR` listen on it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _port_reservations.append(reservation)
    return int(reservation.getsockname()[1])
