"""Groups for a cache to hold, and values too deep for Python's own `json`."""

import json
from functools import partial

import anyio

from dask_autoscaler.kube.objects import Key
from harness.specs import unplaced_workers
from harness.waiting import until

# With the levels above it, this is just within what the API server stores.
DEEPEST_STORED = 9_980
DEEP = "a deep value goes here"


async def eventually(what, check):
    return await anyio.to_thread.run_sync(partial(until, what, check, every=0.01), abandon_on_cancel=True)


def key(space, name="g"):
    return Key(space.name, name)


def manifest(space, name="g", replicas=0, **metadata):
    spec = {"cluster": "c", "worker": unplaced_workers(replicas)}
    return {"metadata": {"namespace": space.name, "name": name, **metadata}, "spec": spec}


def replicas(cache, space, name="g"):
    found = cache.get(key(space, name))
    return found and found.spec.worker.replicas


def deep_workers(count):
    return unplaced_workers(count, env={"X": DEEP})


def nested(document, depth=0, opening="[", core="", closing="]"):
    return json.dumps(document).replace(json.dumps(DEEP), opening * depth + core + closing * depth).encode()


def send(space, method, path, document=None, *nesting):
    """Returns the reply's text, in which `in` can look."""
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    with space.sandbox.client() as client:
        reply = client.request(
            method, path, content=document and nested(document, *nesting), headers={"Content-Type": kind}
        )
    assert reply.is_success, reply.text[:500]
    return reply.text


def create_deep(space, kind, name, spec, depth=DEEPEST_STORED, **metadata):
    document = {"apiVersion": "kubernetes.dask.org/v1", "kind": kind, "metadata": {"name": name, **metadata}}
    send(space, "POST", space.path(f"{kind.lower()}s"), document | {"spec": spec}, depth)


def make_deep(space, plural, name, spec, depth=DEEPEST_STORED):
    send(space, "PATCH", space.path(plural, name), {"spec": spec}, depth)
