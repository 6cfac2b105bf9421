"""Expectations that one row, or a row and the one before it, can break. They run a piece at a time.

The counts are summed over the whole table before `mostly` applies.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from rowmill.validation import column_types
from rowmill.validation.findings import Finding, UnexpectedRows
from rowmill.validation.frames import Frames
from rowmill.validation.validator import POSITIONS, Validator

NULLS = ("expect_column_values_to_be_null", "expect_column_values_to_not_be_null")
_ORDER = ("expect_column_values_to_be_increasing", "expect_column_values_to_be_decreasing")
EXPECTATIONS = (
    *_ORDER,
    "expect_column_pair_values_a_to_be_greater_than_b",
    "expect_column_pair_values_to_be_equal",
    "expect_column_pair_values_to_be_in_set",
    "expect_column_value_lengths_to_be_between",
    "expect_column_value_lengths_to_equal",
    "expect_column_values_to_be_between",
    "expect_column_values_to_be_dateutil_parseable",
    "expect_column_values_to_be_in_set",
    "expect_column_values_to_be_json_parseable",
    "expect_column_values_to_match_json_schema",
    "expect_column_values_to_match_regex",
    "expect_column_values_to_match_regex_list",
    "expect_column_values_to_match_strftime_format",
    "expect_column_values_to_not_be_in_set",
    "expect_column_values_to_not_match_regex",
    "expect_column_values_to_not_match_regex_list",
    "expect_multicolumn_sum_to_equal",
    "expect_multicolumn_values_to_be_equal",
    "expect_select_column_values_to_be_unique_within_record",
)


def check_rows(frames: Frames, validator: Validator, folder: Path) -> Finding:
    check = frames.check
    unexpected = UnexpectedRows(check, folder)
    previous_row = None
    for frame in frames.without_ignored_rows():
        unexpected.checked += len(frame)
        if check.name in _ORDER:
            # A frame's first row is always in order, so the last row of the frame before takes that place.
            frame = pd.concat([previous_row, frame])
            previous_row = frame.tail(1)
        unexpected.add(frame, validator.validate(check.expectation, frame, POSITIONS).unexpected_positions)
    return unexpected.finding()


def check_nulls(frames: Frames, folder: Path) -> Finding:
    """Great Expectations hashes every value that it is given, which takes many times as long as this whole check."""
    check = frames.check
    wants_null = check.name == "expect_column_values_to_be_null"
    unexpected = UnexpectedRows(check, folder)
    for frame in frames:
        unexpected.checked += len(frame)
        unexpected.add(frame, np.flatnonzero(frame[check.columns[0]].isna() != wants_null))
    return unexpected.finding()


def check_type(frames: Frames, folder: Path) -> Finding:
    """The schema answers, unless the column is JSON with some values of another type."""
    check, column = frames.check, frames.first_column
    matches = column_types.matcher(column_types.wanted(check.expectation))
    seen = f"it is {column_types.in_words(column.type)}"
    if check.name == "expect_column_type_to_be" or matches(column.type):
        return Finding(matches(column.type), seen)
    if not column_types.is_json(column.field.type):
        has_no_values = column.type == "null"
        return Finding(has_no_values, seen)
    unexpected = UnexpectedRows(check, folder)
    for frame in frames.as_written().without_ignored_rows():
        unexpected.checked += len(frame)
        is_wrong = [not matches(column_types.of_json_value(cell)) for cell in frame[check.columns[0]]]
        unexpected.add(frame, np.flatnonzero(is_wrong))
    return unexpected.finding()
