"""Functions for the `run` handler of a worker or a nanny. They travel as text, which every version of Python reads."""

from __future__ import annotations

import pickle
from typing import Any


class _Expression:
    """Unpickles to the value of its source."""

    def __init__(self, source: str) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (self._source,)


def pickled_lambda(source: str) -> bytes:
    return pickle.dumps(_Expression(source), 4)


def pickled_function(module_source: str, name: str) -> bytes:
    return pickled_lambda(f"(lambda scope: exec({module_source!r}, scope) or scope[{name!r}])({{}})")
