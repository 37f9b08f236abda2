"""Runs on a worker that is to take copies of results. It is sent as source text, so it may import nothing of ours.

Dask's own transfer fails as a whole if one result cannot be pickled or loaded. It tells nobody, and leaves its
connection broken, so the next task that needs an input from the same worker hangs. Here each result is loaded by
itself, and the connection is our own. A result is still pickled, sent and loaded only once.
"""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Sequence
from typing import Any

from distributed.comm.core import connect
from distributed.comm.utils import from_frames, to_frames


async def fetch_copies(source: str, keys: Sequence[Any], dask_worker: Any) -> list[tuple[Any, bool, str]]:
    """Returns, for each result that could not travel: its key, whether the source could pickle it, and the error."""
    wanted = [key for key in keys if _may_store(dask_worker, key)]
    try:
        reply = await _get_data(dask_worker, source, wanted)
    except OSError:  # the source has gone or cannot be reached, which says nothing about its results
        return []
    if reply["status"] != "OK":
        # The source itself has failed, as when it cannot read a spilled result back. Halving finds which one it is.
        if len(wanted) == 1:
            return [(wanted[0], False, _summary(reply["exception_text"]))]
        halves = wanted[::2], wanted[1::2]
        return [failure for half in halves for failure in await fetch_copies(source, half, dask_worker)]
    values, failures = {}, []
    while reply["data"]:
        key, pickled = reply["data"].popitem()
        try:
            (values[key],) = await from_frames(await to_frames([pickled]))
        except Exception as error:
            was_pickled = not str(error).startswith("Could not serialize")
            failures.append((key, was_pickled, _summary(f"{type(error).__name__}: {error}")))
    _store(dask_worker, values)
    return failures


async def fetch_copies_or_raise(source: str, keys: Sequence[Any], dask_worker: Any) -> None:
    """For the preStop hook, which can read the text of an error but no pickled reply."""
    if failures := await fetch_copies(source, keys, dask_worker):
        key, _, error = failures[0]
        raise pickle.PickleError(f"{key}: {error}")


def reset_transfers(source: str, dask_worker: Any) -> list[Any]:
    """Closes the connections that a failed transfer of Dask's may have broken. Returns the inputs that failed."""
    for comm in dask_worker.rpc.available.get(source, ()):
        comm.abort()
    return [key for key, task in dask_worker.state.tasks.items() if task.state == "error" and task.dependents]


async def _get_data(worker: Any, source: str, keys: list[Any]) -> Any:
    """Dask's `get_data`, with the results left pickled."""
    comm = await connect(source, deserialize=False, **worker.connection_args)
    try:
        while True:
            await comm.write({"op": "get_data", "keys": keys, "who": worker.address})
            reply = await comm.read()
            if reply["status"] != "busy":
                break
            await asyncio.sleep(0.15)
        if reply["status"] == "OK":
            await comm.write("OK")
        return reply
    finally:
        await comm.close()


def _may_store(worker: Any, key: Any) -> bool:
    """A result that the worker is fetching is left to that transfer, whose failure would take our copy with it."""
    task = worker.state.tasks.get(key)
    return task is None or task.state in ("released", "fetch", "missing", "error")


def _store(worker: Any, values: dict[Any, Any]) -> None:
    """The scheduler is told over the worker's own stream, so that it learns of copies and drops in their order."""
    values = {key: value for key, value in values.items() if _may_store(worker, key)}
    worker.update_data(values)
    if stored := [key for key in values if key in worker.data]:
        worker.batched_send({"op": "add-keys", "keys": stored, "stimulus_id": "dask-autoscaler-copy"})


def _summary(error: str) -> str:
    return error.partition("\n")[0][:200]
