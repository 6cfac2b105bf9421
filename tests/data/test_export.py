import csv
import datetime as dt
import json
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.data import JSON, export, from_records, output_format
from rowmill.errors import BadJob
from rowmill.job.formats import OutputOptions


def with_answers(data, ingested, answers):
    with pa.ipc.new_file(data.folder / ".answers", answers.schema) as file:
        for batch in ingested.partitions([]):
            file.write_batch(answers.slice(batch.start, len(batch)))
    return ingested.extended(data.folder / ".answers")


def test_answers_are_appended_to_json_rows_as_written(data):
    ingested = data.read(data.file("a.jsonl", '{"n": 1.50 }\n{ }\n'))
    vectors = pa.array([[0.1, 2], None], pa.list_(pa.float32(), 2))
    answers = pa.record_batch({"raw": pa.array(['{"a":\n1}', None], JSON), "v": vectors})
    written = data.export(with_answers(data, ingested, answers), "jsonl").read_text()
    assert written == '{"n": 1.50 ,"raw":{"a": 1},"v":[0.1,2.0]}\n{"raw":null,"v":null}\n'


@pytest.mark.parametrize(
    ("cells", "written"),
    [
        (pa.array([1], pa.timestamp("ns", "UTC")), '"1970-01-01T00:00:00.000000001+00:00"'),
        (pa.array([1], pa.time64("ns")), '"00:00:00.000000001"'),
        (pa.array([3_000_000], pa.date32()), '"10183-09-21"'),
        (pa.array([dt.timedelta(seconds=90.5)]), '"PT90.5S"'),
        (pa.array([Decimal("12345678901234567890.10")]), "12345678901234567890.10"),
        (pa.array([2**64 - 1], pa.uint64()), "18446744073709551615"),
        (pa.array([[float("inf"), None]]), '["Infinity",null]'),
        (pa.array([{"b": b"\xff"}]), '{"b":"/w=="}'),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), '{"a":1}'),
        (pa.array(["a\u2028"]).dictionary_encode(), '"a\\u2028"'),
    ],
)
def test_typed_values_lose_nothing_in_json_lines(data, cells, written):
    pq.write_table(pa.table({"v": cells}), data.folder / "a.parquet")
    assert data.export(data.read(data.folder / "a.parquet"), "jsonl").read_text() == f'{{"v":{written}}}\n'


def test_a_type_that_parquet_lacks_is_written_as_json(data):
    union = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])
    with pa.ipc.new_stream(data.folder / "a.arrow", pa.schema({"v": union.type})) as file:
        file.write_table(pa.table({"v": union}))
    assert pq.read_table(data.export(data.read(data.folder / "a.arrow"), "parquet"))["v"].to_pylist() == [
        "1",
        '"b"',
    ]


@pytest.mark.parametrize(("format", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_formulas_are_neutralised_and_counted_unless_turned_off(data, format, delimiter):
    formulas, harmless = ["=1+1", " @SUM(A1)", "-2+3", "+cmd|x", "\t1"], ["-5", "+1.5e3", "-", "a=b", "x;=1"]
    ingested = from_records(({"=v": cell, "n": -1} for cell in formulas + harmless), data.folder)

    def written(**options):
        exported = export(ingested, data.folder, format, OutputOptions(**options), parts=False)
        with open(exported.files[0], newline="") as file:
            return [row[0] for row in csv.reader(file, delimiter=delimiter)], exported.neutralised

    assert written() == (["'=v", *(f"'{cell}" for cell in formulas), *harmless], 6)
    assert written(neutralise_formulas=False) == (["=v", *formulas, *harmless], 0)


def test_csv_cells_come_from_json_rows_not_from_the_columns_type(data):
    path = data.file("a.jsonl", '{"n": 4, "v": "a\\ud83d"}\n{"n": 4.5, "v": [true]}\n{"v": 18446744073709551617}')
    expected = b"n,v\r\n4,a\\ud83d\r\n4.5,[true]\r\n,18446744073709551617\r\n"
    assert data.export(data.read(path), "csv").read_bytes() == expected


def test_parquet_opens_elsewhere_when_the_first_thousands_of_rows_failed(data):
    import datasets
    import pandas as pd

    failed = 9000
    ingested = data.read(data.file("a.jsonl", '{"id":1,"meta":{},"note":null}\n' * failed + '{"id":"b-2"}'))
    answers = {
        "output": pa.array([None] * failed + [{"label": "pos"}]),
        "vector": pa.array([None] * failed + [[0.5, 1]], pa.list_(pa.float32(), 2)),
        "raw": pa.array([None] * failed + ['{"a":1}'], JSON),
    }
    path = str(data.export(with_answers(data, ingested, pa.record_batch(answers)), "parquet"))
    assert pd.read_parquet(path)["output"].iloc[-1] == {"label": "pos"}
    assert duckdb.execute("select output.label, raw->>'a' from read_parquet(?)", [path]).fetchall()[-1] == ("pos", "1")
    assert datasets.Dataset.from_parquet(path, cache_dir=str(data.folder / "hub"))[failed]["vector"] == [0.5, 1]


@pytest.mark.parametrize("format", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("source", ["a.jsonl", "a.csv"])
def test_parts_hold_every_row_once_in_order_and_the_same_bytes_each_time(data, format, source):
    ids = [str(number) for number in range(10_000)]
    text = "id\n" + "\n".join(ids) if source == "a.csv" else "\n".join(json.dumps({"id": id}) for id in ids)
    ingested = with_answers(data, data.read(data.file(source, text)), pa.record_batch({"output": ids}))
    first, again = (
        export(ingested, data.folder / to, format, OutputOptions(part_rows=3000), parts=True) for to in "ab"
    )
    assert [Path(file).name for file in first.files] == [f"part-0000{number}.{format}" for number in range(4)]
    assert [data.read(file).rows for file in first.files] == [3000, 3000, 3000, 1000]
    assert data.rows(data.folder / "a") == [{"id": id, "output": id} for id in ids]
    assert [Path(file).read_bytes() for file in first.files] == [Path(file).read_bytes() for file in again.files]


def test_parts_share_one_schema(data):
    ingested = data.read(data.file("a.jsonl", '{"a":1}\n{"a":1.5,"b":"late"}'))
    files = export(ingested, data.folder, "parquet", OutputOptions(part_rows=1), parts=True).files
    assert [pq.read_schema(file) for file in files] == [pa.schema({"a": pa.float64(), "b": pa.string()})] * 2


def test_an_outputs_name_gives_its_format():
    assert [output_format(name) for name in ("a.CSV", "s3://b.c/a.parquet", "out", "a.b/", "run-1.5")] == [
        "csv",
        "parquet",
        None,
        None,
        None,
    ]
    with pytest.raises(BadJob, match=r"\.jsonl, \.parquet, \.csv, \.tsv"):
        output_format("a.xlsx")
