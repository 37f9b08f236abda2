"""The demo's steps: start a cluster, run a workload, watch the cluster grow and shrink, and check the result."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib.resources import files

import httpx
from distributed import Client

from dask_autoscaler.runtime.service import SetupError
from dask_sandbox.binaries import ensure_kubernetes
from dask_sandbox.control_plane import open_sandbox
from dask_sandbox.demo import workload
from dask_sandbox.demo.display import Display
from dask_sandbox.demo.state import ClusterState, read_state
from dask_sandbox.processes import running

MANIFEST = "adaptive-cluster.yaml"
STEP_TIMEOUT = 120.0


def run_demo() -> None:
    ensure_kubernetes()  # before the live view, which would hide the download's progress
    with Display() as display, ExitStack() as stack:
        display.say("Starting etcd, kube-apiserver and kube-controller-manager on loopback")
        sandbox = stack.enter_context(open_sandbox())
        display.say(f"Starting the operator, and applying examples/{MANIFEST}")
        program, where = [sys.executable, "-m", "dask_operator"], f"--kubeconfig={sandbox.kubeconfig}"
        command = [*program, "operator", where, "--listen=127.0.0.1:0"]
        operator = stack.enter_context(running(command, sandbox.directory / "operator.log"))
        sandbox.kubectl("apply", "-f", "-", stdin=files(__package__).joinpath(MANIFEST).read_text())
        verdict = _Walkthrough(display, stack.enter_context(sandbox.client())).play()
        display.say("Stopping the operator, and running `dask-autoscaler report demo`")
        operator.terminate()  # the operator writes its usage records as it stops
        operator.wait()
        report = subprocess.run(
            [*program, "report", "demo", "--since=1h", where], stdout=subprocess.PIPE, text=True, check=True
        )
        display.finish(report.stdout, verdict)


class _Walkthrough:
    def __init__(self, display: Display, kubernetes: httpx.Client) -> None:
        self._display, self._kubernetes = display, kubernetes
        self._client: Client | None = None

    def play(self) -> str:
        scheduler = self._watch_until("the scheduler to start", lambda state: state.scheduler).scheduler
        with Client(f"tcp://{scheduler}:8786", set_as_default=False) as client:
            self._client = client
            self._display.say("Submitting a task that needs more memory than a worker has")
            hungry = client.submit(workload.fill_memory, workload.TOO_MANY_BYTES)
            self._watch_until("that task to finish", lambda _: hungry.done())
            self._display.say(f"It finished on a larger pod, where it held {hungry.result():,} bytes")
            client.cancel(hungry)

            self._display.say(f"Submitting {len(workload.CHUNKS)} tasks, to find the primes below {workload.LIMIT:,}")
            futures = client.map(workload.mark_primes, workload.CHUNKS)
            self._watch_until("the tasks to finish", lambda _: all(future.done() for future in futures))

            self._display.say("Done. The results stay on the cluster while it shrinks under them")
            self._watch_until("the cluster to shrink", lambda state: state.size == len(state.rows) == 1)
            marks = b"".join(client.gather(futures))

            self._display.say("Fetched the results. Letting go of them frees the last worker")
            client.cancel(futures)
            self._watch_until("the last worker to retire", lambda state: not state.size and not state.rows)
        if marks != workload.mark_primes_by_sieve():
            raise SetupError("the demo's result is wrong: its primes differ from those of a sieve")
        return f"Result checked: {sum(marks):,} primes, the same as a local sieve finds."

    def _watch_until(self, what: str, reached: Callable[[ClusterState], object]) -> ClusterState:
        deadline = time.monotonic() + STEP_TIMEOUT
        while time.monotonic() < deadline:
            state = read_state(self._kubernetes, self._client.nthreads() if self._client else ())
            self._display.show(state)
            if reached(state):
                return state
            time.sleep(0.25)
        raise SetupError(f"the demo waited {STEP_TIMEOUT:.0f}s for {what}: is this machine overloaded?")
