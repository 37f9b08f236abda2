"""The real XGBoost and joblib, on a cluster that changes size."""

import gc
import os

import pytest

from harness.specs import workers
from harness.waiting import PATIENCE, stays, until
from tests.support.printing import printed

pytestmark = pytest.mark.soak


def test_xgboost_trains_after_a_pause_and_its_pods_go_with_its_matrix(space):
    import dask.array
    from xgboost import dask as xgboost

    space.cluster(workers(0))
    space.autoscale(0, 3, scaleDownDelay=1, dataScaleDownDelay=1)
    client = space.connect(0)
    client.set_metadata("dask-autoscaler", {"pods": 3})
    client.wait_for_workers(3)
    random = dask.array.random.default_rng(0)
    with client.as_current():
        matrix = xgboost.DaskDMatrix(client, random.random((900, 4), chunks=(50, 4)), random.random(900, chunks=50))
        noted = set(matrix.worker_map)
        assert len(noted) > 1
        client.set_metadata("dask-autoscaler", None)
        stays("its workers", lambda: noted <= set(client.nthreads()), 10)
        space.wait_for_reason("a client has asked where its results are")
        trained = xgboost.train(client, {"tree_method": "hist"}, matrix, num_boost_round=2)
    assert trained["booster"].num_boosted_rounds() == 2
    del matrix
    gc.collect()
    space.wait_for_size(0)


@pytest.mark.parametrize("scatters", [False, True])
def test_scikit_learn_searches_on_the_workers_of_a_cluster_that_was_empty(space, scatters):
    import joblib
    import numpy
    from sklearn.dummy import DummyClassifier
    from sklearn.model_selection import cross_val_score

    space.cluster(workers(0))
    space.autoscale(0, 2)
    space.wait_for_reason("no task needs a pod")
    client, features, labels = space.connect(0), numpy.zeros((60, 2)), numpy.arange(60) % 2
    options = {"client": client, "scatter": [features] if scatters else None, "wait_for_workers_timeout": PATIENCE}
    with joblib.parallel_config("dask", **options):
        processes = cross_val_score(DummyClassifier(), features, labels, scoring=lambda *_: os.getpid(), n_jobs=-1)
    assert set(processes) <= set(client.run(os.getpid).values())


def test_joblib_is_told_what_to_call_when_pods_are_slow_and_its_second_try_works(space, capfd):
    import joblib

    def processes():
        with joblib.parallel_config("dask", client=client):
            return set(joblib.Parallel(n_jobs=-1)(joblib.delayed(os.getpid)() for _ in range(8)))

    space.cluster(workers(0, pod_fields=space.on_scarce_node))
    space.autoscale(0, 2, scaleDownDelay=1)
    space.wait_for_reason("no task needs a pod")
    client = space.connect(0)
    with pytest.raises(TimeoutError, match="has no worker after 10 seconds"):
        processes()
    gc.collect()
    printed(capfd, 'client.set_metadata("dask-autoscaler", {"pods": 2}); client.wait_for_workers(2)', [])
    space.wait_for_reason("joblib")
    space.provide_node()
    until("a worker", client.has_what)
    assert processes() <= set(client.run(os.getpid).values())
