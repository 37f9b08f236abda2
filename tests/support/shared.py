"""Two sandboxes for a whole test run, as with controller-runtime's envtest: one with an operator, and one without.

An operator that watches all namespaces would act in those of tests that run their own, hence the second sandbox.
pytest's main process starts each when a test first asks for it, and tells the xdist processes where it is.
"""

import functools
import os
import threading
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Client, Listener
from pathlib import Path

import psutil

from dask_sandbox.control_plane import Sandbox
from dask_sandbox.processes import running
from harness.program import COMMAND
from harness.waiting import until
from tests.support import chart
from tests.support.lean_sandbox import open_lean_sandbox

ADDRESS_VARIABLE = "SHARED_SANDBOXES"


def assert_no_refusal(log):
    assert "cannot" not in "".join(line for line in log.splitlines() if "is forbidden: User" in line)


@dataclass
class SharedOperator:
    """Watches all namespaces, with the chart's permissions. Each test process has its own copy of this value."""

    pid: int
    log: Path
    checked_bytes: int = 0

    def lines_about(self, namespace):
        return "".join(line for line in self.log.read_text().splitlines(keepends=True) if namespace in line)

    def check(self):
        """Fail on whatever has gone wrong since the last check, even if another process's test caused it."""
        with self.log.open("rb") as log:
            log.seek(self.checked_bytes)
            complete_lines = log.read().rpartition(b"\n")[0]
        self.checked_bytes += len(complete_lines)
        text = complete_lines.decode()
        assert "Traceback" not in text, f"the shared operator logged:\n{text[max(text.find('Traceback') - 300, 0) :]}"
        assert_no_refusal(text)
        assert psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE, f"the shared operator has exited:\n{text}"


@dataclass(frozen=True)
class SharedSandbox:
    sandbox: Sandbox
    # For the chart's service account.
    operator_token: str
    operator: SharedOperator | None


class SandboxHost(ExitStack):
    """Answers `shared_sandbox` in this process and in those that it starts. Closing it stops the sandboxes."""

    def __init__(self):
        super().__init__()
        self._started = {}
        self._listener = self.enter_context(Listener(family="AF_UNIX"))
        os.environ[ADDRESS_VARIABLE] = self._listener.address
        # One thread starts everything and never ends, because a child is killed when its parent thread does.
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while True:
            with suppress(EOFError, ConnectionError), self._listener.accept() as connection:
                with_operator = connection.recv()
                if with_operator not in self._started:
                    try:
                        self._started[with_operator] = self._start(with_operator)
                    except Exception:
                        self._started[with_operator] = traceback.format_exc()
                connection.send(self._started[with_operator])

    def _start(self, with_operator):
        plane = self.enter_context(open_lean_sandbox())
        sandbox = Sandbox(plane.directory, plane.network, plane.server, plane.token)  # processes cannot be pickled
        token = chart.grant_operator(sandbox)
        return SharedSandbox(sandbox, token, self._start_operator(sandbox, token) if with_operator else None)

    def _start_operator(self, sandbox, token):
        kubeconfig = sandbox.write_kubeconfig(sandbox.directory / "operator.kubeconfig", token)
        command = [COMMAND, "operator", f"--kubeconfig={kubeconfig}", "--listen=127.0.0.1:0"]
        log = sandbox.directory / "operator.log"
        process = self.enter_context(running(command, log))
        until("the shared operator", lambda: "watching" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return SharedOperator(process.pid, log)


@functools.cache
def shared_sandbox(with_operator):
    with Client(os.environ[ADDRESS_VARIABLE]) as connection:
        connection.send(with_operator)
        reply = connection.recv()
    assert isinstance(reply, SharedSandbox), f"the shared sandbox did not start:\n{reply}"
    return reply
