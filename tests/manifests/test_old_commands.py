"""`dask-scheduler` and `dask-worker`, which Dask no longer installs: where they are rewritten, and where reported."""

import shlex

import msgspec
import pytest

from dask_autoscaler.kube.objects import Pod
from dask_autoscaler.kube.workloads import SPEC_HASH
from dask_autoscaler.problems import find_pod_problem
from dask_operator.manifests.metadata import digest
from dask_operator.manifests.pods import prepare_pod
from dask_operator.manifests.scheduler import scheduler_address, scheduler_deployment, trial_pod
from dask_operator.manifests.workers import WorkerTemplate, default_group
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.workergroup import WorkerGroup
from harness.specs import pod


def generated(**container):
    return prepare_pod({"containers": [container]}, "Always", {})["containers"][0]


def old_and_new(marked):
    """`~` stands for the hyphen that should become a space."""
    return marked.replace("~", "-"), marked.replace("~", " ")


@pytest.mark.parametrize(
    "line",
    [
        "dask~scheduler --host 0.0.0.0",
        "dask~worker tcp://dask-scheduler --name dask-worker --local-directory /tmp/dask-worker",
        "/opt/conda/bin/dask~worker",
        "tini -g -- /usr/bin/prepare.sh dask~worker",
        "/docker-entrypoint.sh env A=/bin/dask-worker nice -n 5 timeout 1h dask~worker",
        "conda run -n dask-worker --no-capture-output dask~worker",
        "uv run dask~scheduler",
        "tini -- bash -o pipefail -ec 'exec dask~worker'",
        "-c 'dask~worker'",
        """sh -c 'setup && exec "$@"' sh dask~worker""",
        # In these the old name is not the program, or may not be.
        "dask worker dask-scheduler --name dask-worker",
        "dask-cuda-worker dask-scheduler",
        "conda run -n dask-worker dask worker",
        "tini -- nc -z dask-scheduler 8786",
        "python -m launcher dask-worker",
        "python -c dask-worker",
        "/app/dask-worker",
        """sh -c 'exec "$1" --nthreads 1' sh dask-worker""",
    ],
)
def test_only_the_program_is_rewritten_wherever_the_command_ends_and_the_arguments_begin(line):
    old, new = map(shlex.split, old_and_new(line))
    assert generated(args=old) == {"args": new}
    assert generated(command=old) == {"command": new}
    for split in range(1, len(old)):
        container = generated(command=old[:split], args=old[split:])
        assert container["command"] + container["args"] == new


@pytest.mark.parametrize(
    "script",
    [
        "dask~worker",
        "pip install x && exec dask~worker dask-scheduler:8786 --name $(NAME) >log 2>&1",
        "# it's dask-worker\necho 'a; dask-worker' \"b; dask-worker\"\ndask~worker",
        'A=$(nproc) \\\n  dask~worker \\\n dask-scheduler \\\n "$@"',
        'if [ -n "$A" ]; then "$HOME/bin/dask~worker"; else (dask~scheduler & dask~worker | tee log); fi',
        "until nc -z dask-scheduler 8786; do sleep 1; done; while true; do dask~worker; done",
        "cat <<'EOF' >notes\ndask-worker isn't here\nEOF\nexec dask~worker",
        "which dask-worker || echo $(HOST) dask-scheduler",
        "COMMAND=dask-worker; $COMMAND",
        'dask-worker() { dask worker --nthreads 1 "$@"; }; dask-worker',
        "case $1 in\ndask-worker | other) true;; esac",
        "trap 'pkill -f dask-worker' TERM; dask-worker & wait",
        "echo 'unclosed; dask-worker",
    ],
)
def test_a_shell_script_keeps_everything_but_the_programs_name(script):
    old, new = (script.replace("~", "-"), script.replace('~worker"', '" worker').replace("~", " "))
    assert generated(command=["/bin/sh", "-c"], args=[old])["args"] == [new]


def test_a_program_that_a_probe_looks_for_by_name_keeps_that_name():
    container = {"args": ["dask-worker"], "livenessProbe": {"exec": {"command": ["pgrep", "-f", "dask-worker"]}}}
    assert generated(**container) == container


def test_schedulers_trials_and_larger_pods_are_rewritten_and_the_hashes_are_those_of_the_users_spec():
    scheduler, worker = pod("scheduler", ["dask-scheduler"]), pod("worker", ["dask-worker", "--memory-limit", "1000"])
    spec = {"scheduler": {"spec": scheduler}, "worker": {"spec": worker}}
    cluster = msgspec.convert({"metadata": {"name": "c"}, "spec": spec}, Cluster)
    group = msgspec.convert(default_group(cluster), WorkerGroup)
    template = WorkerTemplate(cluster, group, scheduler_address(cluster.key, cluster.spec.scheduler), 600)
    deployment, larger = scheduler_deployment(cluster), template.deployment("0", memory=2000)
    pods = deployment["spec"]["template"], trial_pod(cluster), larger["spec"]["template"]
    assert [" ".join(each["spec"]["containers"][0]["args"]) for each in pods] == [
        "dask scheduler",
        "dask scheduler",
        "dask worker --memory-limit 2000",
    ]
    assert deployment["metadata"]["annotations"][SPEC_HASH] == digest(scheduler)
    assert larger["metadata"]["annotations"][SPEC_HASH] == digest(worker, True, "tcp", 8786)


@pytest.mark.parametrize(
    ("args", "waiting", "exit_code", "advice"),
    [
        (["dask-scheduler"], "RunContainerError", 128, "write `dask scheduler`"),
        (["python", "-c", "os.execlp('dask-worker', 'x')"], "CrashLoopBackOff", 1, "write `dask worker`"),
        (["/start.sh"], "CrashLoopBackOff", 127, "write `dask worker`"),
        (["/start.sh", "tcp://dask-scheduler:8786"], "CrashLoopBackOff", 1, None),
        (["dask", "worker", "--name", "dask-worker"], "CrashLoopBackOff", 127, None),
        (["dask-worker"], "ImagePullBackOff", None, None),
    ],
)
def test_a_container_that_fails_is_told_the_new_name_only_if_it_may_run_an_old_one(args, waiting, exit_code, advice):
    ended = {"terminated": {"exitCode": exit_code, "message": "log " * 1000}} if exit_code else {}
    status = {"name": "main", "state": {"waiting": {"reason": waiting}}, "lastState": ended}
    metadata = {"labels": {"dask.org/component": "worker"}}
    failing = {"metadata": metadata, "spec": pod("main", args), "status": {"containerStatuses": [status]}}
    shown = find_pod_problem(msgspec.convert(failing, Pod), 0).message[:500]
    assert advice in shown if advice else "write" not in shown
