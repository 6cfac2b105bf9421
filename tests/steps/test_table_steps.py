"""compute, filter, split, explode and collect, and where, select and metrics around them."""

import datetime as dt
import re
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowmill
from rowmill import InputRefused, OutputRejected
from support.commands import invoke
from support.rows import read_rows, reviews

ASK = {"name": "answer", "prompt": "{{ text }}"}


def test_where_select_and_metrics_work_without_steps(run, server):
    metrics = {"rows": "count(*)", "share": "avg((output like '%3')::int)", "ids": "sum(id)", "by": "histogram(id > 3)"}
    manifest = run(where="id in (3, 4)", select=["OUTPUT", "id"], metrics=metrics)
    assert run.rows == [{"output": "echo review 3", "id": 3}, {"output": "echo review 4", "id": 4}]
    assert sorted(server.prompts) == ["review 3", "review 4"]
    assert manifest["metrics"] == {"rows": 2, "share": 0.5, "ids": 7, "by": {"false": 1, "true": 1}}
    assert [(step["name"], step["rows_in"], step["rows_out"]) for step in manifest["steps"]] == [
        ("where", 20, 2),
        ("output", 2, 2),
    ]


def test_limit_and_input_checks_see_the_rows_that_where_keeps(run):
    checks = {
        "input": [{"type": "expect_column_values_to_be_between", "kwargs": {"column": "id", "min_value": 11_000}}]
    }
    where, _ = run(reviews(12_000), where="id >= 11000", limit=2, checks=checks)["steps"]
    assert (where["rows_in"], where["rows_out"]) == (11_002, 2)
    assert [row["id"] for row in read_rows(run.folder / "out.sample.jsonl")] == [11_000, 11_001]


def test_a_row_that_where_cannot_judge_refuses_the_input(run, server):
    with pytest.raises(InputRefused, match=r"in.jsonl line 2: where cannot judge this row: .*'n/a'.*try_cast"):
        run([{"text": "5"}, {"text": "n/a"}], where="text::int > 1")
    assert server.prompts == []


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet", "parts/"])
def test_no_rows_left_is_an_empty_output(run, steps, server, output):
    fields = {"output": f"{run.folder}/{output}", "metrics": {"n": "count(*)", "mean": "avg(id)"}}
    assert run(where="id < 0", **fields)["metrics"] == {"n": 0, "mean": None}
    more = [{"name": "part", "split": "answer", "size": 5}, {"name": "j", "prompt": "{{ part }}"}, {"collect": "part"}]
    manifest = run(prompt=None, steps=[ASK, {"filter": "answer = ''"}, *more], **fields)
    assert (manifest["status"], manifest["rows"]["total"], len(server.prompts)) == ("published", 0, 20)
    if output == "out.parquet":
        assert pq.read_table(run.folder / output).schema.field("j").type == pa.list_(pa.string())


@pytest.mark.parametrize(
    ("name", "columns"),
    [("empty.jsonl", ["text"]), ("header.csv", ["id", "text"]), ("empty.parquet", ["id", "text"]), ("none/", ["text"])],
)
def test_an_empty_input_is_refused_unless_it_is_allowed(run, name, columns):
    (run.folder / "empty.jsonl").touch()
    (run.folder / "header.csv").write_text("id,text\n")
    pq.write_table(pa.Table.from_pylist(reviews(1)).slice(0, 0), run.folder / "empty.parquet")
    (run.folder / "none").mkdir()
    fields = {"input": f"{run.folder}/{name}", "output": run.folder / "out.parquet", "where": "len(text) > 1"}
    with pytest.raises(InputRefused, match="there are no"):
        run(**fields)
    run(allow_empty=True, checks={"output": "no_empty_answers"}, **fields)
    published = pq.read_table(run.folder / "out.parquet")
    assert (len(published), published.column_names[: len(columns) + 1]) == (0, [*columns, "output"])


def test_a_missing_input_is_not_an_empty_one(run):
    for name in ("missing.jsonl", "missing/", "missing/*.csv"):
        with pytest.raises(InputRefused):
            run(input=f"{run.folder}/{name}", allow_empty=True)


