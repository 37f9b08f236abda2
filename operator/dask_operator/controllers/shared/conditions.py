"""Conditions, and the errors that become them."""

from collections.abc import Iterator
from contextlib import contextmanager

from dask_autoscaler.kube.api import ApiError
from dask_autoscaler.model.objects import Condition
from dask_autoscaler.model.problems import Problem
from dask_autoscaler.model.settings import InvalidSetting
from dask_autoscaler.model.text import plain
from dask_autoscaler.runtime.queue import RetryLater


class Blocked(Exception):
    """Something that only a person can fix. It is shown as `Accepted=False`."""

    def __init__(self, reason: str, message: str, *, retry: bool = False) -> None:
        super().__init__(message)
        self.reason = reason
        # Whether it can end without any change that we watch for, as a quota or a webhook's objection can.
        self.retry = retry

    def retry_if_worthwhile(self) -> None:
        if self.retry:
            raise RetryLater from self


def condition(name: str, holds: bool | None, reason: str, message: str = "") -> Condition:
    return Condition(name, "Unknown" if holds is None else str(holds), reason, plain(message))


def accepted(blocked: Blocked | None) -> Condition:
    return refused("Accepted", blocked) if blocked else condition("Accepted", True, "Accepted")


def refused(name: str, blocked: Blocked) -> Condition:
    return condition(name, False, blocked.reason, str(blocked))


def pods_healthy(problem: Problem | None) -> Condition:
    if problem:
        return condition("PodsHealthy", False, problem.reason, problem.message)
    return condition("PodsHealthy", True, "PodsHealthy")


def ignored_edits(what: str) -> Condition:
    message = f"{what} differs from the spec, whose edits dask-kubernetes ignored: edit that spec again to apply them"
    return condition("UpToDate", False, "IgnoredEdits", message)


@contextmanager
def checking_spec() -> Iterator[None]:
    try:
        yield
    except InvalidSetting as error:
        raise Blocked("InvalidSpec", str(error)) from error


@contextmanager
def writing_child(field: str) -> Iterator[None]:
    """`field` is the part of the spec that the child is made from."""
    try:
        yield
    except ApiError as error:
        if not error.rejected or "being terminated" in str(error):
            raise
        if "exceeded quota" in str(error):
            raise Blocked("QuotaExceeded", str(error), retry=True) from error
        reason = "InvalidSpec" if error.status in (400, 422) else "Rejected"
        raise Blocked(reason, f"Kubernetes rejected what {field} calls for: {error}", retry=True) from error
