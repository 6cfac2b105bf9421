import bz2
import gzip
import hashlib
import lzma
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill._util.files import Location
from rowmill.data import JSON, input_folder, match_column, single_file, stem, would_read
from rowmill.job.job import Job
from rowmill.job.split import input_settings

COMPRESSIONS = {
    "gz": gzip.compress,
    "zst": lambda raw: pa.compress(raw, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("extension", COMPRESSIONS)
def test_compressed_files_are_read_to_their_last_member_and_refused_when_cut(data, extension):
    compress = COMPRESSIONS[extension]
    content = compress(b"id,text\n1,a\n") + compress(b"2,b\n")
    assert data.column(data.file(f"a.CSV.{extension.upper()}", content)) == ["a", "b"]
    assert "cannot be read" in data.refusal(data.file(f"b.csv.{extension}", content[:-5]))
    assert data.column(data.file(f"c.parquet.{extension}", compress(parquet(text=["a"])))) == ["a"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", b"text\na\n"), ("a.csv.gz", gzip.compress(b"text\na\n")), ("a.pq", parquet(text=["a"]))],
    ids=["csv", "gzip", "parquet"],
)
@pytest.mark.parametrize("remote", [False, True])
def test_the_digest_of_one_file_is_its_sha256(data, name, content, remote):
    url = f"memory://{uuid.uuid4()}/{name}" if remote else data.folder / name
    Location.of(url).write(content)
    assert data.read(url).digest == hashlib.sha256(content).hexdigest()
    assert data.column(url, limit=1) == ["a"]


def test_a_folder_is_read_in_natural_order_without_what_lies_beside_the_data(data):
    for name in ("part-10.csv", "part-2.csv", "sub/x.csv", "part-1 [a].CSV"):
        data.file(f"in/{name}", f"text\n{name}\n")
    for name in ("_SUCCESS", ".x.csv", ".rowmill/a.parquet", "README.md", "LICENSE", "notes.txt", "o.manifest.json"):
        data.file(f"in/{name}", "text\nnot data\n")
    assert data.column(data.folder / "in") == ["part-1 [a].CSV", "part-2.csv", "part-10.csv", "sub/x.csv"]
    assert data.column(data.folder / "in/*.csv") == ["part-1 [a].CSV", "part-2.csv", "part-10.csv"]
    assert data.read(data.folder / "in").place(3) == "sub/x.csv line 2"


def test_brackets_in_a_name_that_exists_are_not_a_pattern(data):
    data.file("a1.csv", "text\nwrong\n")
    data.file("b1/a.csv", "text\nwrong\n")
    data.file("b[1]/a.csv", "text\nright\n")
    assert data.column(data.file("a[1].csv", "text\nright\n")) == ["right"]
    assert data.column(data.folder / "b[1]/*.csv") == ["right"]


def test_a_remote_path_may_be_a_folder_a_glob_or_a_prefix(data):
    root = f"memory://{uuid.uuid4()}"
    for name in ("req-1", "req-2", "other"):
        Location.of(f"{root}/{name}.jsonl").write(b'{"text": "%b"}' % name.encode())
    assert data.column(root) == ["other", "req-1", "req-2"]
    assert data.column(f"{root}/req*.jsonl") == data.column(f"{root}/req-") == ["req-1", "req-2"]


def test_files_with_differing_columns_share_one_schema(data):
    data.file("in/1.parquet", parquet(n=pa.array([1], pa.int8()), id=[7], m=[{"a": 1}]))
    data.file("in/2.jsonl", '{"n": 2.5, "m": {"b": "x"}}')
    data.file("in/3.csv", "text,id\nc,b-2\n")
    data.file("in/4.csv", "text\n")
    table = pq.read_table(data.export(data.read(data.folder / "in"), "parquet"))
    assert table.schema.field("id").type == JSON
    assert table.to_pydict() == {
        "n": [1, 2.5, None],
        "id": ["7", None, '"b-2"'],
        "m": [{"a": 1, "b": None}, {"a": None, "b": "x"}, None],
        "text": [None, None, "c"],
    }


def test_files_that_spell_a_column_differently_fill_one_column(data):
    data.file("in/1.csv", "id,text\n1,a\n")
    data.file("in/2.csv", "ID, Text \n2,b\n")
    assert data.rows(data.folder / "in") == [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]


def test_a_later_part_without_a_header_does_not_lose_its_first_row(data):
    data.file("in/1.csv", "id,text\n1,a\n")
    data.file("in/2.csv", "2,b\n3,c\n")
    assert "2.csv: its header, 2, b, names no column" in data.refusal(data.folder / "in")


def test_a_partitioned_dataset_keeps_the_columns_in_its_folder_names(data):
    pq.write_to_dataset(pa.table({"text": ["a", "b"], "lang": ["en", "pt/br"]}), data.folder / "in", ["lang"])
    assert data.rows(data.folder / "in") == [{"text": "a", "lang": "en"}, {"text": "b", "lang": "pt/br"}]


def test_a_limit_stops_before_a_later_fault(data):
    data.file("in/1.csv", "id,text\n1,a\n2,b\n3,too,wide\n")
    data.file("in/2.parquet", "not Parquet")
    assert data.column(data.folder / "in", limit=2) == ["a", "b"]


def test_a_missing_or_unreadable_input_says_what_is_wrong(data):
    data.file("reviews.csv", "text\na\n")
    assert "Did you mean reviews.csv?" in data.refusal(data.folder / "review.csv")
    assert "no files" in data.refusal(data.folder / "*.jsonl")
    assert "input_options.format" in data.refusal(data.file("a.dat", "text\na\n"))
    assert "cannot be read" in data.refusal(data.file("a.parquet", parquet(text=["a"])[:-20]))
    assert "is not" in data.refusal(data.file("picture.csv", b"\x89PNG\0\0" + bytes(range(256))))


@pytest.mark.parametrize(
    ("source", "target", "read"),
    [
        ("in/a.csv", "in/a.csv", True),
        ("in/a.csv", "in/a_output.jsonl", False),
        ("in", "in/out/part-00000.jsonl", True),
        ("in", "in/_out/part-00000.jsonl", False),
        ("in", "inner/a.csv", False),
        ("in/*.csv", "in/out.csv", True),
        ("in/*.csv", "in/out.jsonl", False),
        ("in/*.csv", "in/out/a.csv", False),
        ("in/**/*.csv", "in/out/a.csv", True),
        ("in/*", "in/out/a.csv", True),
    ],
)
def test_it_is_known_whether_an_output_would_be_read_back(data, source, target, read):
    data.file("in/a.csv", "text\na\n")
    job = input_settings(Job(input=str(data.folder / source), model="m"))
    assert would_read(job, Location.of(data.folder / target)) == read
    assert input_folder(job).path == str(data.folder / "in")
    assert bool(single_file(job)) == (source == "in/a.csv")


def test_a_glob_that_matches_folders_reads_what_they_hold(data):
    data.file("in/day-1/a.csv", "text\na\n")
    data.file("in/day-2.csv", "text\nb\n")
    assert data.column(data.folder / "in/day-*") == ["a", "b"]


def test_a_stem_has_no_format_or_compression():
    assert [stem(name) for name in ("a.v2.jsonl.gz", "a.CSV", "a")] == ["a.v2", "a", "a"]


def test_a_column_is_matched_loosely_only_when_one_fits():
    assert match_column("text", ["id", " Text\xa0"]) == " Text\xa0"
    assert match_column("text", ["Text", "text"]) == "text"
    assert match_column("text", ["Text", "TEXT"]) is None