def test_output_checks_see_computed_columns_that_are_not_published(steps):
    right = {"name": "right", "compute": "answer = 'echo a'"}
    accuracy = lambda least: {  # noqa: E731
        "output": [{"type": "expect_column_mean_to_be_between", "kwargs": {"column": "right", "min_value": least}}]
    }
    assert steps(["a", "b"], ASK, right, select=["text"], checks=accuracy(0.5)) == [{"text": "a"}, {"text": "b"}]
    with pytest.raises(OutputRejected, match="right"):
        steps(None, ASK, right, select=["text"], checks=accuracy(0.6))


def test_passed_through_values_are_unchanged_by_any_step(run):
    table = pa.table(
        {
            "text": pa.array(["a b", "c", "d e"], pa.string_view()),
            "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
            "at": pa.array([1, 2, 3], pa.timestamp("ns", "Asia/Tokyo")),
            "price": [Decimal("1.10"), None, Decimal("3.00")],
            "big": pa.array([2**64 - 1, 0, 1], pa.uint64()),
            "tags": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        }
    )
    written = [{"filter": "kind = 'x'"}, {"name": "word", "split": "text", "size": 1}]
    result = rowmill.run(input=table, store=run.store, steps=written, progress=False).to_arrow()
    assert result.select(table.column_names).equals(pa.concat_tables(table.slice(at, 1) for at in (0, 0, 2, 2)))

    run.input.write_text('{"text": "a b", "n": 1.10, "big": 123456789012345678901234567890}\n')
    run(prompt=None, steps=written[1:])
    assert run.output.read_text().count('"n": 1.10, "big": 123456789012345678901234567890') == 2
    run(prompt=None, steps=written[1:], select=["big", "word"])
    assert run.rows == [{"big": 123456789012345678901234567890, "word": word} for word in "ab"]


def test_computed_numbers_are_plain_numbers(run):
    columns = {"total": "list_sum([id, 1])", "half": "if(id > 0, 0.5, 1.0)", "day": "date '2027-01-31' + id::int"}
    written = [{"name": name, "compute": text} for name, text in columns.items()]
    result = rowmill.run(input=reviews(1), store=run.store, steps=written, select=list(columns), progress=False)
    assert result.to_list() == [{"total": 1, "half": 1.0, "day": dt.date(2027, 1, 31)}]
    assert result.to_arrow().schema.types == [pa.int64(), pa.float64(), pa.date32()]


@pytest.mark.parametrize("select", [[], ["word", "thing"]])
def test_a_frame_gets_its_own_index_and_objects_back(run, select):
    things = [object(), object(), object()]
    frame = pd.DataFrame(
        {"text": ["a b", "c", "d"], "thing": things, "n": pd.array([1, 2, 3], "Int8")}, index=[7, 8, 9]
    )
    fields = {"where": "n <> 2", "steps": [{"name": "word", "split": "text", "size": 1}], "select": select}
    fields |= {"store": run.store, "progress": False}
    back = rowmill.run(input=frame, **fields).to_pandas()
    assert (list(back.index), list(back["word"])) == ([7, 7, 9], ["a", "b", "d"])
    assert list(back["thing"]) == [things[0], things[0], things[2]]
    assert list(back.columns) == select or back["n"].dtype == "Int8"
    for given in (
        frame.to_dict("records"),
        pl.DataFrame({"text": frame["text"].tolist(), "thing": things, "n": [1, 2, 3]}),
    ):
        result = rowmill.run(input=given, **fields)
        rows = result.to_list() if isinstance(given, list) else result.to_polars().to_dicts()
        assert [(row["word"], row["thing"]) for row in rows] == [("a", things[0]), ("b", things[0]), ("d", things[2])]
        assert not select or list(rows[0]) == select


def test_a_row_without_parts_stays_and_is_not_asked(steps, server):
    rows = [{"id": 1, "items": []}, {"id": 2, "items": [None, "x"]}, {"id": 3}]
    written = [{"name": "item", "explode": "items"}, {"name": "answer", "prompt": "{{ id }}:{{ item }}"}]
    assert [(row["id"], row["item_index"]) for row in steps(rows, *written)] == [(1, None), (2, 0), (2, 1), (3, None)]
    assert sorted(server.prompts) == ["2:", "2:x"]
    collected = steps(rows, *written, {"collect": "item"}, {"name": "after", "prompt": "{{ id }}"})
    assert [(row["item"], row["after"]) for row in collected] == [
        ([], "echo 1"),
        ([None, "x"], "echo 2"),
        ([], "echo 3"),
    ]


