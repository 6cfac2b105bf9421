"""The reference is Great Expectations itself, used as its manual says, on the whole table in one frame."""

import datetime as dt
import random

import great_expectations as gx
import pyarrow as pa
import pytest
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations import registry
from great_expectations.expectations.row_conditions import Column

from rowmill.validation import check_input

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 8))]
WORDS = ["a", "b", "ab", "", " ", "é\n", "A", "2024-01-05", '{"k": 1}']
# Great Expectations 1.24 cannot tell whether text is increasing.
ORDERED = "n" if gx.__version__.startswith("1.24.") else "word"
CONDITIONS = [
    "n > 1",
    'word != "a" and x < 3',
    "x > x.mean()",
    "n in m",
    "word.str.len() > 1",
    "index > 3",
    "n > 99",
    Column("flag") == True,  # noqa: E712
    Column("word").is_not_null() & (Column("m") >= 1),
    Column("n").is_in([0, 2]) | Column("x").is_null(),
]


def some_table(draw):
    rows = draw.choice([1, 2, 7, 12, 20, 20])
    spread = draw.choice([2, 5, 200])

    def column(kind, cell, ordered=False):
        cells = [cell() for _ in range(rows)]
        cells = sorted(cells, reverse=draw.random() < 0.5) if ordered else cells
        gaps = draw.choice([0, 0, 0.2, 0.6])
        return pa.array([None if draw.random() < gaps else cell for cell in cells], kind)

    return pa.table(
        {
            "n": column(pa.int64(), lambda: draw.randrange(spread)),
            "m": column(pa.int64(), lambda: draw.randrange(spread), ordered=True),
            "x": column(pa.float64(), lambda: draw.choice([0.0, -0.0, 0.1, 1.0, 2.7, draw.uniform(-9, 9), 80.0])),
            "word": column(pa.string(), lambda: draw.choice(WORDS[: spread + 1])),
            "json": column(pa.string(), lambda: draw.choice(["1", "2", '"a"'])),
            "flag": column(pa.bool_(), lambda: draw.random() < 0.5),
            "day": column(pa.date32(), lambda: dt.date(2024, 1, 1) + dt.timedelta(draw.randrange(spread))),
            "time": column(pa.timestamp("ns"), lambda: dt.datetime(2024, 1, 1, draw.randrange(9)), ordered=True),
        }
    )


