"""Turns the API server's JSON into models. No object that it will store makes that raise."""

import re
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from dask_autoscaler.kube.nesting import cut_below, is_deeper_than
from dask_autoscaler.kube.resources import T
from dask_autoscaler.model.objects import Condition, Json, Metadata, Model, Object
from dask_autoscaler.model.text import plain

V = TypeVar("V")

# A DaskJob's pod specs reach about 20. Some hundreds would overflow the stack in a copy or a comparison.
DEEPEST = 64
# So far below DEEPEST that what has been cut, even as part of a page, is still too deep.
_CUT_DEPTH = 2 * DEEPEST
_STEPS_SHOWN = 12
# Go writes years that Python's dates lack. Nothing else keeps a built-in kind from fitting its model.
_YEAR_TOO_EARLY = re.compile(rb'((?:Time|Timestamp|At)":")(?:0000|-\d+)-\d\d-\d\dT')
_YEAR_TOO_LATE = re.compile(rb'((?:Time|Timestamp|At)":")\d{5,}-\d\d-\d\dT')


class ReadableStatus(Model, frozen=True):
    """Those of an unreadable object's conditions that can be read."""

    conditions: tuple[Condition, ...] = ()


class Unreadable(Object, frozen=True, kw_only=True):
    """What is known of an object that does not fit its model. `status` is None where it has none."""

    cause: str
    status: ReadableStatus | None = None


def decode_object(text: bytes | msgspec.Raw, model: type[T]) -> T | Unreadable:
    """Only the fields that `model` has can make an object unreadable. Raises only if `text` is not JSON."""
    with suppress(RecursionError, msgspec.ValidationError):
        found = msgspec.json.decode(text, type=model)
        if not is_deeper_than(msgspec.json.encode(found), DEEPEST):
            return found
    return _decode_odd_object(cut_below(bytes(text), _CUT_DEPTH), model)


def decode_envelope(text: bytes, model: type[V]) -> V:
    """For a reply that holds objects. Even skipping a deep value overflows the stack, so then those are cut off."""
    try:
        return msgspec.json.decode(text, type=model)
    except RecursionError:
        return msgspec.json.decode(cut_below(text, _CUT_DEPTH), type=model)


def _decode_odd_object(text: bytes, model: type[T]) -> T | Unreadable:
    text = _YEAR_TOO_LATE.sub(rb"\g<1>9999-01-01T", _YEAR_TOO_EARLY.sub(rb"\g<1>1970-01-01T", text))
    try:
        found = msgspec.json.decode(text, type=model)
    except msgspec.ValidationError as error:
        cause = str(error)
    else:
        path = _path_too_deep(msgspec.to_builtins(found), ())
        if path is None:
            return found
        cause = f"{_spell(path)} is nested more than {DEEPEST} deep"
    whole = msgspec.json.decode(text, type=Json)
    return Unreadable(metadata=_readable_metadata(whole), status=_readable_status(whole), cause=plain(cause, 500))


def _path_too_deep(value: object, path: tuple[str | int, ...]) -> tuple[str | int, ...] | None:
    if not isinstance(value, dict | list | tuple):
        return None
    if len(path) >= DEEPEST:
        return path
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return next(filter(None, (_path_too_deep(child, (*path, step)) for step, child in children)), None)


def _spell(path: tuple[str | int, ...]) -> str:
    """Its start, up to a field's name: enough to find the value by."""
    spelt = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path[:_STEPS_SHOWN])
    return re.sub(r"(\[\d+\])+$", "", spelt).removeprefix(".")


def _readable_metadata(whole: Json) -> Metadata:
    fields = whole.get("metadata", {})
    return msgspec.convert({name: value for name, value in fields.items() if _fit({name: value}, Metadata)}, Metadata)


def _readable_status(whole: Json) -> ReadableStatus | None:
    if not isinstance(status := whole.get("status"), dict):
        return None
    conditions = _fit(status.get("conditions"), list[Any]) or ()
    return ReadableStatus(tuple(filter(None, (_fit(each, Condition) for each in conditions))))


def _fit(value: object, model: type[V]) -> V | None:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(value, model)
    return None
