"""Turns the API server's JSON into models. An object that does not fit its model becomes `Unreadable`."""

import re
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from dask_autoscaler.kube.objects import Condition, Json, Metadata, Model, Object
from dask_autoscaler.kube.resources import T
from dask_autoscaler.text import plain

V = TypeVar("V")

# The most levels of nesting that we read. A DaskJob has about 20; hundreds overflow the stack in a copy or comparison.
DEEPEST = 64
# Deeper values are cut off. The margin keeps an object that was cut, even inside a list reply, deeper than DEEPEST.
_CUT_DEPTH = 2 * DEEPEST
_STEPS_SHOWN = 12
# Go allows years outside Python's 1 to 9999. They are clamped, so that a Pod or a Deployment is always readable.
_YEAR_TOO_EARLY = re.compile(rb'((?:Time|Timestamp|At)":")(?:0000|-\d+)-\d\d-\d\dT')
_YEAR_TOO_LATE = re.compile(rb'((?:Time|Timestamp|At)":")\d{5,}-\d\d-\d\dT')


class ReadableStatus(Model, frozen=True):
    """The conditions of an unreadable object that can still be read."""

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
    return _decode_or_explain(cut_below(bytes(text), _CUT_DEPTH), model)


def decode_envelope(text: bytes, model: type[V]) -> V:
    """Decode a list or a watch event. msgspec overflows the stack even skipping a very deep value, so those are cut."""
    try:
        return msgspec.json.decode(text, type=model)
    except RecursionError:
        return msgspec.json.decode(cut_below(text, _CUT_DEPTH), type=model)


def _decode_or_explain(text: bytes, model: type[T]) -> T | Unreadable:
    text = _YEAR_TOO_LATE.sub(rb"\g<1>9999-01-01T", _YEAR_TOO_EARLY.sub(rb"\g<1>1970-01-01T", text))
    try:
        found = msgspec.json.decode(text, type=model)
    except msgspec.ValidationError as error:
        cause = str(error)
    else:
        path = _path_too_deep(msgspec.to_builtins(found), ())
        if path is None:
            return found
        cause = f"{_format_path(path)} is nested more than {DEEPEST} deep"
    whole = msgspec.json.decode(text, type=Json)
    return Unreadable(metadata=_readable_metadata(whole), status=_readable_status(whole), cause=plain(cause, 500))


def _path_too_deep(value: object, path: tuple[str | int, ...]) -> tuple[str | int, ...] | None:
    if not isinstance(value, dict | list | tuple):
        return None
    if len(path) >= DEEPEST:
        return path
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return next(filter(None, (_path_too_deep(child, (*path, step)) for step, child in children)), None)


def _format_path(path: tuple[str | int, ...]) -> str:
    """The first steps of the path, ending at a field's name, which is enough for a user to find the value."""
    text = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path[:_STEPS_SHOWN])
    return re.sub(r"(\[\d+\])+$", "", text).removeprefix(".")


def _readable_metadata(whole: Json) -> Metadata:
    fields = whole.get("metadata", {})
    return msgspec.convert(
        {name: value for name, value in fields.items() if _converted({name: value}, Metadata)}, Metadata
    )


def _readable_status(whole: Json) -> ReadableStatus | None:
    if not isinstance(status := whole.get("status"), dict):
        return None
    conditions = _converted(status.get("conditions"), list[Any]) or ()
    return ReadableStatus(tuple(filter(None, (_converted(condition, Condition) for condition in conditions))))


def _converted(value: object, model: type[V]) -> V | None:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(value, model)
    return None


# Nesting is measured and cut in the JSON text, without recursion: the API server stores values 10,000 deep.
_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
_STRINGS = re.compile(_STRING)
_STRINGS_AND_BRACKETS = re.compile(_STRING + rb"|(?P<opens>[\[{])|(?P<closes>[\]}])")
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_ALL_BUT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")


def is_deeper_than(text: bytes, depth: int) -> bool:
    """This runs on every object, so it uses bytes methods and no loop over tokens."""
    if text.count(b"[") + text.count(b"{") <= depth:
        return False
    brackets = _STRINGS.sub(b"", text).translate(_AS_SQUARE, _ALL_BUT_BRACKETS)
    for _ in range(depth):
        brackets = brackets.replace(b"[]", b"")  # removes the innermost level
        if not brackets:
            return False
    return True


def cut_below(text: bytes, depth: int) -> bytes:
    """The same document, with `null` for each array or object that lies deeper than `depth`."""
    kept, kept_from, level = [], 0, 0
    for token in _STRINGS_AND_BRACKETS.finditer(text):
        if token.lastgroup == "opens":
            level += 1
            if level == depth + 1:
                kept.append(text[kept_from : token.start()])
        elif token.lastgroup == "closes":
            level -= 1
            if level == depth:
                kept_from = token.end()
    # A truncated document may end inside a cut. Its tail is dropped, and the result still fails to parse.
    return b"null".join([*kept, text[kept_from:] if level <= depth else b""])
