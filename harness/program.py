"""The `dask-autoscaler` command, run as users run it."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from dask_sandbox.processes import free_port, kill_tree, spawn
from harness.waiting import PATIENCE, until

COMMAND = str(Path(sys.executable).with_name("dask-autoscaler"))


def run(*arguments, env=None):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("KUBE")} | (env or {})
    return subprocess.run(
        [COMMAND, *map(str, arguments)], env=environment, capture_output=True, text=True, timeout=PATIENCE
    )


def complaint(*arguments, env=None):
    """The one line with which the command fails."""
    done = run(*arguments, env=env)
    assert done.returncode == 1, done.stderr
    (line,) = done.stderr.splitlines()
    return line


class Service:
    """`operator` or `adapt` in the background."""

    def __init__(self, log, *arguments, env=None):
        self._log, self._arguments, self._env = log, arguments, env or {}
        self._http = httpx.Client(verify=False, trust_env=False)
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._http.close()
        assert self.log.count("Traceback") == 0, self.log[:3000]

    def start(self):
        self.address = f"127.0.0.1:{free_port()}"
        command = [COMMAND, *map(str, self._arguments), f"--listen={self.address}"]
        self.process = spawn(command, self._log, os.environ | self._env)

    def kill(self):
        kill_tree(self.process)

    def restart(self):
        self.kill()
        self.start()

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, self.log
            return self.probe("/readyz") == 200

        until("/readyz", ready)

    def wait_for_log(self, text):
        until(f"{text!r} in the log", lambda: text in self.log)

    @property
    def log(self):
        return self._log.read_text()

    def probe(self, path):
        with suppress(httpx.TransportError):
            return self._http.get(f"http://{self.address}{path}").status_code

    def samples(self):
        families = text_string_to_metric_families(self._http.get(f"http://{self.address}/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        wanted = (each for each in self.samples() if each.name == f"dask_autoscaler_{name}")
        return sum(each.value for each in wanted if labels.items() <= each.labels.items())
