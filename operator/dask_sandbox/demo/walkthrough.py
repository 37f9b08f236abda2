"""The demo's steps: a task runs out of memory, a pod vanishes, and the cluster grows and shrinks under a workload."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib.resources import files

import httpx
from distributed import Client

from dask_autoscaler.kube.resources import PODS
from dask_autoscaler.runtime.service import SetupError
from dask_sandbox.binaries import ensure_kubernetes
from dask_sandbox.control_plane import open_sandbox
from dask_sandbox.demo import workload
from dask_sandbox.demo.display import Display
from dask_sandbox.demo.state import NAMESPACE, ClusterState, read_state
from dask_sandbox.processes import running

MANIFEST = "adaptive-cluster.yaml"
STEP_TIMEOUT = 120.0
PRICES = "--price=cpu=0.04,memory=0.005"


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
            [*program, "report", "demo", "--since=1h", PRICES, where], stdout=subprocess.PIPE, text=True, check=True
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
            self._run_out_of_memory(client)
            self._lose_a_pod(client)
            marks = self._grow_and_shrink(client)
        if marks != workload.mark_primes_by_sieve():
            raise SetupError("the demo's result is wrong: its primes differ from those of a sieve")
        return f"Result checked: {sum(marks):,} primes, the same as a local sieve finds."

    def _run_out_of_memory(self, client: Client) -> None:
        self._display.say("Submitting a task that needs more memory than a worker has")
        hungry = client.submit(workload.fill_memory, workload.TOO_MANY_BYTES)
        self._watch_until("that task to finish", lambda _: hungry.done())
        self._display.say(f"It finished on a larger pod, where it held {hungry.result():,} bytes")
        client.cancel(hungry)
        self._watch_until("the larger pod to go", lambda state: len(state.rows) == state.size)

    def _lose_a_pod(self, client: Client) -> None:
        self._display.say("Asking for two pods, and scattering data to one. Dask could not compute that data again")
        client.set_metadata("dask-autoscaler", {"pods": 2})
        state = self._watch_until(
            "two workers", lambda state: [row.state for row in state.rows if row.worker] == ["Joined"] * 2
        )
        doomed, data = state.rows[0], [os.urandom(100_000) for _ in range(8)]
        scattered = client.scatter(data, workers=[doomed.worker])
        # Asking who has particular futures would keep their pods, as it does for XGBoost.
        self._watch_until("its backups", lambda _: all(len(holders) > 1 for holders in client.who_has().values()))

        self._display.say(f"The other pod has a backup. Killing {doomed.pod} with no notice, as a failed node would")
        (process,) = client.run(os.getpid, workers=[doomed.worker]).values()
        os.killpg(os.getpgid(process), signal.SIGKILL)
        self._kubernetes.delete(PODS.path(NAMESPACE, doomed.pod), params={"gracePeriodSeconds": 0}).raise_for_status()
        old_pods = {row.pod for row in state.rows}
        self._watch_until("a new pod", lambda state: any(row.worker and row.pod not in old_pods for row in state.rows))
        if any(future.status != "finished" for future in scattered) or client.gather(scattered) != data:
            raise SetupError("the demo lost its scattered data")
        self._display.say(f"All {len(data)} scattered results are intact")
        client.cancel(scattered)
        client.set_metadata("dask-autoscaler", None)

    def _grow_and_shrink(self, client: Client) -> bytes:
        self._display.say(f"Submitting {len(workload.CHUNKS)} tasks, to find the primes below {workload.LIMIT:,}")
        futures = client.map(workload.mark_primes, workload.CHUNKS)
        self._watch_until("the tasks to finish", lambda _: all(future.done() for future in futures))

        self._display.say("Done. The results stay on the cluster while it shrinks under them")
        self._watch_until("the cluster to shrink", lambda state: state.size == len(state.rows) == 1)
        marks = b"".join(client.gather(futures))

        self._display.say("Fetched the results. Letting go of them frees the last worker")
        client.cancel(futures)
        self._watch_until("the last worker to retire", lambda state: not state.size and not state.rows)
        return marks

    def _watch_until(self, what: str, reached: Callable[[ClusterState], object]) -> ClusterState:
        deadline = time.monotonic() + STEP_TIMEOUT
        while time.monotonic() < deadline:
            state = read_state(self._kubernetes, self._client.nthreads() if self._client else ())
            self._display.show(state)
            if reached(state):
                return state
            time.sleep(0.25)
        raise SetupError(f"the demo waited {STEP_TIMEOUT:.0f}s for {what}: is this machine overloaded?")
