import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_autoscaler.text import format_duration, plain
from dask_autoscaler.units import parse_bytes, parse_duration


@pytest.mark.parametrize("written", [90, "90", "90s", "1m30s", "1.5m", "90000ms"])
def test_a_duration_can_be_written_in_several_ways(written):
    assert parse_duration(written) == 90


@pytest.mark.parametrize("written", ["", "soon", "-1", -1, "1m 30s", "90s\n", "1e3", "9" * 400, float("nan")])
def test_anything_else_is_refused_with_an_example(written):
    with pytest.raises(ValueError, match="1m30s"):
        parse_duration(written)


@given(st.integers(0, 10**8))
def test_a_formatted_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("written", "size"), [("4GB", 4e9), ("4 GiB", 4 << 30), ("4Gi", 4 << 30), ("4e9", 4e9), (7, 7)]
)
def test_memory_is_read_in_dasks_spelling_and_kubernetes(written, size):
    assert parse_bytes(written) == size


@pytest.mark.parametrize("written", ["0.5", ".5", 0.5, "0.5B", "0.0001k"])
def test_a_size_of_less_than_a_byte_is_not_taken_for_none(written):
    with pytest.raises(ValueError, match="4Gi"):
        parse_bytes(written)


@given(st.text())
def test_text_from_others_becomes_one_short_printable_line(text):
    line = plain(f"\x1b[2J{text}\n", 50)
    assert line.isprintable()
    assert len(line) <= 50
