import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill._util import jsontext
from rowmill.data import from_records
from rowmill.errors import RowmillError
from rowmill.types import Failure


def test_batches_are_capped_and_cut_alike_whatever_the_columns(data):
    pq.write_table(
        pa.table({"id": range(20_000), "text": ["a"] * 19_980 + ["b" * 2**20] * 20}), data.folder / "a.parquet"
    )
    ingested = data.read(data.folder / "a.parquet")
    cuts = [[(batch.start, len(batch)) for batch in ingested.partitions(columns)] for columns in (None, ["id"], [])]
    assert cuts[0] == cuts[1] == cuts[2]
    assert all(len(batch) <= 8192 and batch.arrow().nbytes <= 8 * 2**20 for batch in ingested.partitions())
    assert [row["id"] for batch in ingested.partitions(["id"]) for row in batch.records()] == list(range(20_000))


def test_a_snapshot_does_not_change_with_its_source(data):
    ingested = data.read(data.file("a.csv", "text\na\n"))
    data.file("a.csv", "text\nb\n")
    assert next(ingested.partitions()).records() == [{"text": "a"}]


def test_marks_add_up_and_a_row_keeps_its_first(data):
    ingested = data.read(data.file("a.jsonl", "broken\n" + '{"a":1}\n' * 9000), mark=True)
    marked = ingested.marked([(0, Failure("test", "second")), (9000, Failure("test", "last"))])
    problems = {
        batch.start + index: str(why) for batch in marked.partitions([]) for index, why in batch.failures.items()
    }
    assert list(problems) == [0, 9000]
    assert problems[0].startswith("invalid input: a.jsonl line 1:") and problems[0].endswith("broken")


def test_python_records_get_the_spellings_of_json_lines(data):
    record = {"day": dt.date(2024, 2, 1), "n": np.int64(3), "v": np.array([0.5]), "d": Decimal("1.10"), "b": b"\xff"}
    written = data.export(from_records([record, {}], data.folder), "jsonl").read_text()
    assert written == '{"day":"2024-02-01","n":3,"v":[0.5],"d":1.10,"b":"/w=="}\n{}\n'


@pytest.mark.parametrize("record", [{"a": object()}, ["a"], {"\ud800": 1}])
def test_a_record_that_cannot_be_written_names_its_row(data, record):
    with pytest.raises(RowmillError, match="row 2"):
        from_records([{"a": 1}, record], data.folder)


@pytest.mark.parametrize("value", [2**64, -(2**63) - 1, [10**40, None], "\ud83d", {"a": 1.5, "b": "1" * 30}])
@pytest.mark.parametrize("padding", range(4))
def test_json_text_is_exact(value, padding):
    assert repr(jsontext.loads(b" " * padding + jsontext.dumps(value))) == repr(value)


def test_a_number_that_json_lacks_is_spelled_out_rather_than_lost():
    assert jsontext.dumps({1: [float("nan"), np.float32("-inf"), None]}) == b'{"1":["NaN","-Infinity",null]}'
