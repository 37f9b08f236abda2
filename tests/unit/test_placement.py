"""Worker -> pod, never by guessing."""

import pytest
from msgspec.structs import replace

from dask_autoscaler.kube.objects import instant
from dask_autoscaler.placement import place_workers
from dask_autoscaler.scheduler.snapshot import Worker
from tests.support.values import pod, pod_spec


def named(name, host_network=False):
    spec = pod_spec("dask", "worker", "--name", "$(DASK_WORKER_NAME)", env={"DASK_WORKER_NAME": name})
    return replace(spec, host_network=host_network)


@pytest.mark.parametrize(("ip", "address"), [("10.0.0.1", "tcp://10.0.0.1:1"), ("fd00::1", "tls://[fd00::1]:1")])
def test_a_worker_is_mapped_by_its_address_whatever_the_name_says(ip, address):
    worker = Worker(address, name="b")
    assert place_workers([worker], [pod("a", ip, named("a")), pod("b", "10.0.0.2", named("b"))]).by_pod == {
        "a": [worker]
    }


def test_on_the_hosts_network_the_name_decides_and_a_pods_workers_stay_together():
    pods = [pod(name, "10.0.0.1", named(name, host_network=True)) for name in "ab"]
    workers = [Worker("tcp://10.0.0.1:1", "b-0"), Worker("tcp://10.0.0.1:2", "b-1")]
    assert place_workers(workers, pods).by_pod == {"b": workers}


def test_an_unmapped_worker_may_belong_to_a_pod_that_gives_no_name():
    unnamed, other = pod("a", "10.0.0.1", pod_spec("dask", "worker")), pod("b", "10.0.0.2", named("b"))
    placement = place_workers([Worker("tcp://gateway:1", "tcp://gateway:1")], [unnamed, other])
    assert placement.by_pod == {}
    assert placement.may_have_worker_in(unnamed)
    assert not placement.may_have_worker_in(other)


def test_another_groups_worker_is_not_suspected_of_running_in_our_pods():
    unnamed = pod("a", "10.0.0.1", pod_spec("dask", "worker"))
    assert not place_workers(
        [Worker("tcp://10.0.0.9:1")], [unnamed], {"10.0.0.9": pod("b", "10.0.0.9")}
    ).may_have_worker_in(unnamed)


def test_a_finished_pod_does_not_claim_its_reused_address():
    pods = [pod("old", "10.0.0.1", phase="Failed"), pod("new", "10.0.0.1")]
    assert list(place_workers([Worker("tcp://10.0.0.1:1")], pods).by_pod) == ["new"]


def test_a_terminating_pod_does_not_claim_another_pods_worker_at_its_old_address():
    stuck = pod("stuck", "10.0.0.1", pod_spec("dask", "worker", "--name", "stuck"))
    stuck = replace(stuck, metadata=replace(stuck.metadata, deletion_timestamp=instant(0)))
    assert place_workers([Worker("tcp://10.0.0.1:1", "other")], [stuck]).by_pod == {}
    assert list(place_workers([Worker("tcp://10.0.0.1:1", "stuck")], [stuck]).by_pod) == ["stuck"]


def test_a_new_worker_is_not_mapped_to_an_evicted_pod_while_its_replacement_has_no_address():
    evicted = pod("evicted", "10.0.0.1", named("w"), metadata={"deletionTimestamp": instant(0)})
    replacement = pod("replacement", None, named("w"), phase="Pending")
    young, old = (Worker("tcp://10.0.0.2:1", "w", age=age) for age in (1, 100))
    assert place_workers([young], [evicted, replacement]).may_have_worker_in(replacement)
    assert list(place_workers([old], [evicted, replacement]).by_pod) == ["evicted"]
