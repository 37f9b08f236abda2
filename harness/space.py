"""One test's namespace, with shortcuts to create, read and wait for the objects in it."""

import json
import time
import uuid
from contextlib import ExitStack, suppress
from typing import Any

from distributed import Client

from dask_autoscaler.kube.decoding import decode_envelope
from dask_autoscaler.kube.objects import Json, instant
from dask_sandbox.control_plane import Sandbox
from dask_sandbox.kubelet import NODE
from harness import specs
from harness.audit import audit_log
from harness.waiting import until

_GROUPS = {
    "deployments": "apis/apps/v1",
    "replicasets": "apis/apps/v1",
    "roles": "apis/rbac.authorization.k8s.io/v1",
    "rolebindings": "apis/rbac.authorization.k8s.io/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "leases": "apis/coordination.k8s.io/v1",
    "horizontalpodautoscalers": "apis/autoscaling/v2",
    "daskusagerecords": "apis/kubernetes.dask.org/v1",
}
_CUSTOM = ("daskjobs", "daskclusters", "daskautoscalers", "daskworkergroups")

# Within `Space`, `list` is the method.
Objects = list[Json]
Messages = list[str]


class Refused(Exception):
    """The API server refused a request. The message is the server's."""


class Space(ExitStack):
    """A new namespace, used as the sandbox's administrator. Leaving closes what was entered here, and empties it."""

    def __init__(self, sandbox: Sandbox, *, leave_full: bool = False) -> None:
        """`leave_full` is for a sandbox that is about to be stopped: emptying 1,000 clusters takes minutes."""
        super().__init__()
        self.sandbox, self.name = sandbox, f"t-{uuid.uuid4().hex[:8]}"
        self._http = self.enter_context(sandbox.client())
        self._audit_offset = audit_log(sandbox).stat().st_size
        self._audit: Objects = []
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        if not leave_full:
            self.callback(self._empty)
        until("the default service account", lambda: self.find("serviceaccounts", "default"), every=0.02)

    def call(self, method: str, path: str, body: object = None, **params: str | int) -> Json:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self._http.request(method, path, json=body, params=params, headers={"Content-Type": kind})
        if not reply.is_success:
            raise Refused(reply.json()["message"])
        return decode_envelope(reply.content, Json)

    def path(self, plural: str, name: str = "") -> str:
        group = "apis/kubernetes.dask.org/v1" if plural in _CUSTOM else _GROUPS.get(plural, "api/v1")
        return f"/{group}/namespaces/{self.name}/{plural}/{name}".rstrip("/")

    def list(self, plural: str, labels: str = "") -> Objects:
        return list(self.call("GET", self.path(plural), labelSelector=labels)["items"])

    def count(self, plural: str) -> int:
        """Count the objects without fetching them all."""
        page = self.call("GET", self.path(plural), limit=1)
        return len(page["items"]) + int(page["metadata"].get("remainingItemCount", 0))

    def names(self, plural: str, labels: str = "") -> set[str]:
        return {each["metadata"]["name"] for each in self.list(plural, labels)}

    def get(self, plural: str, name: str) -> Json:
        return self.call("GET", self.path(plural, name))

    def find(self, plural: str, name: str) -> Json | None:
        reply = self._http.get(self.path(plural, name))
        return None if reply.status_code == 404 else decode_envelope(reply.raise_for_status().content, Json)

    def post(self, plural: str, body: Json) -> Json:
        return self.call("POST", self.path(plural), body, fieldValidation="Strict")

    def patch(self, plural: str, name: str, change: Json) -> Json:
        return self.call("PATCH", self.path(plural, name), change, fieldValidation="Strict")

    def delete(self, plural: str, name: str) -> Json:
        return self.call("DELETE", self.path(plural, name))

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return self.sandbox.kubectl(*arguments, f"--namespace={self.name}", stdin=stdin)

    def token(self, service_account: str) -> str:
        reply = self.call("POST", self.path("serviceaccounts", f"{service_account}/token"), {"spec": {}})
        return str(reply["status"]["token"])

    def create(self, kind: str, name: str, spec: Json, **metadata: object) -> Json:
        body = {"apiVersion": "kubernetes.dask.org/v1", "kind": kind, "metadata": {"name": name, **metadata}}
        return self.post(f"{kind.lower()}s", body | {"spec": spec})

    def cluster(
        self,
        workers: Json,
        scheduler: Json | None = None,
        name: str = "c",
        metadata: Json | None = None,
        **spec: object,
    ) -> Json:
        parts = {"worker": workers, "scheduler": scheduler or specs.scheduler()}
        return self.create("DaskCluster", name, parts | spec, **metadata or {})

    def group(self, name: str, workers: Json, cluster: str = "c") -> Json:
        return self.create("DaskWorkerGroup", name, {"cluster": cluster, "worker": workers})

    def autoscale(
        self, minimum: int | None, maximum: int | None, name: str = "c", cluster: str = "c", **spec: object
    ) -> Json:
        return self.create("DaskAutoscaler", name, {"cluster": cluster, "minimum": minimum, "maximum": maximum, **spec})

    def edit(self, name: str = "c", **spec: object) -> Json:
        return self.patch("daskclusters", name, {"spec": spec})

    def scale(self, replicas: int, group: str = "c-default") -> None:
        self.patch("daskworkergroups", group, {"spec": {"worker": {"replicas": replicas}}})

    def evict(self, pod: str) -> None:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.call("POST", self.path("pods", f"{pod}/eviction"), eviction)

    @property
    def on_scarce_node(self) -> Json:
        """Pod fields that leave a pod unschedulable until `provide_node` is called."""
        return {"nodeSelector": {self.name: "true"}}

    def provide_node(self) -> None:
        """The label is named after this namespace, so no other test's pods are affected."""
        self.call("PATCH", f"/api/v1/nodes/{NODE}", {"metadata": {"labels": self.on_scarce_node["nodeSelector"]}})

    def withdraw_node(self) -> None:
        """Pods that have the node keep it."""
        self.call("PATCH", f"/api/v1/nodes/{NODE}", {"metadata": {"labels": {self.name: None}}})

    @property
    def on_own_nodes(self) -> Json:
        """Pod fields for the nodes of `add_node`, which are filled one after another."""
        return {"nodeSelector": {"namespace": self.name}}

    def add_node(self, name: str, pods: int = 100, labels: dict[str, str] | None = None) -> str:
        """Returns the node's full name."""
        metadata = {"name": f"{self.name}-{name}", "labels": self.on_own_nodes["nodeSelector"] | (labels or {})}
        self.call("POST", "/api/v1/nodes", {"metadata": metadata, "status": {"allocatable": {"pods": str(pods)}}})
        self.callback(self.call, "DELETE", f"/api/v1/nodes/{metadata['name']}")
        return str(metadata["name"])

    def silence_kubelet(self, node: str) -> None:
        """Turns the node NotReady, as Kubernetes does after 50 s with no word from it. Its pods run on."""
        unknown = {"type": "Ready", "status": "Unknown", "lastTransitionTime": instant(time.time() + 1).isoformat()}
        self.call("PATCH", f"/api/v1/nodes/{node}/status", {"status": {"conditions": [unknown]}})

    def replicas(self, group: str = "c-default") -> int:
        return int(self.get("daskworkergroups", group)["spec"]["worker"]["replicas"])

    def deployments(self, group: str = "c-default") -> set[str]:
        return self.names("deployments", f"dask.org/workergroup-name={group}")

    def pods(self, group: str = "c-default") -> Objects:
        return self.list("pods", f"dask.org/workergroup-name={group}")

    def scheduler_pods(self, cluster: str = "c") -> Objects:
        return self.list("pods", f"dask.org/cluster-name={cluster},dask.org/component=scheduler")

    def status(self, plural: str = "daskclusters", name: str = "c") -> Json:
        return dict((self.find(plural, name) or {}).get("status", {}))

    def wait_for(
        self, plural: str, name: str, condition: str, status: bool | str, reason: str | None = None, saying: str = ""
    ) -> str:
        """Return the condition's message, once its status, reason and message match."""

        def matching() -> Json | None:
            found: Json = next(
                (each for each in self.status(plural, name).get("conditions", ()) if each["type"] == condition), {}
            )
            wanted = found.get("status") == str(status) and reason in (None, found.get("reason"))
            return found if wanted and saying in found.get("message", "") else None

        return str(until(f"{name} to be {condition}={status} {reason or ''} {saying}", matching).get("message", ""))

    def wait_for_size(self, size: int, group: str = "c-default") -> None:
        until(f"{size} Deployments and pods", lambda: len(self.deployments(group)) == len(self.pods(group)) == size)

    def wait_for_reason(self, saying: str, autoscaler: str = "c") -> Json:
        until(f"the reason {saying!r}", lambda: saying in self.status("daskautoscalers", autoscaler).get("reason", ""))
        return self.status("daskautoscalers", autoscaler)

    def events(self, reason: str) -> Messages:
        return [event["message"] for event in self.list("events") if event["reason"] == reason]

    def wait_for_events(self, reason: str, count: int = 1) -> Messages:
        until(f"{count} {reason} Events", lambda: len(self.events(reason)) >= count)
        return self.events(reason)

    def scheduler_ip(self, cluster: str = "c", labels: str | None = None) -> str:
        def running() -> str | None:
            pods = self.list("pods", labels) if labels else self.scheduler_pods(cluster)
            live = (each for each in pods if "deletionTimestamp" not in each["metadata"])
            return next((each["status"]["podIP"] for each in live if each["status"]["phase"] == "Running"), None)

        return until("the scheduler's pod", running)

    def connect(
        self,
        workers: int,
        cluster: str = "c",
        labels: str | None = None,
        address: str = "tcp://{}:8786",
        **options: Any,
    ) -> Client:
        address = address.format(self.scheduler_ip(cluster, labels))
        client = Client(address, timeout=90, set_as_default=False, **options)
        self.callback(client.close)
        until(f"{workers} workers", lambda: len(client.nthreads()) >= workers)
        return client

    def requests(self, for_records: bool = False) -> Objects:
        """Our programs' requests in this namespace, from the audit log: those for usage records, or all others."""
        with audit_log(self.sandbox).open("rb") as log:
            log.seek(self._audit_offset)
            complete_lines = log.read().rpartition(b"\n")[0]
        self._audit_offset += len(complete_lines)
        self._audit += (json.loads(line) for line in complete_lines.splitlines() if self.name.encode() in line)
        ours = (each for each in self._audit if each.get("userAgent") == "dask-autoscaler" and each["verb"] != "watch")
        here = (each for each in ours if each.get("objectRef", {}).get("namespace") == self.name)
        return [each for each in here if (each["objectRef"]["resource"] == "daskusagerecords") == for_records]

    def wait_until_quiet(self, seconds: int = 4) -> None:
        """Wait until `seconds` pass with no request. The default outlasts the longest debounce of a status write."""
        counts: list[int] = []

        def quiet() -> bool:
            counts.append(len(self.requests()))
            return len(counts) > 2 * seconds and counts[-1] == counts[-1 - 2 * seconds]

        until("the requests to stop", quiet, every=0.5)

    def describe(self) -> str:
        """The statuses, Events, pods and pod logs, for the report of a test that has failed."""
        statuses = [f"{each['metadata']['name']}: {each.get('status')}" for kind in _CUSTOM for each in self.list(kind)]
        logs = sorted((self.sandbox.directory / "pods" / self.name).glob("*/*.log"))
        tails = [f"--- {log.parent.name}/{log.name}\n{log.read_text()[-1200:]}" for log in logs[:6]]
        events = [f"Event {each['reason']}: {each['message']}" for each in self.list("events")]
        return "\n".join([*statuses, *events, self.kubectl("get", "pods"), *tails])

    def _empty(self) -> None:
        """Delete what runs here. Deleting the namespace would wait out grace periods, which is slower."""

        def is_empty() -> bool:
            """Deletes what it finds. Controllers re-create children until the owner has gone, so once is not enough."""
            found = False
            for plural in (*_CUSTOM, "deployments", "replicasets", "pods"):
                reply = self._http.delete(self.path(plural), params={"gracePeriodSeconds": 0})
                if reply.status_code == 404:  # this sandbox has no CRDs
                    continue
                for each in decode_envelope(reply.raise_for_status().content, Json)["items"] or ():
                    found = True
                    if each["metadata"].get("finalizers"):
                        with suppress(Refused):  # its controller has removed the finalizer first
                            self.patch(plural, each["metadata"]["name"], {"metadata": {"finalizers": None}})
            return not found

        until("the namespace to be empty", is_empty, every=0.05)
