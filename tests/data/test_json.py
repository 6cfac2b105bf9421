import json

import pyarrow as pa
import pytest

from rowmill.data import JSON

CLEAN = [{"id": 1, "text": "é"}, {"id": 2, "text": "b"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.JSONL", "a.txt", "a"])
@pytest.mark.parametrize(
    "content",
    [
        LINES.replace("\n", "\r\n\r\n"),
        LINES.replace("{", "\ufeff{"),
        LINES.encode("utf-16"),
        json.dumps(CLEAN),
        json.dumps(CLEAN, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in CLEAN),
    ],
    ids=["crlf", "joined-boms", "utf-16", "array", "indented-array", "indented-records"],
)
def test_records_are_found_however_they_are_laid_out(data, name, content):
    if isinstance(content, bytes) and "json" not in name.lower():
        name += ".jsonl"
    assert data.rows(data.file(name, content)) == CLEAN


def test_a_row_passes_through_as_it_was_written(data):
    written = b'{"n": 4, "x": 1.50, "big": -9223372036854775809, "s": "\\ud83d"}\n{"n": 4.5, "x": 1e5}\n'
    path = data.file("a.jsonl", written)
    assert data.export(data.read(path), "jsonl").read_bytes() == written
    assert repr(data.rows(path)[0]) == repr({"n": 4, "x": 1.5, "big": -9223372036854775809, "s": "\ud83d"})


@pytest.mark.parametrize(
    ("first", "last", "kind"),
    [
        (None, "a", pa.string()),
        (4, 4.5, pa.float64()),
        ([], [None, 1], pa.list_(pa.int64())),
        ({}, {"a": [None]}, pa.struct({"a": pa.list_(pa.null())})),
        ("2024-01-02", "2024-01-03", pa.string()),
        (2**60 + 1, 0.5, JSON),
        (1.5, True, JSON),
        (1, "b", JSON),
        (1, 2**63, JSON),
        ({}, {}, JSON),
        ("a", "\udc00", JSON),
        ([{"a": 1}], [{"a": "b"}], JSON),
        ({"a": 1}, {"\udc00": 1}, JSON),
    ],
)
@pytest.mark.parametrize("between", [0, 8200])
def test_a_columns_type_holds_its_last_value_too(data, first, last, kind, between):
    path = data.file("a.jsonl", json.dumps({"v": first}) + "\n" + '{"x":0}\n' * between + json.dumps({"v": last}))
    cells = pa.concat_tables(batch.arrow() for batch in data.read(path).partitions(["v"]))["v"]
    assert cells.type == kind
    assert (json.loads(cells[-1].as_py()) if kind == JSON else cells[-1].as_py()) == last


def test_nan_is_read_as_python_writes_it(data):
    assert repr(data.column(data.file("a.jsonl", '{"v": NaN}\n{"v": -Infinity}'), "v")) == "[nan, -inf]"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "a"} {"text": "b"}', "not valid JSON"),
        (b'"just text"', "not a JSON object"),
        (b'{"text": "a", "text": "b"}', "key text twice"),
        (b'{"m": {"k" : 1, "k" : 2}}', "key k twice"),
        (b'{"text": "caf\xe9"}', "input_options.encoding"),
        (b'{"v": ' + b"[" * 200 + b"]" * 200 + b"}", "nested more than 200"),
        (b'{"v": ' + b"9" * 5000 + b"}", "4,300 digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_line_is_refused_by_number_or_marked_in_place(data, any_block_size, line, cause):
    path = data.file("a.jsonl", b'{"text": "a"}\r\n\r\n' * 20 + line + b'\n{"text": "z"}\n')
    assert "a.jsonl line 41:" in data.refusal(path)
    assert cause in data.refusal(path)
    assert data.column(path, mark=True) == [*"a" * 20, None, "z"]
    assert list(data.problems(path)) == [20]


def test_a_record_of_megabytes_in_an_array_is_read_whole(data):
    rows = [{"text": '"]}' * 2**20}, {"text": "b"}]
    assert data.rows(data.file("a.json", json.dumps(rows))) == rows


def test_the_deepest_record_allowed_can_be_written_in_every_format(data):
    ingested = data.read(data.file("a.jsonl", '{"v":' + "[" * 199 + '"[[[["' + "]" * 199 + "}"))
    assert all(data.export(ingested, format).stat().st_size > 398 for format in ("jsonl", "csv", "parquet"))


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("", "line 22: the array is never closed"), ('{"a": 1}]', "line 22: a comma"), (',{"a": tru}]', "line 22: it is")],
)
def test_a_fault_in_an_array_is_refused_by_line(data, any_block_size, ending, cause):
    assert cause in data.refusal(data.file("a.json", "[\n" + ",\n".join(['{"text": "abc"}'] * 20) + "\n" + ending))


@pytest.mark.parametrize("table", [{"text": {"0": "a", "1": "b"}}, {"text": ["a", "b"]}, {"v": 1, "data": CLEAN}])
def test_a_whole_table_in_one_object_is_not_taken_for_one_row(data, table):
    path = data.file("a.json", json.dumps(table))
    assert "not a list of rows" in data.refusal(path)
    assert data.rows(path, format="jsonl") == [table]
