"""The preStop hook that holds SIGTERM back while the operator drains a terminating worker.

It needs only `sh` and `grep` in the image, and works with TLS, because it speaks no protocol: a worker is
registered for as long as its pod has a connection to the scheduler's port.
"""

from dask_autoscaler.model.objects import Json


def hold_sigterm(container: Json, scheduler_port: int) -> None:
    # In these tables the remote port, in hex, stands just before the state, and 01 is ESTABLISHED.
    wait = f"while grep -qs ':{scheduler_port:04X} 01 ' /proc/net/tcp /proc/net/tcp6; do sleep 0.5 || sleep 1; done"
    lifecycle = container.setdefault("lifecycle", {})
    own = lifecycle.get("preStop")
    if not own:
        lifecycle["preStop"] = {"exec": {"command": ["sh", "-c", wait]}}
    elif command := own.get("exec", {}).get("command"):
        # The user's goes first, because the container ends when the worker does. It is passed as arguments.
        lifecycle["preStop"] = {"exec": {"command": ["sh", "-c", f'"$@"; {wait}', "sh", *command]}}
