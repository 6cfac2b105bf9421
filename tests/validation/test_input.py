import dataclasses
import datetime as dt
import decimal
import json

import great_expectations as gx
import pyarrow as pa
import pytest
from great_expectations.expectations import ExpectColumnValuesToBeUnique, ExpectTableRowCountToEqual
from great_expectations.expectations.row_conditions import Column

REVIEWS = "id,stars,text\n1,5,Good\n2,9,Bad\n2,3,\n4,0,Fine\n"
TYPED = {"input_schema": {"stars": "int"}}
needs_1_25 = pytest.mark.skipif(gx.__version__.startswith("1.24."), reason="new in Great Expectations 1.25")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("rowmill.validation.pieces.PIECE_ROWS", 2)


def rows(result):
    return [failing.row for failing in result.first_rows]


def problems(table):
    return {part.start + index: str(why) for part in table.partitions() for index, why in part.failures.items()}


def test_a_refusal_lists_each_broken_check_with_its_count_and_first_rows(bench, monkeypatch):
    monkeypatch.chdir(bench.folder)
    verdict, _ = bench.input(
        REVIEWS,
        bench.expect("column_values_to_be_between", column="stars", min_value=1, max_value=5),
        bench.expect("column_values_to_not_be_null", column="id"),
        bench.expect("column_values_to_be_unique", column=" ID"),
        bench.expect("table_row_count_to_be_between", min_value=10),
        job=TYPED,
    )
    file = verdict.results[0].first_rows[0].place.removesuffix(" line 3")
    assert not verdict.passed
    assert verdict.describe().replace(file, "rows.csv").splitlines() == [
        "- expect_column_values_to_be_between on stars: "
        "expected values to be at least 1 and at most 5; 2 of 4 values (50%) broke this.",
        "    rows.csv line 3: 9",
        "    rows.csv line 5: 0",
        "- expect_column_values_to_be_unique on id: expected values to be unique; 2 of 4 values (50%) broke this.",
        '    rows.csv line 3: "2"',
        '    rows.csv line 4: "2"',
        "- expect_table_row_count_to_be_between: expected row count to be at least 10; saw 4.",
    ]
    assert json.loads(json.dumps(dataclasses.asdict(verdict)))["results"][0]["unexpected_count"] == 2


def test_at_most_five_rows_are_shown_each_on_one_short_harmless_line(bench):
    result = bench.one(
        [{"t": "\x1b[2J\n\ud800\u2028" + "x" * 9999}] * 8, "column_value_lengths_to_equal", column="t", value=1
    )
    assert (result.unexpected_count, rows(result)) == (8, [0, 1, 2, 3, 4])
    assert all(row.value.isprintable() and len(row.value) < 150 for row in result.first_rows)


@pytest.mark.parametrize("severity", ["warning", "info"])
def test_a_warning_is_reported_and_neither_blocks_nor_marks(bench, severity):
    check = bench.expect("column_values_to_be_unique", column="id") | {"severity": severity}
    verdict, table = bench.input(REVIEWS, check, on_invalid="mark")
    assert verdict.passed
    assert verdict.describe().startswith("- warning: expect_column_values_to_be_unique on id")
    assert problems(table) == {}


@pytest.mark.parametrize(
    ("name", "kwargs", "says"),
    [
        ("column_values_to_not_be_null", {"column": "txet"}, "Did you mean text?"),
        ("column_values_to_not_be_null", {"column": "text.label"}, "text is text, so it has no field label"),
        ("column_values_to_not_be_null", {"column": "id", "row_condition": "strs > 1"}, "Did you mean stars?"),
        ("column_values_to_not_be_null", {"column": "id", "row_condition": "text"}, "not true or false"),
        ("column_values_to_match_json_schema", {"column": "text", "json_schema": {"type": "object"}}, "Expecting"),
    ],
)
def test_a_check_that_cannot_run_blocks_even_as_a_warning(bench, name, kwargs, says):
    verdict, _ = bench.input(REVIEWS, bench.expect(name, severity="warning", **kwargs), on_invalid="mark")
    assert not verdict.passed
    assert "could not run" in verdict.describe()
    assert says in verdict.describe()


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("column_values_to_be_between", {"column": "stars", "max_value": 5}),
        ("column_values_to_not_be_in_set", {"column": "stars", "value_set": [9]}),
        ("column_mean_to_be_between", {"column": "stars", "max_value": 1}),
        ("column_max_to_be_between", {"column": "stars", "max_value": 5}),
        ("column_values_to_be_null", {"column": "id", "row_condition": "stars == 9"}),
    ],
)
def test_a_numeric_check_on_csv_text_asks_for_input_schema_and_runs_with_it(bench, name, kwargs):
    as_text, declared = bench.one(REVIEWS, name, **kwargs), bench.one(REVIEWS, name, job=TYPED, **kwargs)
    assert not as_text.passed
    assert "stars is text" in as_text.detail
    assert "input_schema: {stars: " in as_text.detail
    assert not declared.passed
    assert declared.detail.startswith("expected")


