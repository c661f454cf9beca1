"""Shortcuts through a column of text agree with reading it a cell at a time."""

import pyarrow as pa
import pytest

from tdstream.data.arrow.numbers import flags
from tdstream.data.arrow.text import bytes_of, may_hold
from tdstream.errors import InputError


def test_the_bytes_of_a_slice_are_its_own():
    text = pa.array(["a[", None, "é", "", "b\n"])
    assert bytes_of(text[1:4]) == "é".encode()
    assert bytes_of(text[:0]) == bytes_of(pa.array([None], pa.string())) == b""
    assert may_hold(text[2:], b"[\n")
    assert not may_hold(text[1:4], b"[\n")


@pytest.mark.parametrize(("last", "meant"), [("TRUE", True), ("yes", True), ("1.0", True), ("NA", False)])
def test_a_late_flag_in_another_spelling(last, meant):
    assert flags(pa.array(["true", "0", None] * 10 + [last])).tolist() == [True, False, False] * 10 + [meant]


def test_a_late_cell_that_is_no_flag():
    with pytest.raises(InputError, match="row 30"):
        flags(pa.array(["1"] * 30 + ["2"]))
