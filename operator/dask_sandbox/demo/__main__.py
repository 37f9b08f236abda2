"""What `dask-autoscaler demo` runs."""

import importlib.util
import signal
import sys

from dask_autoscaler.runtime.service import SetupError


def main() -> None:
    if sys.platform != "linux":
        raise SetupError("the demo runs only on Linux: try it in a Linux VM or container")
    if importlib.util.find_spec("rattler") is None:
        raise SetupError("the demo needs the `demo` extra: install again with [demo] after the package's name")
    from dask_sandbox.demo.walkthrough import run_demo  # this import fails without Linux or the extra

    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    run_demo()


try:
    main()
except SetupError as error:
    sys.exit(f"Error: {error}")
except KeyboardInterrupt:
    print("Interrupted; everything has been stopped.", file=sys.stderr)
    sys.exit(130)
