"""The shortcuts that keep the tests quick hide no failure, and leave no process behind."""

import os
import subprocess
import sys
from functools import partial

import psutil
import pytest

from harness.specs import ROOT, scheduler, workers
from harness.waiting import until
from tests.support.fork_server import SPARES
from tests.support.shared import SharedOperator

START_AND_DIE = """
import os, pathlib, sys
from tests.support import forking
arguments = ["--no-dashboard", "--host=127.0.0.1", "--port=0", "--dashboard-address=127.0.0.1:0"]
forked = forking.spawn(["dask", "scheduler", *arguments], pathlib.Path(sys.argv[1]), os.environ)
print(forked.pid, flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.mark.parametrize("line", ["Traceback (most recent call last):", 'pods is forbidden: User "x" cannot list'])
def test_a_fault_in_the_shared_operators_log_fails_one_check(tmp_path, line):
    operator = SharedOperator(os.getpid(), tmp_path / "log")
    operator.log.write_text("watching all namespaces\n")
    operator.check()
    operator.log.write_text(f"watching all namespaces\n{line}\n")
    with pytest.raises(AssertionError):
        operator.check()
    operator.check()


def test_a_forked_process_dies_with_the_process_that_asked_for_it(tmp_path):
    command, log = [sys.executable, "-c", START_AND_DIE], tmp_path / "log"
    with subprocess.Popen([*command, log], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as requester:
        forked = psutil.Process(int(requester.stdout.readline()))
        until("the scheduler to start", lambda: "Scheduler at" in log.read_text())
    until("the scheduler to end", lambda: not forked.is_running())


def test_the_workers_of_a_forked_nanny_are_its_children_and_have_none_of_its_sockets(space):
    """The nanny runs out of spare forks, so its last worker starts in the ordinary way."""

    def worker_after(deaths):
        events = (event for _, event in client.get_events("all"))
        joins = [event["worker"] for event in events if event.get("action") == "add-worker"]
        return len(joins) > deaths and psutil.Process(client.run(os.getpid)[joins[-1]])

    def ports_of(process):
        return {connection.laddr.port for connection in process.net_connections()}

    space.post("pods", {"metadata": {"name": "scheduler", "labels": {"a": "b"}}, "spec": scheduler()["spec"]})
    client = space.connect(0, labels="a=b")
    spec = workers(1, client.scheduler.address, name=(), nanny=True)["spec"]
    space.post("pods", {"metadata": {"name": "worker"}, "spec": spec})
    for deaths in range(SPARES):
        worker = until("the next worker", partial(worker_after, deaths))
        (nanny,) = map(psutil.Process, client.run(os.getpid, nanny=True).values())
        assert worker.parent() == nanny
        assert ports_of(worker).isdisjoint(ports_of(nanny))
        worker.kill()
