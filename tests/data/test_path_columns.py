"""Hive partitions, and the source column."""

import io

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def parquet():
    file = io.BytesIO()
    pq.write_table(pa.table({"text": ["a"]}), file)
    return file.getvalue()


def excel():
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["text"])
    book.active.append(["a"])
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("0.csv", "text\na\n"),
        ("0.jsonl", '{"text": "a"}'),
        ("0.json", '[{"text": "a"}]'),
        ("0.parquet", parquet()),
        ("0.xlsx", excel()),
    ],
    ids=lambda value: value if value[:2] == "0." else "",
)
def test_every_format_gets_the_columns_of_its_path(data, name, content):
    folders = ["city=New%20York/day=007", "city=__HIVE_DEFAULT_PARTITION__/day=008"]
    for folder in folders:
        data.file(f"in/{folder}/{name}", content)
    assert data.rows(
        data.folder / "in", columns=["text", "city", "file"], source_column="file", schema={"day": "int"}
    ) == [
        {"text": "a", "city": "New York", "day": 7, "file": f"{folders[0]}/{name}"},
        {"text": "a", "city": None, "day": 8, "file": f"{folders[1]}/{name}"},
    ]


def test_a_json_row_stays_as_written_and_its_own_value_wins(data):
    data.file("in/lang=en/a.jsonl", '{"text" : 1.50}\n{ }\n{"lang": "de"}\nbroken\n')
    written = data.export(data.read(data.folder / "in", mark=True), "jsonl").read_text().splitlines()
    assert written == ['{"text" : 1.50,"lang":"en"}', '{"lang":"en"}', '{"lang": "de"}', '{"lang":"en"}']


def test_the_source_column_hides_none(data):
    file = data.file("a.csv", "text,File\na,b\n")
    assert data.column(file, "from", source_column="from") == ["a.csv"]
    assert "a.csv has a column File already" in data.refusal(file, source_column="file")


def test_a_partition_is_not_posted_in_a_raw_body(run, server):
    file = run.folder / "requests" / "day=1" / "a.jsonl"
    file.parent.mkdir(parents=True)
    file.write_text('{"model": "m", "prompt": "a"}')
    run(input=run.folder / "requests", mode="raw", prompt=None, url=f"{server.url}/completions")
    assert server.bodies == [{"model": "m", "prompt": "a"}]


def test_a_folders_name_takes_no_columns_place_in_a_text_file(run, server):
    file = run.folder / "in" / "output=v1" / "lang=en" / "a.csv"
    file.parent.mkdir(parents=True)
    file.write_text("text,Lang\nb,English\n")
    run(input=run.folder / "in", prompt="In {{ lang }}: {{ text }}")
    assert server.prompts == ["In English: b"]
