"""Runs Python scripts, such as `dask`, in forks of a process that has already imported their modules.

Usage: fork_server.py OWNER MODULE... Standard input is a socket, on which `forking.py` sends the requests. The server
exits when the process OWNER does.

    server ---fork---> supervisor ---fork---> the script ---fork---> spares, if the script is a nanny
    one for all        one for each run: it reports the exit code, and kills the script if the requester dies
"""

import ctypes
import fcntl
import gc
import importlib
import json
import multiprocessing.util
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress

LARGEST_REQUEST = 2**17
# For multiprocessing's resource tracker, and for a nanny's first three workers. Any more start in the ordinary way.
SPARES = 4
M_TRIM_THRESHOLD = -1  # from <malloc.h>


def serve(owner):
    """Returns, with the request and its file descriptors, only in a new supervisor."""
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the supervisors
    while owner not in select.select([requests, owner], [], [])[0]:
        message, descriptors, _, _ = socket.recv_fds(requests, LARGEST_REQUEST, 3)
        if os.fork() == 0:
            requests.close()
            os.close(owner)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return json.loads(message), descriptors
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def supervise(child, requester):
    select.select([requester, os.pidfd_open(child)], [], [])  # until one of the two has gone
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    with suppress(BrokenPipeError):
        os.write(requester, b"%d" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def become_requested_process(request, requester, stdout, stderr):
    """Give this fork what `dask_sandbox.processes.spawn` gives a new process."""
    os.setsid()
    os.write(requester, b"%d" % os.getpid())
    os.close(requester)
    for standard, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.chdir(request["directory"])
    adopt(request["argv"], request["env"])


def adopt(argv, env):
    sys.argv[:] = argv
    os.environ.clear()
    os.environ.update(env)
    if config := sys.modules.get("dask.config"):  # which read the server's environment when it was imported
        config.refresh(paths=config._get_paths())


def keep_spares():
    """Have multiprocessing's `spawn` use children that are forked now, before the script has changed anything.

    Such a child is like a new interpreter that has done its imports. With Dask's own `fork` method, a worker would
    inherit its nanny's sockets and signal handlers.
    """
    spares, spawn_interpreter = [], multiprocessing.util.spawnv_passfds
    for _ in range(SPARES):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if (pid := os.fork()) == 0:
            for inherited in (ours, *(channel for _, channel in spares)):
                inherited.close()
            run_as_interpreter(theirs)
        theirs.close()
        spares.append((pid, ours))

    def spawn(path, arguments, descriptors):
        try:
            pid, channel = spares.pop()
        except IndexError:
            return spawn_interpreter(path, arguments, descriptors)
        code, *argv = arguments[arguments.index("-c") + 1 :]
        request = {"code": code, "argv": ["-c", *argv], "env": dict(os.environ), "descriptors": descriptors}
        with channel:
            socket.send_fds(channel, [json.dumps(request).encode()], descriptors)
        return pid

    multiprocessing.util.spawnv_passfds = spawn


def run_as_interpreter(channel):
    """Wait for a request, do as `python -c` would, and exit."""
    with channel:
        message, received, _, _ = socket.recv_fds(channel, LARGEST_REQUEST, 64)
    if not message:
        os._exit(0)
    request = json.loads(message)
    renumber(received, request["descriptors"])
    adopt(request["argv"], request["env"])
    if threshold := os.environ.get("MALLOC_TRIM_THRESHOLD_"):  # a nanny sets it, and glibc reads it only at the start
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, int(threshold))
    exec(request["code"], {"__name__": "__main__"})
    sys.exit()


def renumber(descriptors, numbers):
    """They are first moved above all of `numbers`, since one may have arrived under the number that another needs."""
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def main(owner_pid, *modules):
    owner = os.pidfd_open(int(owner_pid))
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    if versions := sys.modules.get("distributed.versions"):
        versions.get_versions()  # which every Dask process looks up, and caches
    gc.freeze()  # or each fork would copy all that memory in its first full collection
    gc.enable()

    request, (requester, stdout, stderr) = serve(owner)
    if child := os.fork():
        supervise(child, requester)
    become_requested_process(request, requester, stdout, stderr)
    if sys.argv[1:2] == ["worker"] and "--no-nanny" not in sys.argv:
        keep_spares()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
