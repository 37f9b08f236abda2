"""What the probe's features have in common: a start, an end that undoes it, and failures that stay with the feature."""

from __future__ import annotations

import asyncio
import functools
import inspect
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

EVENT_TOPIC = "dask-autoscaler"
_RESTART_AFTER = 60.0


class Feature:
    """One feature of the probe. It may define any of these hooks, which are not called while it has failed:

    - `add_worker`, `add_client`, `remove_client`, `update_graph`, `log_event` and `restart`, as a `SchedulerPlugin`;
    - `worker_leaving(worker, running)` and `worker_left(record)`, from `exits.py`;
    - `tick()`, ten times a second.
    """

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.on_stop = ExitStack()
        self.failure, self._failed_at = "", 0.0
        self.hears_transitions = False

    def start(self) -> None:
        """Makes the feature's changes to the scheduler, and registers with `on_stop` how to undo each."""

    def transition(self, task: Any, start: str, finish: str, seconds: float | None, worker: str) -> None:
        """Called only within `hearing_transitions`. It runs several times for each task, so it must be quick.

        For a task that has just been computed, `seconds` is how long that took, and `worker` is where.
        """

    @contextmanager
    def hearing_transitions(self) -> Iterator[None]:
        self.hears_transitions = True
        try:
            yield
        finally:
            self.hears_transitions = False

    def attempt(self, step: Callable[..., T], *arguments: Any, **keywords: Any) -> T | None:
        """The step's result, or None if the feature has failed, now or before."""
        try:
            return None if self.failure else step(*arguments, **keywords)
        except Exception as error:
            self.fail(error)
            return None

    def fail(self, error: BaseException) -> None:
        """Stops the feature for a while. A broken hook would otherwise log a traceback for every task."""
        if self.failure:
            return
        self.failure, self._failed_at, self.hears_transitions = repr(error), time.monotonic(), False
        # Undoing the feature may move tasks, which has to wait if Dask is in the middle of a transition.
        asyncio.get_running_loop().call_soon(self._stop_after_failure, error)

    def restart_if_due(self) -> None:
        if self.failure and time.monotonic() > self._failed_at + _RESTART_AFTER:
            self.failure = ""
            self.attempt(self.start)

    def _stop_after_failure(self, error: BaseException) -> None:
        report_failure(self.scheduler, type(self).__name__, error)
        self.on_stop.close()


def report_failure(scheduler: Any, feature: str, error: BaseException) -> None:
    logging.getLogger("distributed.scheduler").error("A part of the dask-autoscaler probe failed", exc_info=error)
    scheduler.log_event(EVENT_TOPIC, {"action": "probe-failed", "part": feature, "error": repr(error)})


@contextmanager
def wrapping(
    feature: Feature, name: str, around: Callable[..., Awaitable[Any]], *, needs_comm: bool = False
) -> Iterator[None]:
    """Has `around(proceed, arguments)` serve one of Dask's handlers, where `await proceed()` runs that handler.

    If `around` itself raises, the feature fails, and the caller gets what Dask's handler alone would have given.
    With `needs_comm`, the arguments have the caller's `comm` even if Dask's handler takes none.
    """

    async def wrapper(*comm: Any, **arguments: Any) -> Any:
        dasks_call: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        async def proceed() -> Any:
            handler = vars(wrapper)["__wrapped__"]
            try:
                # Another version's wrapper, which takes the comm, may be the next in the chain now and gone later.
                reply = handler(*(comm if not needs_comm or _takes_comm(handler) else ()), **arguments)
                dasks_call.set_result(await reply if inspect.isawaitable(reply) else reply)
            except Exception as error:
                dasks_call.set_exception(error)
            return dasks_call.result()

        try:
            if not feature.failure:
                return await around(proceed, {**arguments, "comm": comm[0]} if comm else arguments)
        except Exception as error:
            if not dasks_call.done() or dasks_call.exception() is not error:
                feature.fail(error)
        return dasks_call.result() if dasks_call.done() else await proceed()

    with _standing_in(wrapper, feature.scheduler.handlers[name], feature.scheduler.handlers, name):
        if needs_comm and not _takes_comm(wrapper):
            signature = inspect.signature(wrapper)
            first = inspect.Parameter("comm", inspect.Parameter.POSITIONAL_ONLY)
            vars(wrapper)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
        yield


def _takes_comm(handler: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(handler).parameters), None) == "comm"


@contextmanager
def wrapping_method(feature: Feature, owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Has `around(proceed, *arguments)` stand in for a method of one object of Dask's. Its class is left alone.

    If `around` raises, Dask's method is called by itself, so that must be safe to call twice. The feature then fails,
    unless Dask's method raises too, which shows that the error was not ours.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        proceed = vars(wrapper)["__wrapped__"]
        if feature.failure:
            return proceed(*args, **kwargs)
        try:
            return around(proceed, *args, **kwargs)
        except Exception as error:
            result = proceed(*args, **kwargs)
            feature.fail(error)
            return result

    try:
        with _standing_in(wrapper, getattr(owner, name), vars(owner), name):
            yield
    finally:
        if getattr(vars(owner).get(name), "__func__", None) is getattr(type(owner), name):
            delattr(owner, name)


@contextmanager
def noticing_scatters(feature: Feature, notice: Callable[[Iterable[Any]], None]) -> Iterator[None]:
    """Calls `notice` with the keys of scattered data, which reaches memory with no transition, and so with no hook.

    A scatter ends in `update_data`. Wrapping the handler `scatter` would miss one that is already under way.
    """

    def around_method(proceed: Callable[..., None], **arguments: Any) -> None:
        proceed(**arguments)
        notice(arguments["who_has"])

    async def around_handler(proceed: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> None:
        await proceed()
        notice(arguments["who_has"])

    # A direct scatter calls the handler, which Dask has bound to its own method.
    direct_scatters = wrapping(feature, "update_data", around_handler)
    with direct_scatters, wrapping_method(feature, feature.scheduler, "update_data", around_method):
        yield


@contextmanager
def _standing_in(wrapper: Any, wrapped: Any, functions: dict[str, Any], name: str) -> Iterator[None]:
    """Several wrappers of one function form a chain of `__wrapped__`, which they may leave in any order."""
    functions[name] = functools.update_wrapper(wrapper, wrapped)
    # Dask passes `comm` to a handler whose first parameter has that name. Before 3.10.9 and 3.11.1, Python follows
    # `__wrapped__` through a decorated bound method to its plain function, and reports `self` as the first.
    wrapper.__signature__ = inspect.signature(wrapped)
    try:
        yield
    finally:
        holder: Any = functions
        key = name
        while holder.get(key) is not wrapper and hasattr(holder.get(key), "__wrapped__"):
            holder, key = vars(holder[key]), "__wrapped__"
        if holder.get(key) is wrapper:
            holder[key] = wrapper.__wrapped__