def test_an_empty_csv_cell_breaks_both_not_null_and_a_least_length(bench):
    assert rows(bench.one(REVIEWS, "column_values_to_not_be_null", column="text")) == [2]
    assert rows(bench.one(REVIEWS, "column_value_lengths_to_be_between", column="text", min_value=1)) == [2]
    assert bench.one([{"text": ""}], "column_values_to_not_be_null", column="text").passed


@needs_1_25
def test_order_in_text_is_explained(bench):
    assert "10 comes before 9" in bench.one("id\n9\n10\n", "column_values_to_be_increasing", column="id").detail


def test_a_day_is_not_taken_for_a_time(bench):
    times = {"at": [dt.datetime(2024, 1, 1, 12)]}
    day = bench.one(times, "column_values_to_be_between", column="at", max_value=dt.date(2024, 1, 1))
    assert not day.passed
    assert "Write 2024-01-01T00:00:00" in day.detail
    assert bench.one(times, "column_values_to_be_between", column="at", max_value=dt.datetime(2024, 1, 1, 13)).passed


def test_marking_turns_failing_rows_into_failed_rows_and_lets_the_rest_through(bench):
    verdict, table = bench.input(
        REVIEWS,
        bench.expect("column_values_to_be_between", column="stars", min_value=1, max_value=5),
        bench.expect("column_values_to_be_unique", column="id"),
        bench.expect("column_values_to_be_in_set", column="id", value_set=["2", "4"], mostly=0.75),
        job=TYPED,
        on_invalid="mark",
    )
    stars, ids = "stars: expected values to be at least 1 and at most 5", "id: expected values to be unique"
    assert verdict.passed
    assert problems(table) == {
        1: f"invalid input: {ids}; {stars}",
        2: f"invalid input: {ids}",
        3: f"invalid input: {stars}",
    }


def test_a_check_with_no_row_to_blame_blocks_under_marking(bench):
    verdict, _ = bench.input(REVIEWS, bench.expect("table_row_count_to_equal", value=5), on_invalid="mark")
    assert not verdict.passed


def test_broken_records_are_left_out_of_the_checks(bench):
    verdict, table = bench.input(
        "id,text\n1,a\n1,b,extra\n3,c\n3,d\n",
        bench.expect("table_row_count_to_equal", value=3),
        bench.expect("column_values_to_not_be_null", column="id"),
        bench.expect("column_values_to_be_unique", column="id"),
        on_invalid="mark",
    )
    assert [(result.passed, rows(result)) for result in verdict.results] == [(True, []), (True, []), (False, [2, 3])]
    assert list(problems(table)) == [1, 2, 3]


def test_a_column_without_values_passes_row_checks_and_has_no_statistics(bench):
    verdict, _ = bench.input(
        [{"v": None, "w": 1}],
        bench.expect("column_values_to_be_unique", column="v"),
        bench.expect("column_values_to_not_be_outliers", column="v"),
        bench.expect("column_values_to_be_of_type", column="v", type_="int"),
        bench.expect("column_distinct_values_to_be_in_set", column="v", value_set=[1]),
        *(bench.expect(f"column_{s}_to_be_between", column="v", min_value=0) for s in ("mean", "median", "min")),
    )
    assert [result.passed for result in verdict.results] == [True] * 4 + [False] * 3
    assert "could not run" not in verdict.describe()


def test_whole_numbers_stay_whole_beside_a_null(bench):
    table = {"n": [2**60, 2**60 + 1, 2**60 + 2, None, None, 7]}
    assert bench.one(table, "column_values_to_be_unique", column="n").passed
    assert bench.one(table, "column_values_to_match_regex", column="n", regex=r"^\d+$").passed
    assert bench.one(table, "column_values_to_be_of_type", column="n", type_="int64").passed


