import base64
import json
import struct
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import rowmill
from rowmill import BadJob, InputRefused, OutputRejected, RowmillError
from rowmill.data.connectors import delta
from rowmill.data.connectors.delta_options import delta_options
from support.rows import reviews
from support.server import error

DELTA = {"format": "delta"}


def live(path, version=None):
    return sorted(pa.table(DeltaTable(path, version).scan()).to_pylist(), key=lambda row: row["id"])


@pytest.fixture
def table(tmp_path):
    """Five live rows, in files that hold 17."""
    path = tmp_path / "reviews"
    write_deltalake(path, pa.Table.from_pylist([{"id": 100 + n, "text": "overwritten"} for n in range(6)]))
    write_deltalake(path, pa.Table.from_pylist(reviews(6)), mode="overwrite")
    DeltaTable(path).delete("id = 5")
    assert sum(len(pq.read_table(file)) for file in path.glob("*.parquet")) == 17
    return path


@pytest.fixture
def nightly(run, table):
    return lambda **fields: run(**{"input": table, "output": run.folder / "labelled", "output_options": DELTA} | fields)


@pytest.mark.parametrize("options", [{}, {"format": "parquet"}, DELTA])
def test_only_the_live_rows_are_read(run, table, options):
    manifest = run(input=table, input_options=options)
    assert [(row["id"], row["output"]) for row in run.rows] == [(n, f"echo review {n}") for n in range(5)]
    assert manifest["input"]["version"] == 2


def test_an_earlier_version_can_be_read(run, table):
    assert run(input=table, input_options={"version": 0})["input"]["version"] == 0
    assert run.answers == ["echo overwritten"] * 6
    with pytest.raises(InputRefused, match=r"reviews: the Delta table cannot be read: .*input_options\.version"):
        run(input=table, input_options={"version": 9})
    with pytest.raises(BadJob, match="version is a number, and main is none"):
        run(input=table, input_options={"version": "main"})


