"""The sandbox's pod network holds on either event loop: the operator and kopf run on uvloop."""

import json
import subprocess
import sys

import pytest

from dask_sandbox.network import pod_environment

POD, SCHEDULER = "127.254.0.2", "127.254.0.3"


def look_up_in_a_pod(sandbox, loop, host, port):
    script = (
        f"import {loop}; loop = {loop}.new_event_loop()\n"
        f"print(*{{found[4][0] for found in loop.run_until_complete(loop.getaddrinfo({host!r}, {port}))}})"
    )
    env = pod_environment(sandbox, POD, "team")
    return subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_any_address_is_the_pods_own(tmp_path, loop):
    assert look_up_in_a_pod(tmp_path, loop, None, 8080) == [POD]


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_service_name_leads_to_its_pod(tmp_path, loop):
    (tmp_path / "services").mkdir()
    (tmp_path / "services/c-scheduler.team").write_text(json.dumps({"ip": SCHEDULER, "ports": {}}))
    assert look_up_in_a_pod(tmp_path, loop, "c-scheduler", 8786) == [SCHEDULER]