def test_exploded_copies_of_a_row_are_sampled_apart(steps):
    rows = steps(["a"], {"name": "copy", "explode": "range(3)"}, ASK | {"sampling": {"temperature": 1}})
    assert len({row["answer"] for row in rows}) == 3


def test_columns_are_found_as_people_spell_them(run, steps):
    source = run.folder / "in.csv"
    source.write_text("Export of May\n\n Long Text ;STARS\na b;5\nc;1\n")
    written = [{"name": "part", "split": "long text", "size": 1}, {"name": "n", "compute": 'len("Long Text")'}]
    rows = steps(None, *written, input=source, where="stars::int > 3", select=["part", "n", "stars"])
    assert rows == [{"part": part, "n": 3, "STARS": "5"} for part in "ab"]


def test_an_output_with_row_errors_can_be_the_next_jobs_input(run, steps):
    first = steps(["a"], ASK)
    assert list(steps(first, {"name": "n", "compute": 1})[0])[-4:] == ["row_error", "n", "n_error", "row_error_2"]


def test_a_column_of_several_types_is_compared_as_its_text(steps):
    rows = [{"code": code} for code in ("A1", 7, "7", None, {"k": "A2"})]
    written = [{"name": "k", "compute": "try(code->>'k')"}, {"filter": "code like 'A%' or code = '7' or k = 'A2'"}]
    assert [row["code"] for row in steps(rows, *written, metrics={"n": "count(distinct code)"})] == [
        "A1",
        7,
        "7",
        {"k": "A2"},
    ]
    assert steps.manifest["metrics"] == {"n": 3}


@pytest.mark.parametrize("kept", ["true", "false"])
def test_values_of_no_one_type_can_be_exploded_and_collected(run, kept):
    written = [
        {"name": "item", "explode": "items"},
        {"filter": kept},
        {"collect": "item"},
        {"name": "n", "compute": "len(item)"},
    ]
    fields = {"output": run.folder / "out.parquet", "select": ["item", "n"], "metrics": {"most": "max(len(item))"}}
    result = rowmill.run(input=[{"items": [1, "a"]}], steps=written, progress=False, **fields)
    assert result.to_list() == [{"item": [1, "a"], "n": 2} if kept == "true" else {"item": [], "n": 0}]
    assert len(result.to_pandas()) == len(pq.read_table(run.folder / "out.parquet")) == 1


def test_nan_is_null(steps):
    written = [{"name": "ratio", "compute": "a / b"}, {"filter": "ratio > 0.1 or a = 0"}]
    rows = steps(
        [{"a": 1, "b": 2}, {"a": 0, "b": 0}, {"a": float("nan"), "b": 1}], *written, metrics={"m": "avg(ratio)"}
    )
    assert ([row["ratio"] for row in rows], steps.manifest["metrics"]) == ([0.5, None], {"m": 0.5})


def test_a_row_whose_parts_were_all_skipped_has_nothing_to_sum_up(steps, server):
    parts = [
        {"name": "part", "split": "text", "size": 1},
        {"name": "note", "when": "part = 'a'", "prompt": "{{ part }}"},
    ]
    rows = steps(
        ["a b", "b c"], *parts, {"collect": "part"}, {"name": "sum", "prompt": "Sum {{ note | select | join }}"}
    )
    assert (server.prompts, rows[1]["sum_error"][:6]) == (["a", "Sum echo a"], "empty:")


def test_steps_can_be_given_as_flags(run, server):
    flags = ["--input", run.input, "--output", run.output, "--url", server.url, "--no-prefect", "--where", "id < 2"]
    flags += ["--steps", "[{name: a, prompt: '{{ text }}'}]", "--select", "a,id", "--metrics.ids", "sum(id)"]
    done = invoke("run", *flags)
    assert run.rows == [{"a": f"echo review {number}", "id": number} for number in range(2)]
    assert "  Metric   ids = 1\n" in done.stderr
    assert re.search(r"step +kind +in +out +skipped +failed +cached +inferred\n +where +filter +20 +2 ", done.stderr)
