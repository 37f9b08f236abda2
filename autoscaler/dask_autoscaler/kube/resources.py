"""The kinds of object that we read and write, and where the API server keeps them."""

from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import quote

from dask_autoscaler.model.objects import Deployment, Object, Pod, ReplicaSet, Secret, Untyped

T = TypeVar("T", bound=Object)
U = TypeVar("U", bound=Object)


@dataclass(frozen=True)
class Resource(Generic[T]):
    """A kind of object: where the API server keeps it, and the model that it is read into."""

    api_version: str
    kind: str
    plural: str
    model: type[T]

    def read_as(self, model: type[U]) -> "Resource[U]":
        return Resource(self.api_version, self.kind, self.plural, model)

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        root = "apis" if "/" in self.api_version else "api"
        parts = [*(("namespaces", namespace) if namespace else ()), self.plural, name, subresource]
        return "/".join(["", root, self.api_version, *(quote(part, safe="") for part in parts if part)])


PODS = Resource("v1", "Pod", "pods", Pod)
SERVICES = Resource("v1", "Service", "services", Untyped)
SECRETS = Resource("v1", "Secret", "secrets", Secret)
NODES = Resource("v1", "Node", "nodes", Object)
EVENTS = Resource("v1", "Event", "events", Object)
DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments", Deployment)
REPLICA_SETS = Resource("apps/v1", "ReplicaSet", "replicasets", ReplicaSet)
LEASES = Resource("coordination.k8s.io/v1", "Lease", "leases", Untyped)
