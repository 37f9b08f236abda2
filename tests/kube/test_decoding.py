"""No object makes decoding raise, and what it returns is safe to copy and compare."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_autoscaler.kube.decoding import DEEPEST, Unreadable, cut_below, decode_envelope, decode_object, is_deeper_than
from dask_autoscaler.kube.objects import Untyped
from dask_operator.resources.job import Job
from dask_operator.resources.workergroup import WorkerGroup
from tests.kube.objects import DEEP, nested

METADATA = {"name": "a", "uid": "u", "resourceVersion": "7", "finalizers": ["example.com/hold"]}
AWKWARD_TEXT = st.text('[]{}"\\a', max_size=5)
DOCUMENTS = st.recursive(
    AWKWARD_TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD_TEXT, inner, max_size=3),
    max_leaves=8,
)


def cut(value, depth):
    if isinstance(value, str):
        return value
    if depth == 0:
        return None
    if isinstance(value, list):
        return [cut(each, depth - 1) for each in value]
    return {name: cut(each, depth - 1) for name, each in value.items()}


@given(DOCUMENTS, st.integers(1, 3))
def test_brackets_and_quotes_within_strings_are_not_nesting(document, depth):
    text = json.dumps(document).encode()
    assert json.loads(cut_below(text, depth)) == cut(document, depth)
    assert is_deeper_than(text, depth) == (cut(document, depth) != document)


# Around 1,000 each step overflows in its turn: skipping, decoding, encoding.
@pytest.mark.parametrize("depth", [DEEPEST + 1, 300, *range(900, 1001, 20), 10_000])
def test_deep_nesting_is_unreadable_where_the_model_keeps_it_and_harmless_elsewhere(depth):
    for shape in (("[", "", "]"), ('{"a":', "1", "}")):
        kept = decode_object(nested({"metadata": METADATA, "spec": {"x": DEEP}}, depth - 2, *shape), Untyped)
        assert kept.cause.startswith("spec.x")
        assert (kept.name, kept.version, kept.metadata.finalizers) == ("a", 7, ("example.com/hold",))
        skipped = decode_object(nested({"metadata": METADATA | {"x": DEEP}}, depth, *shape), Untyped)
        assert isinstance(skipped, Untyped)


def test_nesting_up_to_the_bound_is_read():
    assert isinstance(decode_object(nested({"metadata": {}, "spec": {"x": DEEP}}, DEEPEST - 2), Untyped), Untyped)


def test_a_page_that_breaks_off_within_a_deep_value_is_an_error():
    with pytest.raises(msgspec.DecodeError):
        decode_envelope(b"[" * 5000, list[msgspec.Raw])


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"spec": None}, "$.spec"),
        ({"spec": {"cluster": "c"}}, "missing required field `worker`"),
        ({"spec": {"cluster": "c", "worker": {"spec": {}, "replicas": 1e30}}}, "$.spec.worker.replicas"),
        ({"status": []}, "$.status"),
        ({"status": {"conditions": "none"}}, "$.status.conditions"),
        ({"status": {"order": {"replicas": 1, "since": "2026-01-01T00:00:00+99:99"}}}, "$.status.order.since"),
        ({"metadata": METADATA | {"labels": {"a": 1}}}, "$.metadata.labels"),
    ],
)
def test_a_value_that_does_not_fit_is_named(parts, cause):
    document = {"metadata": METADATA, "spec": {"cluster": "c", "worker": {"spec": {}}}} | parts
    found = decode_object(nested(document), WorkerGroup)
    assert isinstance(found, Unreadable)
    assert cause in found.cause
    assert found.uid == "u"


def test_an_unreadable_object_keeps_the_conditions_that_can_be_read():
    conditions = [{"type": "Complete", "status": "True"}, {"type": "Ready", "status": 1}]
    found = decode_object(nested({"metadata": METADATA, "status": {"conditions": conditions}}), Job)
    assert [each.type for each in found.status.conditions] == ["Complete"]


@pytest.mark.parametrize(("written", "read"), [("0000", 1970), ("-0001", 1970), ("10000", 9999)])
def test_a_year_that_python_lacks_is_read_as_long_ago_or_far_ahead(written, read):
    text = msgspec.json.encode({"metadata": {"deletionTimestamp": f"{written}-02-29T00:00:00Z"}})
    assert decode_object(text, Untyped).metadata.deletion_timestamp.year == read
