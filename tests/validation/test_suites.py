import json

import fsspec
import great_expectations as gx
import great_expectations.expectations as gxe
import pyarrow as pa
import pytest
from great_expectations.expectations.row_conditions import Column

from rowmill.errors import BadJob
from rowmill.validation import check_input, validate_checks

UNIQUE = "expect_column_values_to_be_unique"
BETWEEN = "expect_column_values_to_be_between"
OUTPUT = pa.schema({"id": pa.string(), "output": pa.struct({"label": pa.string(), "score": pa.float64()})})


@pytest.fixture(scope="module")
def saved_suite(bench):
    """A file as Great Expectations itself saves it."""
    context = gx.get_context(mode="file", project_root_dir=bench.folder)
    suite = context.suites.add(gx.ExpectationSuite("reviews"))
    suite.add_expectation(gxe.ExpectColumnValuesToBeUnique(column="n", severity="warning"))
    suite.add_expectation(
        gxe.ExpectColumnValuesToBeBetween(column="n", max_value={"$PARAMETER": "most"}, row_condition=Column("n") < 9)
    )
    return bench.folder / "gx" / "expectations" / "reviews.json"


def test_a_saved_suite_keeps_its_severities_conditions_and_parameters(bench, saved_suite):
    fsspec.filesystem("memory").pipe_file("/suites/reviews.json", saved_suite.read_bytes())
    for path, most, passes in [(str(saved_suite), 5, True), ("memory://suites/reviews.json", 4, False)]:
        verdict, _ = bench.input({"n": [1, 1, 5, 9]}, {"suite": path, "most": most})
        assert [(result.passed, result.blocking) for result in verdict.results] == [(False, False), (passes, True)]


def test_a_suite_parameter_without_a_value_is_refused(bench, saved_suite):
    with pytest.raises(BadJob, match=r"reviews\.json, expectation 2: the suite parameter most has no value"):
        validate_checks(bench.job(input=saved_suite))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "old.json",
            json.dumps({"expectations": [{"expectation_type": UNIQUE, "kwargs": {"column": "n"}, "meta": {}}]}),
        ),
        ("list.yaml", f"- type: {UNIQUE}\n  kwargs: {{column: n}}\n"),
    ],
)
def test_older_and_hand_written_suites_are_read(bench, name, text):
    (path := bench.folder / name).write_text(text)
    verdict, _ = check_input(*bench.load({"n": [1, 1]}, input=str(path)))
    assert [result.unexpected_count for result in verdict.results] == [2]


@pytest.mark.parametrize("content", [None, b"{", b"\xff\xfe\xfd", b'{"name": "other"}', b"[1]", b""])
def test_an_unreadable_suite_is_refused_by_name(bench, tmp_path, content):
    if content is not None:
        (tmp_path / "suite.json").write_bytes(content)
    with pytest.raises(BadJob, match=r"checks\.output, entry 1: .*suite\.json"):
        validate_checks(bench.job(output=str(tmp_path / "suite.json")))


@pytest.mark.parametrize(
    ("entry", "says"),
    [
        ({"type": "expect_column_values_to_be_uniqe"}, f"Did you mean {UNIQUE}?"),
        ({"type": UNIQUE}, "column: field required"),
        ({"type": UNIQUE, "column": "id"}, "Move it into kwargs"),
        ({"kwargs": {"column": "id"}}, "needs a type"),
        ({"type": UNIQUE, "kwargs": {"colum": "id"}}, "Did you mean column?"),
        ({"type": UNIQUE, "kwargs": {"column": "id", "mostly": 95}}, "mostly: "),
        ({"type": UNIQUE, "kwargs": {"column": "id"}, "severity": "mild"}, "warning"),
        ({"type": UNIQUE, "kwargs": {"column": "id", "row_condition": "id = 1"}}, "cannot read the row_condition"),
        ({"type": BETWEEN, "kwargs": {"column": "output.score"}}, "min_value"),
        ({"type": BETWEEN, "kwargs": {"column": "output.score", "min_value": 2, "max_value": 1}}, "is more than"),
        ({"type": "expect_column_values_to_match_regex", "kwargs": {"column": "id", "regex": "(a"}}, "missing )"),
        (
            {"type": "expect_column_values_to_be_of_type", "kwargs": {"column": "id", "type_": "itn"}},
            "Did you mean int?",
        ),
        ({"type": "expect_table_row_count_to_equal_other_table", "kwargs": {"other_table_name": "t"}}, "one table"),
        ("no_empty_answer", "Did you mean no_empty_answers?"),
        ("labels_from", "needs values"),
        ({"suite": "labels_from", "value": ["a"]}, "Did you mean values?"),
        ({"suite": "labels_from", "values": "a"}, "must list the labels"),
        ({"suite": "few_truncated_answers", "max_fraction": 5}, "from 0 to 1"),
    ],
)
def test_a_mistake_in_a_check_is_refused_with_its_place_and_remedy(bench, entry, says):
    with pytest.raises(BadJob) as refusal:
        validate_checks(bench.job(output=["no_empty_answers", entry]))
    assert str(refusal.value).startswith("checks.output, entry 2: ")
    assert says in str(refusal.value)


@pytest.mark.parametrize(
    ("entry", "says"),
    [
        ({"type": UNIQUE, "kwargs": {"column": "outptu"}}, "Did you mean output?"),
        ({"type": UNIQUE, "kwargs": {"column": "output.lable"}}, "Did you mean label?"),
        ({"type": UNIQUE, "kwargs": {"column": "id", "row_condition": "`output.scor` > 1"}}, "Did you mean score?"),
        ({"type": BETWEEN, "kwargs": {"column": "id", "min_value": 1}}, "id is text"),
        ({"suite": "labels_from", "field": "label", "values": [True, False]}, "quote the values"),
        ("few_truncated_answers", "no column output_finish_reason"),
    ],
)
def test_an_output_check_that_could_not_run_is_refused_before_any_work(bench, entry, says):
    job = bench.job(output=[entry])
    validate_checks(job)
    with pytest.raises(BadJob) as refusal:
        validate_checks(job, OUTPUT)
    assert says in str(refusal.value)


def test_ready_suites_are_for_the_output(bench):
    suite = {"suite": "labels_from", "field": "label", "values": ["pos"]}
    validate_checks(bench.job(output=suite), OUTPUT)
    with pytest.raises(BadJob, match=r"Move it to checks\.output"):
        validate_checks(bench.job(input=suite))
