"""`dask-autoscaler demo`, from outside the checkout."""

import os
import signal
import subprocess
import uuid
from contextlib import suppress

import psutil
import pytest

from harness.program import COMMAND
from harness.waiting import until


@pytest.fixture
def demo(tmp_path):
    """Afterwards no process, and no file, is left of it."""
    scratch = tmp_path / uuid.uuid4().hex
    scratch.mkdir()

    def survivors():
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (scratch.name in process.cwd())
        return found

    env = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen([COMMAND, "demo"], cwd=scratch, env=env, stdout=subprocess.PIPE, text=True) as process:
        yield process
        process.kill()
    until("its processes to end", lambda: not survivors())
    assert list(scratch.glob("dask-sandbox-*")) == []


def test_it_grows_shrinks_and_checks_its_result(demo):
    output = demo.stdout.read()
    assert demo.wait() == 0
    assert "\x1b" not in output
    assert "via rpc (idle)" in output
    assert "DaskCluster default/demo" in output
    assert "All 8 scattered results are intact" in output
    assert "Tasks that need more already get larger pods" in " ".join(output.split())
    assert "Give the pods" not in output
    assert "replayed, settings unchanged" in output
    assert "Result checked" in output


@pytest.mark.soak  # it starts a second demo
def test_ctrl_c_leaves_nothing_behind(demo):
    assert any("Submitting" in line for line in demo.stdout)
    demo.send_signal(signal.SIGINT)
    assert demo.wait(90) == 130