@pytest.mark.parametrize(
    ("cells", "right", "wrong"),
    [
        (pa.array([1, None], pa.int32()), ["int", "int32", "INTEGER", "IntegerType"], ["int64", "float", "str"]),
        (pa.array(["a", None]).dictionary_encode(), ["str", "VARCHAR(20)", "object"], ["int"]),
        (pa.array([True, None]), ["bool"], ["int"]),
        (pa.array([dt.datetime(2024, 1, 1)]), ["datetime64[ns]", "Timestamp"], ["date"]),
        (pa.array([[1.5]]), ["list"], ["float", "dict"]),
    ],
)
def test_types_are_those_of_the_file(bench, cells, right, wrong):
    checks = [bench.expect("column_values_to_be_of_type", column="c", type_=name) for name in right + wrong]
    checks.append(bench.expect("column_values_to_be_in_type_list", column="c", type_list=["ODD", *wrong, right[0]]))
    checks.append(bench.expect("column_type_to_be", column="c", type_=wrong[0]))
    verdict, _ = bench.input({"c": cells}, *checks)
    assert [result.passed for result in verdict.results] == [True] * len(right) + [False] * len(wrong) + [True, False]


def test_a_column_of_mixed_types_is_judged_value_by_value(bench):
    records = [{"v": value} for value in (1, "1", None, 1.0, {"a": 1, "b": 2}, {"b": 2, "a": 1}, 2**70)]
    assert rows(bench.one(records, "column_values_to_be_of_type", column="v", type_="int")) == [1, 3, 4, 5]
    assert rows(bench.one(records, "column_values_to_be_unique", column="v")) == [0, 3, 4, 5]
    between = bench.one(records, "column_values_to_be_between", column="v", min_value=0)
    assert not between.passed
    assert "v has values of several types" in between.detail


@pytest.mark.parametrize("odd_one_out", [None, "makes the column JSON"])
def test_fields_and_items_can_be_named(bench, odd_one_out):
    records = [
        {"meta": {"user": {"age": 30}, "tags": ["a", "b"]}, "a.b": 1},
        {"meta": odd_one_out, "a.b": 1},
        {"meta": {"user": {"age": -1}, "tags": ["x", "a", "y"]}, "a.b": 2},
        {"meta": {"user": None, "tags": []}, "a.b": 2},
    ]
    verdict, _ = bench.input(
        records,
        bench.expect("column_values_to_be_between", column="Meta.user.age", min_value=0),
        bench.expect("column_values_to_be_in_set", column="meta.tags[]", value_set=["a", "b"]),
        bench.expect(
            "column_values_to_not_be_in_set", column="meta.tags[]", value_set=["a"], row_condition="`a.b` < 2"
        ),
        bench.expect("column_mean_to_be_between", column="meta.user.age", min_value=14.5, max_value=14.5),
        bench.expect("column_to_exist", column="meta.user"),
        bench.expect("column_values_to_be_between", column="meta.user.aeg", min_value=0),
    )
    assert [(r.column, r.passed, r.unexpected_count, rows(r)) for r in verdict.results] == [
        ("meta.user.age", False, 1, [2]),
        ("meta.tags[]", False, 2, [2]),
        ("meta.tags[]", False, 1, [0]),
        ("meta.user.age", True, None, []),
        ("meta.user", True, None, []),
        ("meta.user.aeg", False, None, []),
    ]


@pytest.mark.parametrize(
    ("kind", "one", "other"),
    [
        (pa.decimal128(30, 2), decimal.Decimal("1.50"), decimal.Decimal("1.51")),
        (pa.binary(), b"\xff", b"\xfe"),
        (pa.timestamp("ns", "Asia/Tokyo"), 1, 2),
        (pa.duration("ms"), 1, 2),
        (pa.time64("us"), dt.time(1), dt.time(2)),
        (pa.uint64(), 2**64 - 1, 2**64 - 2),
        (pa.float32(), 0.1, 0.2),
        (pa.string_view(), "a\0b", "a\0c"),
        (pa.dictionary(pa.int8(), pa.string()), "a", "b"),
        (pa.list_(pa.int8(), 2), [1, None], [1, 2]),
        (pa.map_(pa.string(), pa.int8()), [("a", 1)], [("a", 2)]),
        (pa.uuid(), b"a" * 16, b"b" * 16),
    ],
    ids=str,
)
def test_every_type_can_be_checked_for_repeats_and_nulls(bench, kind, one, other):
    verdict, _ = bench.input(
        {"row": pa.array([one, other, None, other, None], kind)},
        bench.expect("column_values_to_be_unique", column="row"),
        bench.expect("column_values_to_not_be_null", column="row"),
    )
    assert [rows(result) for result in verdict.results] == [[1, 3], [2, 4]], verdict.describe()


def test_statistics_hold_across_pieces(bench):
    wanted = {"sum": 20, "mean": 4, "median": 3, "stdev": 12.5**0.5}
    checks = [
        bench.expect(f"column_{s}_to_be_between", column="n", min_value=v, max_value=v) for s, v in wanted.items()
    ]
    verdict, _ = bench.input({"n": [10, None, 1, 3, 2, 4]}, *checks)
    assert verdict.passed, verdict.describe()


