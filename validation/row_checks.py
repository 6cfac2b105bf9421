"""Expectations that blame rows. Counts are summed over the whole table before `mostly` applies."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from great_expectations.expectations.metrics.column_aggregate_metrics.column_outlier_statistics import OutlierStatistics

from rowmill.validation import column_types
from rowmill.validation.evaluator import Evaluator
from rowmill.validation.findings import Finding, Tally
from rowmill.validation.frames import Frames
from rowmill.validation.results import FIRST_ROWS
from rowmill.validation.spill import Keys, Numbers
from rowmill.validation.whole_checks import in_memory, is_countable, take

_ROW_BY_ROW = """
    column_value_lengths_to_be_between column_value_lengths_to_equal column_values_to_be_between
    column_values_to_be_dateutil_parseable column_values_to_be_json_parseable column_values_to_match_json_schema
    column_values_to_match_strftime_format column_values_to_be_in_set column_values_to_not_be_in_set
    column_values_to_be_null column_values_to_not_be_null
    column_values_to_match_regex column_values_to_match_regex_list
    column_values_to_not_match_regex column_values_to_not_match_regex_list
    column_pair_values_a_to_be_greater_than_b column_pair_values_to_be_equal column_pair_values_to_be_in_set
    multicolumn_sum_to_equal multicolumn_values_to_be_equal select_column_values_to_be_unique_within_record
"""


def row_by_row(frames: Frames, folder: Path, known: dict[str, Any] | None = None) -> Finding:
    tally, evaluator = Tally(frames.check, folder), Evaluator(frames.check.expectation, known)
    for frame in _judged(frames):
        _count(tally, frame, *evaluator.unexpected(frame))
    return tally.finding()


def in_order(frames: Frames, folder: Path) -> Finding:
    tally, evaluator = Tally(frames.check, folder), Evaluator(frames.check.expectation)
    last = None
    for frame in _judged(frames):
        # The first row of a frame always passes, so the last row of the one before goes there.
        joined = frame if last is None else pd.concat([last, frame])
        _count(tally, joined, len(frame), evaluator.unexpected(joined)[1])
        last = frame.tail(1)
    return tally.finding()


def z_scores(frames: Frames, folder: Path) -> Finding:
    if not is_countable(frames):
        return in_memory(frames, folder)
    numbers = Numbers(frames.series(), folder)
    return row_by_row(frames, folder, {"column.mean": numbers.mean, "column.standard_deviation": numbers.stdev})


def outliers(frames: Frames, folder: Path) -> Finding:
    if not is_countable(frames):
        return in_memory(frames, folder)
    numbers = Numbers(frames.series(), folder)
    if frames.check.get("method") == "iqr":
        low, high = numbers.quantiles([0.25, 0.75], "linear")
        spread = high - low
    else:
        low, high, spread = numbers.mean, numbers.mean, numbers.stdev
    statistics = OutlierStatistics(*(None if np.isnan(value) else value for value in (low, high, spread)))
    return row_by_row(frames, folder, {"column.outlier_statistics": statistics})


def unique(frames: Frames, folder: Path) -> Finding:
    tally = Tally(frames.check, folder)
    keys = Keys((frame[frames.check.columns] for frame in _judged(frames)), folder)
    tally.judged = keys.count
    first: list[int] = []
    for batch in keys.repeated():
        tally.add(batch["row"].to_numpy())
        first += batch["position"][: FIRST_ROWS - len(first)].to_pylist()
    if first:
        tally.show(take(_judged(frames), first))
    return tally.finding()


def of_type(frames: Frames, folder: Path) -> Finding:
    kind, matches = frames.subject.type, column_types.matcher(column_types.wanted(frames.check.expectation))
    if frames.check.name == "expect_column_type_to_be":
        return Finding(matches(kind), f"it is {column_types.in_words(kind)}")
    if not column_types.is_json(frames.subject.field.type) or matches(kind):
        return Finding(matches(kind) or kind == "null", f"it is {column_types.in_words(kind)}")
    tally = Tally(frames.check, folder)
    for frame in _judged(frames.as_written()):
        fits = [matches(column_types.of_json_value(cell)) for cell in frame[frames.check.columns[0]]]
        _count(tally, frame, len(frame), np.flatnonzero(np.logical_not(fits)))
    return tally.finding()


def _judged(frames: Frames) -> Iterator[pd.DataFrame]:
    """Without the rows that the expectation passes over, and without frames that this leaves empty."""
    check = frames.check
    ignore = check.get("ignore_row_if") or ("never" if check.name.endswith("_be_null") else "any")
    how = {"both": "all", "all": "all", "either": "any", "any": "any"}.get(ignore.split("_")[0])
    kept: Iterable[pd.DataFrame] = (frame.dropna(how=how, subset=check.columns) if how else frame for frame in frames)
    return (frame for frame in kept if len(frame))


def _count(tally: Tally, frame: pd.DataFrame, judged: int, positions: np.ndarray[Any, Any]) -> None:
    tally.judged += judged
    if len(positions):
        tally.add(frame.index.to_numpy()[positions])
        tally.show(frame.iloc[positions])


WAYS: dict[str, Callable[[Frames, Path], Finding]] = {
    **{f"expect_{name}": row_by_row for name in _ROW_BY_ROW.split()},
    **dict.fromkeys(column_types.EXPECTATIONS, of_type),
    "expect_column_values_to_be_increasing": in_order,
    "expect_column_values_to_be_decreasing": in_order,
    "expect_column_value_z_scores_to_be_less_than": z_scores,
    "expect_column_values_to_not_be_outliers": outliers,
    "expect_column_values_to_be_unique": unique,
    "expect_compound_columns_to_be_unique": unique,
}
