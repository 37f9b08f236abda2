"""The sandbox's kubelet, with its Dask containers started from a fork server."""

import sys

from dask_sandbox.kubelet import main
from harness.specs import LOW_IDLE_CPU, ROOT
from tests.support import forking

KUBELET = ("env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "tests.support.forking_kubelet")
# Nothing of ours reads the host's disk counters.
POD_DEFAULTS = LOW_IDLE_CPU | {"DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__DISK": "False"}


def spawn(command, log, env):
    """Pods from examples, charts and other people's clients idle as cheaply as those from `harness.specs`."""
    return forking.spawn(command, log, POD_DEFAULTS | env)


if __name__ == "__main__":
    main(spawn)
