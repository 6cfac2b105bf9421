"""Plain rows are rendered a column at a time. That must never change a key, or users would pay again."""

import json
import random
from itertools import groupby

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from rowmill import Job
from rowmill._util.blobs import read_blobs
from rowmill.data import ingest
from rowmill.job.split import input_settings
from rowmill.modes import PlainRequests
from rowmill.plan.render import render_table
from rowmill.plan.sort_keys import sort_keys
from rowmill.types import Model
from support.parts import mode_of

cells = st.one_of(
    st.text(st.sampled_from(' \n\u2028"\\{}%é😀\ud83da'), max_size=6),
    st.sampled_from([None, True, 0, -0.0, 1.5, float("nan"), 2**70, [], [1, 2], {"k": 1}, "long " * 200]),
)
tables = st.lists(st.dictionaries(st.sampled_from("ab"), cells, min_size=1) | st.just("broken"), max_size=12)


def rendered(mode, table, folder):
    totals = render_table(table, mode, b"job", folder)
    asked = pq.read_table(folder / "requests.parquet").sort_by("row")
    bodies = read_blobs(folder / "bodies", asked["body_at"].to_pylist(), asked["body_size"].to_pylist())
    return totals, asked.drop_columns("body_at").to_pylist(), bodies, pq.read_table(folder / "unasked.parquet")


@pytest.mark.parametrize(
    "fields",
    [
        {"input_column": "a"},
        {"prompt": "{% raw %}{x} 5%{% endraw %} {{ b }}, {{ a }} and {{ b }}", "system": "Be brief."},
        {"prompt": "Say {{ a }}", "sampling": {"temperature": 1}},
        {"prompt": "query: {{ a }}", "mode": "embed"},
        {"input_column": "b", "mode": "classify"},
    ],
)
@settings(derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(rows=tables)
@example(rows=[])
def test_plain_rows_get_the_requests_that_they_would_get_one_by_one(tmp_path, fields, rows):
    lines = [json.dumps(row) for row in [{"a": "x", "b": "y"}, *rows]]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    job = Job(input=str(tmp_path / "in.jsonl"), model="m", checks={"on_invalid": "mark"}, **fields)
    table = ingest(input_settings(job), tmp_path / "input")
    mode = mode_of(job, Model("openai", "m", chat=True), table.schema, tmp_path)
    assert 0 in mode.render_plain(next(table.partitions(mode.columns))).positions
    together = rendered(mode, table, tmp_path)
    mode.render_plain = lambda partition: PlainRequests()
    assert rendered(mode, table, tmp_path) == together


@pytest.mark.parametrize("left_out", [0, 9])
@pytest.mark.parametrize("shared", [60, 500, 40_000])
def test_bodies_that_share_a_start_are_neighbours(shared, left_out):
    chance = random.Random(shared)
    start = b"all have this start, which is longer than a key's head. "
    documents = [start + chance.randbytes(shared) for _ in range(5)]
    sections = [document + chance.randbytes(shared) for document in documents for _ in range(4)]
    bodies = [section + chance.randbytes(chance.randrange(90)) for section in sections for _ in range(3)] + [b"", b"x"]
    chance.shuffle(bodies)
    keys = sort_keys(b"".join(bodies), np.array([len(body) for body in bodies]), left_out).to_pylist()
    ordered = [body for _, body in sorted(zip(keys, bodies, strict=True))]
    for groups in (documents, sections):
        assert len(list(groupby(body[: len(groups[0])] for body in ordered))) == len(groups) + 2
    assert keys == [sort_keys(body, np.array([len(body)]), left_out)[0].as_py() for body in bodies]


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_text_and_the_same_text_as_a_message_are_asked_once(run, system):
    texts = ["hello", "hm", "zz", "{", "a"]
    values = [*texts, *([{"role": "user", "content": text}] for text in texts)]
    manifest = run([{"text": value} for value in values], prompt=None, input_column="text", system=system)
    assert (manifest["rows"]["inferred"], manifest["rows"]["reused"]) == (5, 5)