def delete_by_vector(path, positions):
    """Commits an inline deletion vector, as Delta's protocol lays it out. deltalake itself writes none."""
    log = path / "_delta_log"
    [add] = [line["add"] for line in map(json.loads, (log / f"{0:020}.json").read_text().splitlines()) if "add" in line]
    bitmap = struct.pack(
        f"<IQIIIHHI{len(positions)}H", 1681511377, 1, 0, 12346, 1, 0, len(positions) - 1, 16, *positions
    )
    z85 = bytes.maketrans(
        b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
        b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
    )
    inline = base64.b85encode(bitmap, pad=True).translate(z85).decode()
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": len(bitmap), "cardinality": len(positions)}
    actions = [{"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}}]
    (log / f"{1:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_deletion_vectors_are_honoured(run):
    path, deleted = run.folder / "table", [0, 3, 1024, 9000]
    rows = pa.table({"id": range(10_000), "text": ["same"] * 10_000})
    write_deltalake(path, rows, configuration={"delta.enableDeletionVectors": "true"})
    delete_by_vector(path, deleted)
    run(input=path)
    assert [row["id"] for row in run.rows] == [n for n in range(10_000) if n not in deleted]


def test_the_rows_of_many_files_come_in_the_same_order_each_time(run):
    path = run.folder / "table"
    for start in range(0, 12_000, 3000):
        write_deltalake(path, pa.table({"id": range(start, start + 3000), "text": ["same"] * 3000}), mode="append")
    assert len({run(input=path)["output"]["sha256"] for _ in range(2)}) == 1
    assert [row["id"] for row in run.rows] == [n for start in (9000, 6000, 3000, 0) for n in range(start, start + 3000)]


def test_partition_columns_keep_their_type(run):
    path = run.folder / "table"
    write_deltalake(path, pa.table({"year": [2026], "text": ["a"]}), partition_by=["year"])
    assert rowmill.run(run.job(input=path)).to_arrow().select(["year", "text"]) == pa.table(
        {"year": [2026], "text": ["a"]}
    )


@pytest.mark.parametrize("part", ["reviews/*.parquet", "*", "reviews/lang=en"])
def test_its_files_are_never_read_one_by_one(run, table, part, tmp_path_factory):
    (table / "lang=en").mkdir()
    with pytest.raises(InputRefused, match=r"reviews is a Delta table, .* Set input to that folder itself"):
        run(input=f"{run.folder}/{part}", output=tmp_path_factory.mktemp("elsewhere") / "out.jsonl")


def test_a_table_that_lost_a_file_is_refused(run, table):
    (table / DeltaTable(table).file_uris()[0]).unlink()
    with pytest.raises(InputRefused, match="the Delta table cannot be read"):
        run(input=table)


def test_an_emptied_table_keeps_its_columns(run, table, nightly):
    DeltaTable(table).delete()
    with pytest.raises(InputRefused, match="there are no rows"):
        nightly()
    nightly(allow_empty=True)
    assert pa.schema(DeltaTable(run.folder / "labelled").schema().to_arrow()).names[:3] == ["id", "text", "output"]


def test_a_nightly_job_asks_only_for_changed_rows_and_commits_once(run, server, table, nightly):
    assert nightly()["output"]["version"] == 0
    DeltaTable(table).update(new_values={"text": "changed"}, predicate="id = 1")
    DeltaTable(table).delete("id = 2")
    write_deltalake(table, pa.table({"id": [9], "text": ["new"]}), mode="append")
    DeltaTable(table).optimize.compact()
    manifest = nightly()
    assert sorted(server.prompts) == ["changed", "new"]
    output = run.folder / "labelled"
    assert [row["output"][5:] for row in live(output)] == ["review 0", "changed", "review 3", "review 4", "new"]
    assert [commit["version"] for commit in DeltaTable(output).history()] == [1, 0]
    assert (manifest["output"]["version"], manifest["output"]["format"]) == (1, "delta")
    assert json.loads((output / "_manifest.json").read_text())["input"]["version"] == DeltaTable(table).version()
    vacuumed = DeltaTable(output).vacuum(retention_hours=0, enforce_retention_duration=False, full=True)
    assert vacuumed and all(name.endswith(".parquet") for name in vacuumed)


@pytest.mark.parametrize("fails", [False, True])
def test_a_reader_never_sees_half_a_publish(run, nightly, monkeypatch, fails):
    nightly()
    output, converted, seen = run.folder / "labelled", delta.converted, []
    before = live(output)

    def watched(rows, own_type):
        reader = converted(rows, own_type)

        def batches():
            for batch in reader:
                yield batch
                seen.append(len(list(output.glob("_delta_log/*.json"))))
            if fails:
                raise OSError("the disk is full")

        return pa.RecordBatchReader.from_batches(reader.schema, batches())

    monkeypatch.setattr(delta, "converted", watched)
    many = pa.table({"id": range(20_000), "text": ["same"] * 20_000})
    if fails:
        with pytest.raises(RowmillError, match=r"cannot write the Delta table: .*the disk is full"):
            nightly(input=many)
        assert live(output) == before
    else:
        nightly(input=many)
        assert len(live(output)) == 20_000
    assert len(seen) > 1 and set(seen) == {1}


def test_a_sample_and_a_rejected_output_are_files_and_leave_the_table_alone(run, server, nightly):
    nightly()
    nightly(limit=2)
    assert len(pq.read_table(run.folder / "labelled.sample.parquet")) == 2
    server.fault = lambda body: error(400) if "3" in str(body) else None
    with pytest.raises(OutputRejected, match=r"kept in .*labelled\.rejected\.parquet"):
        nightly(fresh=True)
    assert DeltaTable(run.folder / "labelled").version() == 0
    server.fault = None
    nightly()
    assert not (run.folder / "labelled.rejected.parquet").exists()


def test_the_output_keeps_its_partitions_and_properties_while_it_has_their_columns(run, nightly):
    output = run.folder / "labelled"
    write_deltalake(output, pa.table({"id": [1], "old": [1]}), partition_by=["id"], description="Labels")
    nightly()
    assert (DeltaTable(output).metadata().partition_columns, DeltaTable(output).metadata().description) == (
        ["id"],
        "Labels",
    )
    nightly(select=["text", "output"])
    assert sorted(pa.table(DeltaTable(output).scan())["text"].to_pylist()) == [f"review {n}" for n in range(5)]


def test_types_that_delta_lacks_lose_nothing(run, nightly, caplog):
    columns = {
        "id": (pa.array([255], pa.uint8()), 255),
        "text": (pa.array(["a"]).dictionary_encode(), "a"),
        "wide": (pa.array([2**64 - 1], pa.uint64()), Decimal(2**64 - 1)),
        "nothing": (pa.nulls(1), None),
        "day": (pa.array([date(2026, 1, 2)], pa.date64()), date(2026, 1, 2)),
        "micro": (pa.array([1000], pa.timestamp("ns", "Europe/Paris")), datetime(1970, 1, 1, 0, 0, 0, 1, UTC)),
        "nano": (pa.array([1], pa.timestamp("ns")), "1970-01-01T00:00:00.000000001"),
        "time": (pa.array([time(12, 30)]), "12:30:00"),
        "wait": (pa.array([timedelta(seconds=90)]), "PT90S"),
        "uuid": (pa.array([UUID(int=1).bytes], pa.uuid()), str(UUID(int=1))),
        "json": (pa.array(['"1"'], pa.json_()), '"1"'),
        "vector": (pa.array([[0.5, 1]], pa.list_(pa.float32(), 2)), [0.5, 1]),
        "nested": (
            pa.array([{"n": 200, "none": None}], pa.struct({"n": pa.uint8(), "none": pa.null()})),
            {"n": 200, "none": None},
        ),
        "times": (pa.array([[time(1)]]), '["01:00:00"]'),
    }
    nightly(input=pa.table({name: cells for name, (cells, _) in columns.items()}), select=list(columns))
    assert live(run.folder / "labelled") == [{name: value for name, (_, value) in columns.items()}]
    assert "nano has times finer than a microsecond" in caplog.text


def test_what_cannot_be_published_is_refused_before_anything_is_asked(run, server, table, nightly):
    write_deltalake(run.folder / "log", pa.table({"id": [1]}), configuration={"delta.appendOnly": "true"})
    write_deltalake(run.folder / "mapped", pa.table({"id": [1]}), configuration={"delta.columnMapping.mode": "name"})
    for fields, message in [
        ({"output": run.folder / "log"}, "the table is append-only"),
        (
            {"output": run.folder / "log", "output_options": {}},
            "log is a Delta table, .* set output_options.format to delta",
        ),
        ({"output": table}, "is the input, or is inside it"),
        ({"output": run.folder / "mapped"}, "the table has column mapping"),
        ({"output": run.folder / "log" / "day=1", "output_options": {}}, "log is a Delta table, whose readers"),
        ({"output": run.folder / "out.parquet"}, "a Delta table is a folder"),
        ({"input": [{"text": "a", "id": 1, "ID": 2}]}, "both of the columns id and ID"),
        ({"input_options": {"delimiter": ";"}}, "delimiter: it has no effect, since the input is a Delta table"),
        ({"input": run.input, "input_options": DELTA}, "there is no Delta table here"),
    ]:
        with pytest.raises(RowmillError, match=message):
            nightly(**fields)
        assert server.prompts == []


def test_storage_options_are_passed_on_or_refused(monkeypatch):
    monkeypatch.setenv("KEY", "k")
    s3 = {"key": "env:KEY", "anon": False, "client_kwargs": {"region_name": "r"}, "config_kwargs": {}}
    expected = {"aws_access_key_id": "k", "aws_skip_signature": "false", "aws_region": "r"}
    assert delta_options("s3://b/t", {"s3": s3, "gs": {"token": "anon"}}) == expected
    assert delta_options("gs://b/t", {"token": "anon", "project": "p"}) == {"google_skip_signature": "true"}
    with pytest.raises(BadJob, match="s3_additional_kwargs cannot be passed on"):
        delta_options("s3://b/t", {"s3_additional_kwargs": {"ServerSideEncryption": "AES256"}})
