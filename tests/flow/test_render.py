"""Plain rows are drafted a column at a time. That must never change a key, or users would pay again."""

import json

import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from rowmill import Job
from rowmill._util.blobs import read_blobs
from rowmill.data import ingest
from rowmill.modes import PlainRequests, create_mode
from rowmill.plan.render import Drafts
from rowmill.types import Model

cells = st.one_of(
    st.text(st.sampled_from(' \n\u2028"\\{}%é😀\ud83da'), max_size=6),
    st.sampled_from([None, True, 0, -0.0, 1.5, 2**70, [], [1, 2], {"k": 1}, "long " * 200]),
)
tables = st.lists(st.dictionaries(st.sampled_from("ab"), cells, min_size=1) | st.just("broken"), max_size=12)


def drafted(mode, snapshot, folder):
    drafts = Drafts(folder)
    drafts.write(snapshot, mode, b"job")
    asked = pq.read_table(folder / "drafts.parquet").sort_by("row")
    bodies = read_blobs(folder / "bodies", asked["body_at"].to_pylist(), asked["body_size"].to_pylist())
    return drafts, asked.drop_columns("body_at").to_pylist(), bodies, pq.read_table(folder / "unasked.parquet")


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
def test_plain_rows_get_the_drafts_that_they_would_get_one_by_one(tmp_path, fields, rows):
    lines = [json.dumps(row) for row in [{"a": "x", "b": "y"}, *rows]]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    job = Job(input=str(tmp_path / "in.jsonl"), model="m", checks={"on_invalid": "mark"}, **fields)
    snapshot = ingest(job, tmp_path / "input")
    mode = create_mode(job, Model("openai", "m", chat=True), snapshot.schema, tmp_path)
    assert 0 in mode.render_plain(next(snapshot.partitions(mode.columns))).positions
    together = drafted(mode, snapshot, tmp_path)
    mode.render_plain = lambda batch: PlainRequests()
    assert drafted(mode, snapshot, tmp_path) == together
