"""What the operator reads from a group's larger pods, as a real API server admits, refuses and evicts them."""

import time
from contextlib import AsyncExitStack
from functools import partial

import anyio
import msgspec
import pytest

from dask_autoscaler.kube.api import Api
from dask_autoscaler.kube.cache import Cache
from dask_autoscaler.kube.kubeconfig import Source
from dask_autoscaler.kube.objects import ResourceRequirements
from dask_autoscaler.kube.workloads import count_charged
from dask_autoscaler.pods import ORDINARY
from dask_autoscaler.quota.costs import QUOTAS, PodsToCharge
from dask_autoscaler.quota.division import QuotaDemand, QuotaDivision, SetName
from dask_operator.controllers.shared.children import WorkloadCaches
from dask_operator.controllers.workergroup.observe import observe_group
from dask_operator.manifests.scheduler import scheduler_address
from dask_operator.manifests.workers import WorkerTemplate
from dask_operator.resources.cluster import Cluster
from dask_operator.resources.workergroup import WorkerGroup
from harness.specs import unplaced_workers
from harness.waiting import PATIENCE, until
from tests.support.in_process import eventually

pytestmark = pytest.mark.anyio
GB = 10**9


@pytest.fixture
def template(space):
    """A group that no operator looks after, whose pods ask for 1G."""
    workers = unplaced_workers(0)
    workers["spec"]["containers"][0]["resources"] = {"limits": {"memory": "1G"}}
    return template_of(space, workers)


def template_of(space, workers):
    cluster, group = msgspec.convert(space.cluster(workers), Cluster), space.group("c-default", workers)
    address = scheduler_address(cluster.key, cluster.spec.scheduler)
    return WorkerTemplate(cluster, msgspec.convert(group, WorkerGroup), address, 0)


@pytest.fixture
async def caches(space, tmp_path):
    kubeconfig = space.sandbox.write_kubeconfig(tmp_path / "kubeconfig", space.sandbox.token)
    async with AsyncExitStack() as stack:
        api = await stack.enter_async_context(Api.connect(Source(kubeconfig)))
        tasks = await stack.enter_async_context(anyio.create_task_group())
        stack.callback(tasks.cancel_scope.cancel)
        workloads, quotas = (
            WorkloadCaches(api, [space.name]),
            Cache(api, QUOTAS, [space.name], index=lambda quota: quota.namespace),
        )
        for cache in (*workloads.caches, quotas):
            tasks.start_soon(cache.run)
        yield workloads, quotas


async def soon(check):
    with anyio.fail_after(PATIENCE):
        await eventually(check)


async def add_pod(workloads, manifest):
    deployment = await workloads.deployments.create(manifest)
    await soon(partial(workloads.pods_of, deployment))
    return deployment, workloads.pods_of(deployment)[0]


async def test_under_a_quota_a_larger_pod_takes_its_own_size_and_prices_no_other(space, template, caches):
    def may_have(size):
        """How many pods of this size the group could have, beside those of other sizes."""
        division, fleet = QuotaDivision(), observe_group(group, group.policy(), template.spec_hash, workloads, 0)
        division.observe(list(quotas), count_charged(workloads.pods, workloads, time.time()), 0)
        pods = PodsToCharge(fleet.pod_spec, size / GB or 1, [pod for pod in fleet.pods if pod.size == size])
        share = division.share_for(SetName(group.name, size), pods, QuotaDemand(wanted=100), 0)
        return share and share.pods

    (workloads, quotas), group = caches, template.group
    space.post("resourcequotas", {"metadata": {"name": "q"}, "spec": {"hard": {"requests.memory": "8G"}}})
    until("the quota", lambda: space.status("resourcequotas", "q").get("used"), every=0.05)
    refused = await workloads.deployments.create(template.deployment("refused", 16 * GB))
    await soon(lambda: "exceeded quota" in str(workloads.deployments.get(refused.key).status) and may_have(ORDINARY))
    assert [may_have(size) for size in (ORDINARY, 4 * GB, 16 * GB)] == [8, 2, 0]

    await add_pod(workloads, template.deployment("larger", 4 * GB))
    await add_pod(workloads, template.deployment("ordinary"))
    await soon(lambda: [quota.free for quota in quotas] == [{"requests.memory": 3 * GB}])
    assert [may_have(size) for size in (ORDINARY, 2 * GB, 4 * GB)] == [4, 1, 1]


async def test_an_evicted_larger_pod_keeps_its_size_even_after_its_deployment_has_gone(space, template, caches):
    def evicted():
        view = observe_group(template.group, template.group.policy(), None, workloads, time.time())
        return [each.size for each in view.pods if each.terminating and each.name == pod.name]

    workloads, _ = caches
    deployment, pod = await add_pod(workloads, template.deployment("larger", 4 * GB))
    space.patch("pods", pod.name, {"metadata": {"finalizers": ["example.org/hold"]}})
    space.evict(pod.name)
    await soon(evicted)
    assert evicted() == [4 * GB]
    await workloads.deployments.delete(deployment)
    await soon(lambda: not workloads.deployments.get(deployment.key))
    assert evicted() == [4 * GB]


async def test_a_limit_ranges_defaults_are_known_from_a_larger_pod_alone_and_are_kept_with_no_pod(space, caches):
    limits = [{"type": "Container", "default": {"memory": "1G"}, "defaultRequest": {"memory": "500M"}}]
    space.post("limitranges", {"metadata": {"name": "defaults"}, "spec": {"limits": limits}})
    (workloads, _), template, unknown = caches, template_of(space, unplaced_workers(0)), ResourceRequirements()

    def find(known):
        return observe_group(template.group, template.group.policy(), None, workloads, 0, known).default_memory

    ordinary, _ = await add_pod(workloads, template.deployment("ordinary"))
    defaults = find(unknown)
    assert defaults == ResourceRequirements(limits={"memory": "1G"}, requests={"memory": "500M"})
    await workloads.deployments.delete(ordinary)
    await soon(lambda: not workloads.deployments.get(ordinary.key))
    assert (find(defaults), find(unknown)) == (defaults, unknown)
    await add_pod(workloads, template.deployment("larger", 2 * GB, defaults))
    assert find(unknown) == defaults