def test_statistics_of_decimals_and_distinct_counts_of_lists_work(bench):
    table = {"price": [decimal.Decimal("1.5"), None, decimal.Decimal("2.5")], "tags": [["a"], ["b"], ["a"]]}
    verdict, _ = bench.input(
        table,
        bench.expect("column_stdev_to_be_between", column="price", min_value=0.7, max_value=0.71),
        bench.expect("column_unique_value_count_to_be_between", column="tags", min_value=2, max_value=2),
    )
    assert verdict.passed, verdict.describe()


@pytest.mark.parametrize(
    ("bounds", "passes"),
    [
        ({"min_value": 4, "max_value": 4}, True),
        ({"min_value": 4, "strict_min": True}, False),
        ({"max_value": 4, "strict_max": True}, False),
        ({"max_value": 0, "row_condition": "id == '9'"}, True),
    ],
)
def test_a_row_count_is_exact_at_its_bounds(bench, bounds, passes):
    assert bench.one(REVIEWS, "table_row_count_to_be_between", **bounds).passed == passes


@pytest.mark.parametrize(
    ("condition", "query", "count"),
    [
        (Column("from").is_not_in([1, 3]), "`from` not in [1, 3]", 2),
        ((Column("a b") == "it's") & Column("from").is_not_null(), """(`a b` == "it's" and ~`from`.isnull())""", 1),
    ],
)
def test_a_condition_may_name_any_column_and_is_shown_as_a_query(bench, condition, query, count):
    table = {"from": [1, 2, None], "a b": ["it's", "x", "it's"]}
    verdict, _ = bench.input(table, ExpectTableRowCountToEqual(value=0, row_condition=condition))
    assert verdict.results[0].detail.endswith(f" where {query}; saw {count}.")


@needs_1_25
def test_a_condition_that_compares_two_columns_leaves_out_rows_with_a_null(bench):
    condition = Column("a") != Column("b")
    verdict, _ = bench.input(
        {"a": [1, 1, None], "b": [1, 2, 2]}, ExpectTableRowCountToEqual(value=1, row_condition=condition)
    )
    assert verdict.passed, verdict.describe()


def test_every_unexpected_row_of_a_large_piece_is_marked(bench, monkeypatch):
    monkeypatch.setattr("rowmill.validation.pieces.PIECE_ROWS", 5_000)
    check = bench.expect("column_values_to_be_between", column="n", max_value=0)
    _, table = bench.input({"n": [0, 1] * 3_000}, check, on_invalid="mark")
    assert list(problems(table)) == list(range(1, 6_000, 2))


def test_like_patterns_work_without_a_database(bench):
    table = {"t": ["a.c", "abc", "a.c\n", "A.c", "5%"]}
    assert rows(bench.one(table, "column_values_to_match_like_pattern", column="t", like_pattern="a._")) == [1, 2, 3, 4]
    kwargs = {"column": "t", "like_pattern_list": ["%!%", "a%\n"], "escape": "!"}
    assert rows(bench.one(table, "column_values_to_not_match_like_pattern_list", **kwargs)) == [2, 4]


def test_a_query_sees_the_table_and_no_other_file(bench):
    (other := bench.folder / "other.csv").write_text("a\n")
    queries = ["SELECT id FROM {batch} WHERE stars > 5", "SELECT * FROM {batch} WHERE stars > 9", f"FROM '{other}'"]
    checks = [{"type": "UnexpectedRowsExpectation", "kwargs": {"unexpected_rows_query": query}} for query in queries]
    broken, sound, prying = bench.input(REVIEWS, *checks, job=TYPED)[0].results
    assert (broken.passed, sound.passed, prying.passed) == (False, True, False)
    assert 'returned 1 row, such as {"id": "2"}' in broken.detail
    assert "Permission" in prying.detail


def test_an_expectation_of_your_own_sees_the_whole_column(bench):
    class ExpectColumnValuesToBeOneOfAKind(ExpectColumnValuesToBeUnique):
        pass

    verdict, _ = bench.input({"n": [1, None, 2, 3, 1]}, ExpectColumnValuesToBeOneOfAKind(column="n"))
    assert (verdict.passed, rows(verdict.results[0])) == (False, [0, 4])


def test_checks_leave_nothing_in_the_scratch_folder(bench):
    bench.one(REVIEWS, "column_values_to_be_unique", column="id")
    assert list((bench.folder / "scratch [1]").iterdir()) == []
