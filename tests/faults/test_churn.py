"""A seeded run of everything that users and clusters do, with real workers that hold results and run tasks."""

from random import Random

import pytest

from harness.space import Refused
from harness.specs import workers
from harness.waiting import until
from tests.support.marks import in_soak
from tests.support.work import Churn


@pytest.mark.parametrize("seed", [0, *map(in_soak, range(1, 6))])
def test_the_operator_loses_nothing(space, operator, tmp_path, seed):
    chance = Random(seed)
    space.cluster(workers(2))
    churn = Churn(space.connect(2), tmp_path)

    def evict(pods):
        for pod in pods:
            try:
                space.evict(pod["metadata"]["name"])
            except Refused:
                assert not space.find("pods", pod["metadata"]["name"])  # an earlier step's scale-down got there first

    def staying():
        return [pod for pod in space.pods() if "deletionTimestamp" not in pod["metadata"]]

    def toggle_autoscaler():
        if space.find("daskautoscalers", "c"):
            space.delete("daskautoscalers", "c")
        else:
            space.autoscale(1, 2, scaleDownDelay=1, dataScaleDownDelay=1)

    steps = [
        lambda: space.scale(chance.randint(1, 3)),
        lambda: space.edit(worker={"spec": workers(1, env={"REVISION": str(seed)})["spec"]}),
        lambda: evict(staying()[:1]),
        lambda: evict(staying()),
        toggle_autoscaler,
        toggle_autoscaler,
        operator.restart,
    ]
    churn.play(chance.sample(steps, len(steps)))
    space.scale(1)
    until("one pod", lambda: len(space.pods()) == len(space.deployments()) == 1)
    assert churn.losses() == {"results": 0, "tasks run twice": 0}
    assert space.events("DrainTimedOut") + space.events("WorkerLost") + space.events("LifoFallback") == []
