"""Arbitrary tables, written and read back by other libraries, come through each format unchanged."""

import csv
import datetime as dt
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

seeded = settings(
    derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

texts = st.text(st.sampled_from('",;|\t\r\n \\=é\0\ufeff\u2028\x85😀a1') | st.characters(codec="utf-8"), max_size=12)
finite = st.floats(allow_nan=False, allow_infinity=False)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.integers(-5, 5) | finite | texts | st.just("\ud83d"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
json_rows = st.lists(
    st.dictionaries(st.sampled_from("abc") | texts, json_values, min_size=1, max_size=3), min_size=1, max_size=8
)
SCALARS = {
    pa.int8(): st.integers(-128, 127),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.bool_(): st.booleans(),
    pa.string(): texts,
    pa.large_string(): texts,
    pa.binary(): st.binary(),
    pa.date32(): st.dates(),
    pa.time64("us"): st.times(),
    pa.timestamp("ns", "Europe/Paris"): st.integers(-(2**62), 2**62),
    pa.duration("ms"): st.integers(-(2**40), 2**40),
    pa.decimal128(30, 2): st.decimals(-(10**20), 10**20, places=2),
    pa.null(): st.none(),
}


def nullable(values):
    return st.none() | values


typed_values = st.recursive(
    st.sampled_from(list(SCALARS.items())),
    lambda inner: (
        inner.map(lambda pair: (pa.list_(pair[0]), st.lists(nullable(pair[1]), max_size=3)))
        | inner.map(lambda pair: (pa.struct({"f": pair[0]}), st.fixed_dictionaries({"f": nullable(pair[1])})))
        | inner.map(lambda pair: (pa.map_(pa.string(), pair[0]), st.lists(st.tuples(texts, pair[1]), max_size=2)))
    ),
    max_leaves=3,
)


@st.composite
def typed_tables(draw):
    rows, columns = draw(st.integers(1, 6)), draw(st.dictionaries(texts, typed_values, min_size=1, max_size=3))
    return pa.table(
        {
            name: pa.array([draw(nullable(values)) for _ in range(rows)], kind)
            for name, (kind, values) in columns.items()
        }
    )


@st.composite
def text_tables(draw):
    width = draw(st.integers(1, 4))
    row = st.lists(texts, min_size=width, max_size=width).filter(lambda cells: "".join(cells).strip().strip("\x1a"))
    return [["text", "b", "c", "d"][:width], *draw(st.lists(row, min_size=1, max_size=30))]


def as_written(value, kind):
    """What a Parquet cell holds, without the fields that its row lacked."""
    if isinstance(kind, pa.JsonType) and value is not None:
        value = json.loads(value)
    if isinstance(value, dict):
        return {key: as_written(item, None) for key, item in value.items() if item is not None}
    return [as_written(item, None) for item in value] if isinstance(value, list) else value


@seeded
@given(text_tables(), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans())
def test_text_tables_come_through_every_format(data, any_block_size, table, delimiter, encoding, quote_all):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL).writerows(table)
    ingested = data.read(data.file("a.csv", text.getvalue().encode(encoding)))
    records = [dict(zip(table[0], row, strict=True)) for row in table[1:]]
    assert pq.read_table(data.export(ingested, "parquet")).to_pylist() == records
    assert [json.loads(line) for line in data.export(ingested, "jsonl").read_text().splitlines()] == records
    for format, between in (("csv", ","), ("tsv", "\t")):
        with data.export(ingested, format, neutralise_formulas=False).open(newline="") as file:
            assert list(csv.reader(file, delimiter=between, strict=True)) == table
        assert data.rows(file.name, quoting="standard") == records


@seeded
@given(json_rows, st.sampled_from(["lines", None, 2]))
def test_json_rows_come_through_json_lines_and_parquet(data, any_block_size, rows, indent):
    if indent == "lines":
        path = data.file("a.jsonl", "\n".join(map(json.dumps, rows)))
    else:
        path = data.file("a.json", json.dumps(rows, indent=indent))
    ingested = data.read(path)
    assert repr([json.loads(line) for line in data.export(ingested, "jsonl").read_text().splitlines()]) == repr(rows)
    assert repr(data.rows(path)) == repr(rows)
    table = pq.ParquetFile(data.export(ingested, "parquet")).read()
    for field, cells in zip(table.schema, table.columns, strict=True):
        expected = [as_written(row.get(field.name), None) for row in rows]
        assert [as_written(cell, field.type) for cell in cells.to_pylist()] == expected


@seeded
@given(typed_tables(), st.sampled_from(["parquet", "arrow", "arrows"]))
def test_typed_tables_come_through_parquet_and_arrow(data, table, format):
    path = data.folder / f"a.{format}"
    with {"parquet": pq.ParquetWriter, "arrow": pa.ipc.new_file, "arrows": pa.ipc.new_stream}[format](
        path, table.schema
    ) as file:
        file.write_table(table)
    ingested = data.read(path)
    assert pq.ParquetFile(data.export(ingested, "parquet")).read().equals(table)
    lines = data.export(ingested, "jsonl").read_text().splitlines()
    assert [list(json.loads(line)) for line in lines] == [table.column_names] * len(table)


@settings(seeded, max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.text('aé😀 <&"\n0', min_size=1),
            st.integers(-(10**14), 10**14),
            st.dates(dt.date(1901, 1, 1)),
            st.booleans(),
        ),
        min_size=1,
    )
)
def test_typed_rows_come_through_a_workbook(data, rows):
    book = openpyxl.Workbook()
    for row in [("text", "n", "day", "ok"), *((f"x{text}x", *rest) for text, *rest in rows)]:
        book.active.append(row)
    book.save(data.folder / "a.xlsx")
    assert [tuple(row.values()) for row in data.rows(data.folder / "a.xlsx")] == [
        (f"x{t}x", *rest) for t, *rest in rows
    ]
