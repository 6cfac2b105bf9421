"""Expectations about a whole column or table. Its statistic is gathered in batches; Great Expectations judges it."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from rowmill.data import match_column
from rowmill.validation.column_types import is_number
from rowmill.validation.evaluator import Evaluator
from rowmill.validation.expectation import number
from rowmill.validation.findings import Finding, Tally
from rowmill.validation.frames import Frames
from rowmill.validation.results import shown
from rowmill.validation.spill import Keys, Numbers

_LISTED_VALUES = 10
_STATISTICS = {"sum": "sum", "mean": "mean", "median": "median", "stdev": "standard_deviation"}


def in_memory(frames: Frames, folder: Path) -> Finding:
    """For any expectation that has no better way: all of its columns at once."""
    frame = frames.whole()
    passed, result = Evaluator(frames.check.expectation).verdict(frame, "COMPLETE")
    if (positions := result.get("unexpected_index_list")) is None:
        return Finding(passed, _observed(result))
    tally = Tally(frames.check, folder)
    tally.judged = result["element_count"] - (result.get("missing_count") or 0)
    tally.add(frame.index.to_numpy()[sorted(positions)])
    tally.show(frame.iloc[sorted(positions)])
    return Finding(passed, tally.finding().seen, tally)


def statistic(frames: Frames, folder: Path) -> Finding:
    if not is_countable(frames):
        return in_memory(frames, folder)
    which = frames.check.name.split("_")[2]
    return _given(frames, f"column.{_STATISTICS[which]}", getattr(Numbers(frames.series(), folder), which))


def quantiles(frames: Frames, folder: Path) -> Finding:
    if not is_countable(frames):
        return in_memory(frames, folder)
    shares = frames.check.expectation.configuration.kwargs["quantile_ranges"]["quantiles"]
    method = frames.check.get("allow_relative_error") or "nearest"
    return _given(frames, "column.quantile_values", Numbers(frames.series(), folder).quantiles(shares, method))


def extreme(frames: Frames, folder: Path) -> Finding:
    which = frames.check.name.split("_")[2]
    pick = {"min": min, "max": max}[which]
    found = pick((getattr(series, which)() for series in _values(frames)), default=None)
    return _given(frames, f"column.{which}", found)


def row_count(frames: Frames, folder: Path) -> Finding:
    return _given(frames, "table.row_count", sum(map(len, frames)))


def non_null_share(frames: Frames, folder: Path) -> Finding:
    rows = values = 0
    for series in frames.series():
        rows, values = rows + len(series), values + int(series.count())
    return _given(frames, "column.non_null_proportion", values / (rows or 1))


def distinct_count(frames: Frames, folder: Path) -> Finding:
    keys = Keys((series.to_frame() for series in _values(frames)), folder)
    if "proportion" in frames.check.name:
        return _given(frames, "column.unique_proportion", keys.distinct() / (keys.count or 1))
    return _given(frames, "column.distinct_values.count", keys.distinct())


def most_common(frames: Frames, folder: Path) -> Finding:
    keys = Keys((series.to_frame() for series in _values(frames)), folder, frames.check.get("value_set") or ())
    positions = keys.most_common(_LISTED_VALUES)
    winners = take((series.to_frame() for series in _values(frames)), positions) if positions else frames.empty()
    return _judge(frames, winners)


def distinct_values(frames: Frames, folder: Path) -> Finding:
    """One row for each value of the set that occurs, and a few for other values, get the whole table's verdict."""
    evaluator, wanted = Evaluator(frames.check.expectation), frames.check.get("value_set") or []
    kept = frames.empty()[frames.check.columns]
    for series in _values(frames):
        seen = pd.concat([kept, series.to_frame()]).drop_duplicates()
        others = evaluator.metric(seen, "column.distinct_values.not_in_set", value_set=wanted, limit=len(seen))
        is_other = seen.iloc[:, 0].isin(others).to_numpy()
        kept = seen[~is_other | (np.cumsum(is_other) <= _LISTED_VALUES)]
    passed, result = evaluator.verdict(kept, "SUMMARY")
    lists = {"also saw": result.get("partial_unexpected_list"), "did not see": result.get("partial_missing_list")}
    words = " and ".join(f"{verb} {shown(values)}" for verb, values in lists.items() if values)
    return Finding(passed, words or "saw no difference")


def column_names(frames: Frames, folder: Path) -> Finding:
    check, names = frames.check, frames.table.schema.names
    written = [*check.columns, *(check.get("column_list") or ()), *(check.get("column_set") or ())]
    spelling = {match_column(name, names): name for name in written if isinstance(name, str)}
    fields = [name for name in check.columns if match_column(name, names) is None]
    frame = pd.DataFrame(columns=[*(spelling.get(name, name) for name in names), *fields])
    passed, _ = Evaluator(check.expectation).verdict(frame)
    return Finding(passed, f"the {len(names)} columns are {shown(names)}")


def is_countable(frames: Frames) -> bool:
    return is_number(frames.subject.type) or frames.subject.type in (pa.bool_(), pa.null())


def take(frames: Iterable[pd.DataFrame], positions: list[int]) -> pd.DataFrame:
    """The rows at these places among all of the frames' rows."""
    found, start = [], 0
    for frame in frames:
        if here := [position - start for position in sorted(positions) if 0 <= position - start < len(frame)]:
            found.append(frame.iloc[here])
        start += len(frame)
        if start > max(positions):
            break
    return pd.concat(found)


def _values(frames: Frames) -> Iterator[pd.Series]:
    return (values for series in frames.series() if len(values := series.dropna()))


def _given(frames: Frames, metric: str, value: Any) -> Finding:
    return _judge(frames, frames.empty(), {metric: value})


def _judge(frames: Frames, frame: pd.DataFrame, known: dict[str, Any] | None = None) -> Finding:
    passed, result = Evaluator(frames.check.expectation, known).verdict(frame)
    return Finding(passed, _observed(result))


def _observed(result: dict[str, Any]) -> str:
    value = result.get("observed_value")
    return "saw no value" if value is None else f"saw {number(value)}"


WAYS: dict[str, Callable[[Frames, Path], Finding]] = {
    **{f"expect_column_{which}_to_be_between": statistic for which in _STATISTICS},
    "expect_column_quantile_values_to_be_between": quantiles,
    "expect_column_min_to_be_between": extreme,
    "expect_column_max_to_be_between": extreme,
    "expect_table_row_count_to_be_between": row_count,
    "expect_table_row_count_to_equal": row_count,
    "expect_column_proportion_of_non_null_values_to_be_between": non_null_share,
    "expect_column_proportion_of_unique_values_to_be_between": distinct_count,
    "expect_column_unique_value_count_to_be_between": distinct_count,
    "expect_column_most_common_value_to_be_in_set": most_common,
    **{f"expect_column_distinct_values_to_{verb}_set": distinct_values for verb in ("be_in", "contain", "equal")},
    "expect_column_to_exist": column_names,
    "expect_table_column_count_to_be_between": column_names,
    "expect_table_column_count_to_equal": column_names,
    "expect_table_columns_to_match_ordered_list": column_names,
    "expect_table_columns_to_match_set": column_names,
}
