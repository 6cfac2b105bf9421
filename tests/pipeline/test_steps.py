"""A step takes a table and gives a table, whose rows have an id, a status and, if made from others, a parent."""

from contextlib import ExitStack

from rowmill.data import Status, from_records
from rowmill.pipeline import stages
from rowmill.pipeline.run import RunOptions, open_run
from rowmill.types import Failure
from support.rows import write_rows
from support.server import error, prompt_of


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
