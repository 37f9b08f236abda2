"""The Helm chart, rendered by Helm."""

import json
import subprocess

import yaml

from dask_sandbox.binaries import ensure_kubernetes
from harness.specs import CHART

RELEASE = "dask-autoscaler"


def helm(*arguments, values=None):
    command = [ensure_kubernetes() / "helm", *map(str, arguments), "--values=-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render(namespace="default", **values):
    done = helm("template", RELEASE, CHART, f"--namespace={namespace}", "--kube-version=1.34.0", values=values)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.load_all(done.stdout, yaml.CSafeLoader) if each]


def grant(sandbox, namespace="default", **values):
    """Apply the chart's service account and roles, and return a token for them."""
    access = [
        each for each in render(namespace, **values) if each["kind"] == "ServiceAccount" or "Role" in each["kind"]
    ]
    with sandbox.client() as client:  # kubectl would take a second of CPU
        as_apply = {"params": {"fieldManager": "tests"}, "headers": {"Content-Type": "application/apply-patch+yaml"}}
        for manifest in access:
            client.patch(path_of(manifest), json=manifest, **as_apply).raise_for_status()
        request = {"spec": {"expirationSeconds": 24 * 3600}}
        reply = client.post(f"/api/v1/namespaces/{namespace}/serviceaccounts/{RELEASE}/token", json=request)
        return reply.raise_for_status().json()["status"]["token"]


def path_of(manifest):
    version, metadata = manifest["apiVersion"], manifest["metadata"]
    group = f"apis/{version}" if "/" in version else f"api/{version}"
    namespace = f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
    return f"/{group}{namespace}/{manifest['kind'].lower()}s/{metadata['name']}"


def grant_operator(sandbox):
    """The token of an operator that may watch all namespaces."""
    return grant(sandbox, rbac={"tlsSecretNames": ["operator-tls"]})
