import pyarrow as pa
import pytest


def broken(verdict):
    return {result.column: [row.row for row in result.first_rows] for result in verdict.results if not result.passed}


@pytest.mark.parametrize(
    ("failed", "total", "fraction", "passes"),
    [
        (29, 100, 0.29, True),
        (30, 100, 0.29, False),
        (1, 3, 1 / 3, True),
        (0, 5, 0, True),
        (1, 99, 0.01, False),
        (4, 4, 1, True),
    ],
)
def test_the_failure_budget_is_exact(bench, failed, total, fraction, passes):
    errors = pa.array(["HTTP 500: no"] * failed + [None] * (total - failed), pa.string())
    (result,) = bench.output({"output_error": errors}, max_failed_fraction=fraction).results
    assert (result.name, result.passed, result.unexpected_count) == ("max_failed_fraction", passes, failed)


def test_empty_rows_do_not_count_as_failed_and_failed_ones_are_listed_with_their_errors(bench):
    verdict = bench.output(
        {"answer_error": ["empty: the row has nothing to ask", None, "too long: 9 tokens"]},
        job={"output_column": "answer"},
    )
    assert not verdict.passed
    assert "1 of 3 rows (33.33%) failed; at most 1% may." in verdict.describe()
    assert [(row.row, row.value) for row in verdict.results[0].first_rows] == [(2, "too long: 9 tokens")]


def test_ready_suites_follow_the_output_column_and_leave_rows_without_an_answer_to_the_budget(bench):
    columns = {"label": ["pos", " \n", None, "maybe"], "label_finish_reason": ["stop", "stop", None, "length"]}
    suites = ["no_empty_answers", "few_truncated_answers", {"suite": "labels_from", "values": ["pos", "neg"]}]
    results = bench.output(columns, *suites, job={"output_column": "label"}).results
    assert [(result.column, [row.row for row in result.first_rows]) for result in results] == [
        (None, []),
        ("label", [1]),
        ("label_finish_reason", [3]),
        ("label", [1, 3]),
    ]


def test_ready_suites_judge_each_of_several_samples(bench):
    columns = {"output": [["pos", "neg"], None, ["pos", ""]]}
    assert broken(bench.output(columns, "no_empty_answers")) == {"output[]": [2]}
    assert bench.output(columns, {"suite": "labels_from", "values": ["pos", "neg", ""]}).passed


@pytest.mark.parametrize(
    ("answers", "column"),
    [
        ([{"label": "pos"}, None, {"label": "x"}], "output.label"),
        ([[{"label": "pos"}], [], [{"label": "x"}]], "output[].label"),
    ],
)
def test_labels_can_come_from_a_field(bench, answers, column):
    suite = {"suite": "labels_from", "values": ["pos"]}
    assert broken(bench.output({"output": answers}, suite | {"field": "label"})) == {column: [2]}
    assert f"Name one of them, as in {column}." in bench.output({"output": answers}, suite).describe()


def test_a_typed_answer_is_not_taken_for_a_non_empty_text(bench):
    assert not bench.output({"output": [{"summary": ""}]}, "no_empty_answers").passed


@pytest.mark.parametrize(("cut", "passes"), [(7, True), (8, False)])
def test_the_share_of_truncated_answers_is_exact(bench, cut, passes):
    columns = {"output_finish_reason": ["length"] * cut + ["stop"] * (100 - cut)}
    suite = {"suite": "few_truncated_answers", "max_fraction": 0.07}
    assert bench.output(columns, suite).passed == passes
    assert bench.output(columns, suite | {"severity": "warning"}).passed


def test_marking_never_excuses_the_output(bench):
    assert not bench.output({"output": [""]}, "no_empty_answers", on_invalid="mark").passed
