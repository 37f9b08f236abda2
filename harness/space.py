"""A namespace of its own for one test."""

import json
import uuid
from contextlib import ExitStack, contextmanager

from distributed import Client

from harness import specs
from harness.waiting import until

_GROUPS = {
    "deployments": "apis/apps/v1",
    "replicasets": "apis/apps/v1",
    "leases": "apis/coordination.k8s.io/v1",
    "horizontalpodautoscalers": "apis/autoscaling/v2",
}
_CUSTOM = ("daskjobs", "daskclusters", "daskautoscalers", "daskworkergroups")


class Refused(Exception):
    pass


class Space(ExitStack):
    def __init__(self, sandbox):
        super().__init__()
        self.sandbox, self.name = sandbox, f"t-{uuid.uuid4().hex[:8]}"
        self._http = self.enter_context(sandbox.client())
        self._audit_offset = sandbox.audit_log.stat().st_size
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        self.callback(self._empty)
        until("the default service account", lambda: self.find("serviceaccounts", "default"))

    def call(self, method, path, body=None, **params):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self._http.request(method, path, json=body, params=params, headers={"Content-Type": kind})
        if not reply.is_success:
            raise Refused(reply.json()["message"])
        return reply.json()

    def path(self, plural, name=""):
        group = "apis/kubernetes.dask.org/v1" if plural in _CUSTOM else _GROUPS.get(plural, "api/v1")
        return f"/{group}/namespaces/{self.name}/{plural}/{name}".rstrip("/")

    def list(self, plural, labels=""):
        return self.call("GET", self.path(plural), labelSelector=labels)["items"]

    def count(self, plural):
        """Without fetching them all."""
        page = self.call("GET", self.path(plural), limit=1)
        return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)

    def names(self, plural, labels=""):
        return {each["metadata"]["name"] for each in self.list(plural, labels)}

    def get(self, plural, name):
        return self.call("GET", self.path(plural, name))

    def find(self, plural, name):
        reply = self._http.get(self.path(plural, name))
        return None if reply.status_code == 404 else reply.raise_for_status().json()

    def post(self, plural, body):
        return self.call("POST", self.path(plural), body, fieldValidation="Strict")

    def patch(self, plural, name, change):
        return self.call("PATCH", self.path(plural, name), change, fieldValidation="Strict")

    def delete(self, plural, name):
        return self.call("DELETE", self.path(plural, name))

    def kubectl(self, *arguments, stdin=""):
        return self.sandbox.kubectl(*arguments, f"--namespace={self.name}", stdin=stdin)

    def create(self, kind, name, spec, **metadata):
        body = {"apiVersion": "kubernetes.dask.org/v1", "kind": kind, "metadata": {"name": name, **metadata}}
        return self.post(f"{kind.lower()}s", body | {"spec": spec})

    def cluster(self, workers, scheduler=None, name="c", metadata=None, **spec):
        parts = {"worker": workers, "scheduler": scheduler or specs.scheduler()}
        return self.create("DaskCluster", name, parts | spec, **metadata or {})

    def group(self, name, workers, cluster="c"):
        return self.create("DaskWorkerGroup", name, {"cluster": cluster, "worker": workers})

    def autoscale(self, minimum, maximum, name="c", cluster="c", **spec):
        return self.create("DaskAutoscaler", name, {"cluster": cluster, "minimum": minimum, "maximum": maximum, **spec})

    def edit(self, name="c", **spec):
        return self.patch("daskclusters", name, {"spec": spec})

    def scale(self, replicas, group="c-default"):
        self.patch("daskworkergroups", group, {"spec": {"worker": {"replicas": replicas}}})

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.call("POST", self.path("pods", f"{pod}/eviction"), eviction)

    def replicas(self, group="c-default"):
        return self.get("daskworkergroups", group)["spec"]["worker"]["replicas"]

    def deployments(self, group="c-default"):
        return self.names("deployments", f"dask.org/workergroup-name={group}")

    def pods(self, group="c-default"):
        return self.list("pods", f"dask.org/workergroup-name={group}")

    def scheduler_pods(self, cluster="c"):
        return self.list("pods", f"dask.org/cluster-name={cluster},dask.org/component=scheduler")

    def status(self, plural="daskclusters", name="c"):
        return (self.find(plural, name) or {}).get("status", {})

    def wait_for(self, plural, name, condition, status, reason=None, saying=""):
        """Return the condition's message, once it is as described."""

        def matching():
            found = next(
                (each for each in self.status(plural, name).get("conditions", ()) if each["type"] == condition), {}
            )
            wanted = found.get("status") == str(status) and reason in (None, found.get("reason"))
            return wanted and saying in found.get("message", "") and found

        return until(f"{name} to be {condition}={status} {reason or ''} {saying}", matching).get("message", "")

    def wait_for_size(self, size, group="c-default"):
        until(f"{size} Deployments and pods", lambda: len(self.deployments(group)) == len(self.pods(group)) == size)

    def wait_for_reason(self, saying, autoscaler="c"):
        until(f"the reason {saying!r}", lambda: saying in self.status("daskautoscalers", autoscaler).get("reason", ""))
        return self.status("daskautoscalers", autoscaler)

    def events(self, reason):
        return [event["message"] for event in self.list("events") if event["reason"] == reason]

    def wait_for_events(self, reason, count=1):
        until(f"{count} {reason} Events", lambda: len(self.events(reason)) >= count)
        return self.events(reason)

    def scheduler_ip(self, cluster="c", labels=None):
        def running():
            pods = self.list("pods", labels) if labels else self.scheduler_pods(cluster)
            live = (each for each in pods if "deletionTimestamp" not in each["metadata"])
            return next((each["status"]["podIP"] for each in live if each["status"]["phase"] == "Running"), None)

        return until("the scheduler's pod", running)

    def connect(self, workers, cluster="c", labels=None, address="tcp://{}:8786", **options):
        address = address.format(self.scheduler_ip(cluster, labels))
        client = Client(address, timeout=90, set_as_default=False, **options)
        self.callback(client.close)
        until(f"{workers} workers", lambda: len(client.nthreads()) >= workers)
        return client

    @contextmanager
    def api_server_down(self):
        self.sandbox.stop_api_server()
        try:
            yield
        finally:
            self.sandbox.start_api_server()
            self.sandbox.restart_controllers()

    def requests(self):
        """What the programs under test have asked of the API server here, from its audit log."""
        with self.sandbox.audit_log.open() as log:
            log.seek(self._audit_offset)
            entries = [json.loads(line) for line in log if self.name in line and line.endswith("\n")]
        ours = (each for each in entries if each.get("userAgent") == "dask-autoscaler" and each["verb"] != "watch")
        return [each for each in ours if each.get("objectRef", {}).get("namespace") == self.name]

    def wait_until_quiet(self, seconds=4):
        """Until no request has come for longer than a status write can be put off."""
        counts = []

        def quiet():
            counts.append(len(self.requests()))
            return len(counts) > 2 * seconds and counts[-1] == counts[-1 - 2 * seconds]

        until("the requests to stop", quiet, every=0.5)

    def describe(self):
        """For the report of a test that has failed."""
        statuses = [f"{each['metadata']['name']}: {each.get('status')}" for kind in _CUSTOM for each in self.list(kind)]
        logs = sorted((self.sandbox.directory / "pods" / self.name).glob("*/*.log"))
        tails = [f"--- {log.parent.name}/{log.name}\n{log.read_text()[-1200:]}" for log in logs[:6]]
        return "\n".join([*statuses, self.kubectl("get", "pods"), *tails])

    def _empty(self):
        """Deleting the namespace would wait out grace periods, and cost more than most tests."""
        for plural in _CUSTOM:
            for each in self.list(plural):
                if each["metadata"].get("finalizers"):
                    self.patch(plural, each["metadata"]["name"], {"metadata": {"finalizers": None}})
        for plural in (*_CUSTOM, "deployments", "replicasets", "pods"):
            self._http.delete(self.path(plural), params={"gracePeriodSeconds": 0})
