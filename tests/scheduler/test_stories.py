"""The ways in which the probe changes scheduling, on the oldest release of Dask that we support and the newest.

Dask's clients and workers must be of their scheduler's release, so each file of `stories/` has a process of its own.
"""

import os

import pytest

from dask_sandbox.processes import kill_tree
from harness.specs import LOW_IDLE_CPU, ROOT, other_release
from harness.waiting import PATIENCE
from tests.support.forking import DASK_MODULES, fork
from tests.support.marks import in_soak

MORE_CHURN = " ".join(["churn", *map(str, range(2, 14))])
TOGETHER = [f"together {seed}" for seed in (0, 10)]
MORE_TOGETHER = [in_soak(f"together {seed}") for seed in range(11, 41)]


@pytest.mark.parametrize("release", ["2024.1.0", "installed"])
@pytest.mark.parametrize(
    "subject", ["stealing", "isolation", "deaths", "copying", "clients", "churn", in_soak(MORE_CHURN)]
)
def test_the_stories_end_well(subject, release, request, tmp_path):
    play(subject, release, request, tmp_path)


@pytest.mark.parametrize("release", [in_soak("2024.1.0"), "installed"])
def test_clients_that_wait_for_workers_or_note_them_are_served(release, request, tmp_path):
    play("habits", release, request, tmp_path)


@pytest.mark.parametrize("subject", [*TOGETHER, *MORE_TOGETHER])
def test_features_together_are_never_worse_than_fixed_pods(subject, request, tmp_path):
    play(subject, "installed", request, tmp_path)


def play(subject, release, request, tmp_path):
    subject, *seeds = subject.split()
    older = [] if release == "installed" else [other_release(f"distributed-{release}")]
    env = os.environ | LOW_IDLE_CPU | {"PYTHONPATH": os.pathsep.join(map(str, [*older, ROOT]))}
    log = tmp_path / "stories.log"
    stories = fork([ROOT / f"tests/scheduler/stories/{subject}.py", *seeds], DASK_MODULES, log, env)
    request.addfinalizer(lambda: kill_tree(stories))
    assert stories.wait(2 * PATIENCE) == 0, log.read_text()[-5000:]