def some_expectations(draw, frame):
    pick = draw.choice
    number, anything = lambda: pick(["n", "m", "x"]), lambda: pick(["n", "m", "x", "word", "flag", "day", "time"])

    def around(value):
        """Bounds at the very value, where a digit that moved with the pieces would change the verdict."""
        value = 0 if value != value else float(value)
        bounds = pick([{"min_value": value}, {"max_value": value}, {"min_value": value, "max_value": value}])
        return bounds | pick([{}, {"strict_min": True}, {"strict_max": True}])

    def of(statistic):
        return {"column": (name := number())} | around(getattr(frame[name], statistic)())

    def labels():
        name = pick(["n", "word"])
        present = frame[name].dropna().drop_duplicates().tolist()
        other = [7 if name == "n" else "z"]
        return {"column": name, "value_set": present[pick([0, 0, 1]) :] + pick([[], other]) or other}

    def pair():
        ignore = pick(["both_values_are_missing", "either_value_is_missing", "neither"])
        return {"column_A": "n", "column_B": pick(["m", "x"]), "ignore_row_if": ignore}

    def several(*names):
        return {
            "column_list": list(names),
            "ignore_row_if": pick(["all_values_are_missing", "any_value_is_missing", "never"]),
        }

    def quantile():
        name, share, method = number(), pick([0, 0.25, 0.5, 0.9]), pick([False, "linear", "lower", "midpoint"])
        value = frame[name].quantile(share, interpolation=method or "nearest")
        ranges = {
            "quantiles": [share],
            "value_ranges": [pick([[value, value], [99, None]]) if value == value else [0, 1]],
        }
        return {"column": name, "quantile_ranges": ranges, "allow_relative_error": method}

    word = {"column": "word"}
    by_row = {
        "column_value_lengths_to_be_between": word | {"min_value": 1, "max_value": pick([1, 2])},
        "column_value_lengths_to_equal": word | {"value": 1},
        "column_value_z_scores_to_be_less_than": {"column": number(), "threshold": 1, "double_sided": pick([0, 1])},
        "column_values_to_be_between": pick([of("median"), {"column": "day", "max_value": "2024-01-02"}]),
        "column_values_to_be_dateutil_parseable": word,
        "column_values_to_be_decreasing": {"column": pick(["m", "time", "n"]), "strictly": pick([True, False])},
        "column_values_to_be_increasing": {"column": pick(["m", "time", ORDERED]), "strictly": pick([True, False])},
        "column_values_to_be_in_set": labels(),
        "column_values_to_not_be_in_set": labels(),
        "column_values_to_be_json_parseable": {"column": pick(["word", "json"])},
        "column_values_to_match_json_schema": {"column": "json", "json_schema": {"type": "integer"}},
        "column_values_to_be_null": {"column": anything()},
        "column_values_to_not_be_null": {"column": anything()},
        "column_values_to_be_unique": {"column": anything()},
        "column_values_to_match_regex": word | {"regex": pick(["^a", r"\S"])},
        "column_values_to_not_match_regex": word | {"regex": "b$"},
        "column_values_to_match_regex_list": word | {"regex_list": ["a", "b"], "match_on": pick(["any", "all"])},
        "column_values_to_not_match_regex_list": word | {"regex_list": ["b", "é"]},
        "column_values_to_match_strftime_format": word | {"strftime_format": "%Y-%m-%d"},
        "column_values_to_not_be_outliers": {"column": number(), "method": pick(["iqr", "std"]), "multiplier": 1},
        "column_pair_values_a_to_be_greater_than_b": pair() | {"or_equal": pick([True, False])},
        "column_pair_values_to_be_equal": pair(),
        "column_pair_values_to_be_in_set": pair() | {"value_pairs_set": [(0, 0), (1, 0), (1, 1), (0, None)]},
        "compound_columns_to_be_unique": several(*draw.sample(["n", "x", "word", "flag", "day"], 2)),
        "multicolumn_sum_to_equal": several("n", "m") | {"sum_total": 1},
        "multicolumn_values_to_be_equal": {"column_list": ["n", "m"]},
        "select_column_values_to_be_unique_within_record": several("n", "m", "x"),
    }
    whole = {
        "column_distinct_values_to_be_in_set": labels(),
        "column_distinct_values_to_contain_set": pick([labels(), {"column": "day", "value_set": ["2024-01-02"]}]),
        "column_distinct_values_to_equal_set": labels(),
        "column_most_common_value_to_be_in_set": labels() | {"ties_okay": pick([True, False])},
        "column_kl_divergence_to_be_less_than": {
            "column": "json",
            "partition_object": {"values": ["1", "2", '"a"'], "weights": [0.3, 0.3, 0.4]},
            "threshold": 0.1,
        },
        "column_max_to_be_between": pick([of("max"), {"column": "time", "max_value": "2024-01-01T07:00:00"}]),
        "column_min_to_be_between": of("min"),
        "column_mean_to_be_between": of("mean"),
        "column_median_to_be_between": of("median"),
        "column_stdev_to_be_between": of("std"),
        "column_sum_to_be_between": of("sum"),
        "column_quantile_values_to_be_between": quantile(),
        "column_proportion_of_non_null_values_to_be_between": {"column": anything(), "min_value": 0.8},
        "column_proportion_of_unique_values_to_be_between": {"column": anything(), "min_value": 0.5},
        "column_unique_value_count_to_be_between": {"column": (c := anything())} | around(frame[c].nunique()),
        "table_row_count_to_be_between": {"min_value": 7},
        "table_row_count_to_equal": {"value": pick([0, len(frame), len(frame)])},
    }
    shape = {
        "column_to_exist": pick([{"column": "x"}, {"column": "y"}, {"column": "x", "column_index": pick([1, 2])}]),
        "table_column_count_to_be_between": {"max_value": pick([7, 8])},
        "table_column_count_to_equal": {"value": pick([7, 8])},
        "table_columns_to_match_ordered_list": {"column_list": list(frame)[:: pick([1, -1])]},
        "table_columns_to_match_set": {"column_set": ["x", "n"], "exact_match": pick([True, False])},
    }
    for name, kwargs in (by_row | whole | shape).items():
        if name in by_row:
            kwargs = kwargs | {"mostly": pick([1, 1, 0.75, 0.5, 0.1])}
        # Great Expectations 1.25 loses the condition of a pair set.
        if name not in shape and draw.random() < 0.35 and name != "column_pair_values_to_be_in_set":
            kwargs = kwargs | {"row_condition": pick(CONDITIONS)}
        yield registry.get_expectation_impl(f"expect_{name}")(**kwargs)


@pytest.fixture(scope="module")
def whole_frame():
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("reference").add_dataframe_asset("table")
    return asset.add_batch_definition_whole_dataframe("all")


@pytest.mark.parametrize("seed", SEEDS)
def test_checks_in_pieces_agree_with_great_expectations_on_the_whole_frame(bench, whole_frame, monkeypatch, seed):
    draw = random.Random(seed)
    table = some_table(draw)
    expectations = list(some_expectations(draw, table.to_pandas()))
    monkeypatch.setattr(
        "rowmill.validation.pieces.PIECE_ROWS", draw.choice([1, 2, 3, 5] if len(table) < 20 else [3, 7, 1000])
    )

    verdict, _ = check_input(*bench.load(table, input=expectations))

    batch = whole_frame.get_batch({"dataframe": table.to_pandas()})
    differences = []
    for expectation, ours in zip(expectations, verdict.results, strict=True):
        theirs = batch.validate(expectation, result_format="COMPLETE")
        rows = theirs.result.get("unexpected_index_list")
        wanted = (theirs.success, None if rows is None else len(rows), (rows or [])[:5])
        got = (ours.passed, ours.unexpected_count, [failing.row for failing in ours.first_rows])
        crashed = "raised_exception" not in theirs.exception_info or theirs.exception_info["raised_exception"]
        if got != wanted or ours.detail.startswith("could not run") != crashed:
            differences.append(
                (expectation.configuration.kwargs, ours, wanted, crashed and str(theirs.exception_info)[-300:])
            )
    assert not differences, "\n".join(map(str, [*differences, table.to_pydict()]))
