"""A step takes a table and gives a table, whose rows have an id, a status and, if made from others, a parent."""

from contextlib import ExitStack

import pytest

from rowmill.data import Status, from_records
from rowmill.pipeline import stages
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.run import open_run
from rowmill.types import Failure
from support.rows import write_rows
from support.server import error, prompt_of, saying


def apply(step, table):
    plan = stages.plan(table, step)
    stages.infer(plan, step)
    return step.merge(table, plan)[0]


def test_one_steps_table_feeds_the_next_which_asks_no_row_that_has_no_answer(run, server):
    write_rows(run.input, [{"text": "a"}, {"text": "refused"}, {"text": ""}])
    server.fault = lambda body: error(400, "unfit") if prompt_of(body) == "refused" else None
    jobs = [run.job(output_column="first"), run.job(prompt="Judge {{ text }} {{ first }}", output_column="second")]
    with ExitStack() as stack:
        one, two = (stack.enter_context(open_run(job, RunOptions())) for job in jobs)
        table = apply(two.step, apply(one.step, stages.ingest(one.input, [], None, one.scratch)))
        [rows] = table.partitions()
        assert sorted(server.prompts) == ["Judge a echo a", "a", "refused"]
        assert rows.values("second") == ["echo Judge a echo a", None, None]
        assert [rows.status(index) for index in range(3)] == [Status.OK, Status.FAILED, Status.EMPTY]
        assert (list(rows.ids), rows.failures[1]) == ([0, 1, 2], Failure("HTTP 400", "unfit", 400))

        records = from_records(({"n": number} for number in range(3)), run.folder / "records", parent=table)
        assert (list(next(records.partitions()).parents), records.place(2)) == ([0, 1, 2], "in.jsonl line 3")


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_large_answers_are_merged_a_few_at_a_time_and_stay_with_their_rows(run, server, name):
    texts = [f"t{row % 7}" for row in range(400)]
    lines = [f'{{"n": "{row}", "text": "{text}"}}' for row, text in enumerate(texts)]
    if name == "in.csv":
        lines = ["n,text", *(f"{row},{text}" for row, text in enumerate(texts))]
    (run.folder / name).write_text("\n".join(lines))
    server.fault = lambda body: error(400) if prompt_of(body) == "t3" else saying(prompt_of(body) * 30_000)
    fields = {"input": run.folder / name, "input_schema": {"n": "int"}, "checks": {"max_failed_fraction": 1}}
    jobs = [run.job(output_column=column, **fields) for column in ("first", "second")]
    with ExitStack() as stack:
        one, two = (stack.enter_context(open_run(job, RunOptions())) for job in jobs)
        table = apply(two.step, apply(one.step, stages.ingest(one.input, [], None, one.scratch)))
        partitions = list(table.partitions())
        assert max(rows.cells["first"].nbytes for rows in partitions) <= 8 * 2**20
        assert [rows.ids for rows in table.partitions([])] == [rows.ids for rows in partitions]
        records = [record for rows in partitions for record in rows.records()]
        assert [(record["n"], record["text"]) for record in records] == list(enumerate(texts))
        answers = [None if text == "t3" else text * 30_000 for text in texts]
        assert [record["first"] for record in records] == [record["second"] for record in records] == answers
        assert [rows.start + index for rows in partitions for index in rows.failures] == list(range(3, 400, 7))
