"""However large its values are, a step's table is read a few MiB at a time."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill import run as run_job
from support.rows import write_rows
from support.server import error, prompt_of, saying


def table_of(run, **fields):
    """The result must stay alive for as long as its table is read."""
    run.result = run_job(run.job(prompt=None, output=run.folder / "out.parquet", **fields), progress=False)
    return run.result._rows


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_large_answers_are_merged_a_few_at_a_time_and_stay_with_their_rows(run, server, name):
    texts = [f"t{row % 7}" for row in range(400)]
    lines = [f'{{"n": "{row}", "text": "{text}"}}' for row, text in enumerate(texts)]
    if name == "in.csv":
        lines = ["n,text", *(f"{row},{text}" for row, text in enumerate(texts))]
    (run.folder / name).write_text("\n".join(lines))
    server.fault = lambda body: error(400) if prompt_of(body) == "t3" else saying(prompt_of(body) * 30_000)
    steps = [{"name": "first", "prompt": "{{ text }}"}, {"name": "second", "compute": "first"}]
    table = table_of(
        run, input=run.folder / name, input_schema={"n": "int"}, checks={"max_failed_fraction": 1}, steps=steps
    )
    partitions = list(table.partitions())
    assert max(rows.cells["first"].nbytes for rows in partitions) <= 8 * 2**20
    records = [record for rows in partitions for record in rows.records()]
    assert [(record["n"], record["text"]) for record in records] == list(enumerate(texts))
    answers = [None if text == "t3" else text * 30_000 for text in texts]
    assert [record["first"] for record in records] == [record["second"] for record in records] == answers
    assert [rows.start + index for rows in partitions for index in rows.failures] == list(range(3, 400, 7))


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_long_text_is_not_copied_for_each_of_its_parts(run, name):
    rows = [{"id": 0, "text": "short"}, {"id": 1, "text": "word " * 200_000}, {"id": 2, "text": "short"}]
    if name == "in.jsonl":
        write_rows(run.input, rows)
    else:
        pq.write_table(pa.Table.from_pylist(rows), run.folder / name)
    steps = [{"name": "part", "split": "text", "size": 1000}]
    table = table_of(run, input=run.folder / name, steps=steps, select=["id", "part"], scratch=run.folder / "scratch")
    assert table.rows == 202
    assert sum(file.stat().st_size for file in (run.folder / "scratch").rglob("*")) < 4 * 2**20
    assert len(list(table.partitions())) == 1
    whole = replace(table, selected=None)
    assert max(rows.row_bytes().sum() for rows in whole.partitions(["text"])) <= 8 * 2**20
