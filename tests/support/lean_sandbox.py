"""The tests' sandbox: the real programs, without the APIs and controllers that nothing here uses."""

from dask_sandbox.control_plane import open_sandbox
from harness.audit import AUDIT_FLAGS
from tests.support.forking_kubelet import KUBELET

# Each kind that is served costs a cache in the API server, and a watch by the garbage collector.
UNUSED_GROUPS = ("certificates.k8s.io", "flowcontrol.apiserver.k8s.io", "resource.k8s.io", "storage.k8s.io")
# The admission plugins that need those groups.
UNUSED_PLUGINS = ("DefaultStorageClass", "PersistentVolumeClaimResize")
CONTROLLERS = (
    "clusterrole-aggregation",
    "deployment",
    "disruption",
    "garbage-collector",
    "job",
    "namespace",
    "replicaset",
    "resourcequota",
    "serviceaccount",
)
API_SERVER_FLAGS = {
    "runtime-config": ",".join(f"{group}/v1=false" for group in UNUSED_GROUPS),
    "disable-admission-plugins": ",".join(UNUSED_PLUGINS),
    "enable-priority-and-fairness": "false",
    # Both only check the server against itself.
    "feature-gates": "DeclarativeValidation=false,DetectCacheInconsistency=false",
}
CONTROLLER_FLAGS = {
    "controllers": ",".join(f"{name}-controller" for name in CONTROLLERS),
    # A recount that runs while a pod is being admitted misses that pod, and the quota then admits one too many.
    "resource-quota-sync-period": "24h",
    # With more workers, these act on stale caches more often, and make a quarter more requests.
    **{f"concurrent-{controller}-syncs": 1 for controller in ("deployment", "replicaset", "gc")},
}


def open_lean_sandbox(crds=True):
    return open_sandbox(
        crds=crds,
        kubelet=KUBELET,
        api_server_flags=AUDIT_FLAGS | API_SERVER_FLAGS,
        controller_flags=CONTROLLER_FLAGS,
    )
