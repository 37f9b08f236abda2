"""Counts pod time from the API server, independently of the operator's own records."""

import threading
import time
from collections.abc import Callable, Sized

from harness.space import Space


class PodBill(threading.Thread):
    """Adds up how long each worker Deployment exists while this is entered. The first `free` are not counted.

    `list_workers` is for an operator that makes no Deployments.
    """

    def __init__(self, space: Space, free: int = 0, list_workers: Callable[[], Sized] | None = None) -> None:
        super().__init__(daemon=True)
        self.worker_seconds = 0.0
        self._list_workers, self._free, self._closed = list_workers or space.deployments, free, threading.Event()

    def __enter__(self) -> "PodBill":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.join()

    def run(self) -> None:
        last = time.monotonic()
        while not self._closed.wait(0.25):
            before, last = last, time.monotonic()
            self.worker_seconds += max(len(self._list_workers()) - self._free, 0) * (last - before)
