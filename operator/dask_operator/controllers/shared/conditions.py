"""Builds status conditions, and turns errors in a spec into `Accepted=False`."""

from collections.abc import Iterator
from contextlib import contextmanager

from dask_autoscaler.kube.api import ApiError
from dask_autoscaler.kube.objects import Condition, find_condition
from dask_autoscaler.problems import Problem
from dask_autoscaler.runtime.queue import RetryLater
from dask_autoscaler.settings import InvalidSetting
from dask_autoscaler.text import plain


class NotAccepted(Exception):
    """The spec cannot be carried out until someone fixes something. Shown as `Accepted=False`."""

    def __init__(self, reason: str, message: str, *, retry: bool = False) -> None:
        super().__init__(message)
        self.reason = reason
        # Whether the cause can go away without a watch event, as a full quota or a webhook's denial can.
        self.retry = retry

    def raise_if_retryable(self) -> None:
        if self.retry:
            raise RetryLater from self


def condition(name: str, holds: bool | None, reason: str, message: str = "") -> Condition:
    return Condition(name, "Unknown" if holds is None else str(holds), reason, plain(message))


def find_false(conditions: tuple[Condition, ...], name: str) -> Condition | None:
    found = find_condition(conditions, name)
    return found if found and found.status == "False" else None


def accepted(refusal: NotAccepted | None) -> Condition:
    return refused("Accepted", refusal) if refusal else condition("Accepted", True, "Accepted")


def refused(name: str, refusal: NotAccepted) -> Condition:
    return condition(name, False, refusal.reason, str(refusal))


def pods_healthy(problem: Problem | None) -> Condition:
    if problem:
        return condition("PodsHealthy", False, problem.reason, problem.message)
    return condition("PodsHealthy", True, "PodsHealthy")


def ignored_edits(what: str) -> Condition:
    message = f"{what} differs from the spec because dask-kubernetes ignored an edit: edit the spec again to apply it"
    return condition("UpToDate", False, "IgnoredEdits", message)


def exceeds_quota(error: ApiError) -> bool:
    """Kubernetes gives this rejection no reason of its own, so only its message tells."""
    return "exceeded quota" in str(error)


@contextmanager
def checking_spec() -> Iterator[None]:
    try:
        yield
    except InvalidSetting as error:
        raise NotAccepted("InvalidSpec", str(error)) from error


@contextmanager
def writing_child(field: str) -> Iterator[None]:
    """Raises `NotAccepted` if the API server rejects a child. `field` is the part of the spec that defines it."""
    try:
        yield
    except ApiError as error:
        if not error.rejected or "being terminated" in str(error):
            raise
        if exceeds_quota(error):
            raise NotAccepted("QuotaExceeded", str(error), retry=True) from error
        reason = "InvalidSpec" if error.status in (400, 422) else "Rejected"
        raise NotAccepted(reason, f"Kubernetes rejected an object made from {field}: {error}", retry=True) from error
