"""The preStop hook as a process, where the network misbehaves in a way that the sandbox's does not."""

import os
import socket

from dask_autoscaler.model.command import find_command
from dask_operator.manifests.prestop import USUAL_GRACE_PERIOD, add_hand_over
from dask_operator.resources.common import read_pod_spec
from dask_sandbox.processes import running
from harness.program import COMMAND
from harness.specs import workers
from harness.waiting import stays


def hook_for(port):
    pod = workers(1)["spec"]
    add_hand_over(pod, find_command(read_pod_spec("spec", pod), "worker"), [port], drain_timeout=600)
    return pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]


def test_where_connecting_gets_no_answer_it_holds_for_as_long_as_the_worker_is_connected(tmp_path):
    """The address of a deleted Service drops packets. So does a listener whose queue is full."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        host, port = listener.getsockname()
        env = {"DASK_SCHEDULER_ADDRESS": f"tcp://{host}:{port}", "PATH": f"{os.path.dirname(COMMAND)}:{os.defpath}"}
        with socket.create_connection((host, port)) as worker, running(hook_for(port), tmp_path / "log", env) as hook:
            stays("the hook", lambda: hook.poll() is None, seconds=3)
            worker.close()
            assert hook.wait(USUAL_GRACE_PERIOD) == 0
    assert (tmp_path / "log").read_text() == ""
