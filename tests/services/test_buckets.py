"""Input, store and output on object stores."""

import json
import random
import uuid

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import rowmill
from rowmill import RowmillError
from rowmill._util.files import Location
from rowmill.data.connectors.delta_options import delta_options
from rowmill.store import Answer, ModelCache
from rowmill.store.probe import Probe
from rowmill.types import Request
from support.buckets import READER, SECRET, gcs_bucket, s3_bucket
from support.commands import invoke
from support.publishers import Place, overlap
from support.rows import reviews
from support.soak import soak

pytestmark = pytest.mark.services


@pytest.fixture
def run(run_flow):
    return run_flow


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_bucket(tmp_path_factory.mktemp("s3")) as bucket:
        yield bucket


@pytest.fixture(scope="module")
def gcs():
    with gcs_bucket() as bucket:
        yield bucket


def put_rows(bucket, url, rows):
    bucket.fs.pipe_file(url, "".join(json.dumps(row) + "\n" for row in rows).encode())


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_a_large_answer_file_on_a_bucket_is_read_only_if_it_has_a_wanted_key(request, kind):
    bucket = request.getfixturevalue(kind)
    cache = ModelCache(Location.of(f"{bucket.url}/{uuid.uuid4().hex}", bucket.storage_options))
    for key in (b"a" * 16, b"b" * 16):
        cache.add([(Request(key, b""), Answer(random.Random(key).randbytes(2 << 20)))], 0)
    files = cache.read_all(set(), Probe("key", lambda keys: b"b" * 16 in keys.to_pylist()))
    assert [file.read()["key"].to_pylist() for file in files] == [[b"b" * 16]]


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_a_job_on_a_bucket_pays_only_for_what_changed(request, run, server, kind):
    bucket = request.getfixturevalue(kind)
    root, rows = f"{bucket.url}/{uuid.uuid4().hex}", reviews(40)
    job = {"input": f"{root}/in/*.jsonl", "output": f"{root}/out [1].jsonl", "storage_options": bucket.storage_options}
    put_rows(bucket, f"{root}/in/a.jsonl", rows[:20])
    put_rows(bucket, f"{root}/in/b.jsonl", rows[20:])
    assert run(**job, flush_every=2, concurrency=2)["rows"]["inferred"] == 40
    assert len([name for name in bucket.fs.find(f"{root}/.rowmill/answers") if "claims" not in name]) < 8

    rows[3]["text"] = "a longer text than before"
    put_rows(bucket, f"{root}/in/a.jsonl", rows[:20])
    run(**job)
    assert server.prompts == [rows[3]["text"]]
    published = bucket.fs.cat_file(f"{root}/out [1].jsonl").splitlines()
    assert [json.loads(line)["output"] for line in published] == [f"echo {row['text']}" for row in rows]

    for part_rows, parts in ((10, 4), (30, 2)):
        run(**job | {"output": f"{root}/parts/"}, output_options={"format": "parquet", "part_rows": part_rows})
        assert (len(bucket.fs.glob(f"{root}/parts/part-*")), server.bodies) == (parts, [])
    assert run(**job | {"input": f"{root}/parts"}, output_column="again")["rows"]["reused"] == 40
    assert not any(SECRET.encode() in bucket.fs.cat_file(name) for name in bucket.fs.find(root))


def test_secrets_in_storage_options_can_be_named_and_a_store_on_a_bucket_can_be_pruned(s3, run, monkeypatch):
    monkeypatch.setenv("BUCKET_SECRET", SECRET)
    fields = {"store": f"{s3.url}/pruned", "storage_options": s3.storage_options | {"secret": "env:BUCKET_SECRET"}}
    run(**fields)
    run(reviews(5), **fields)
    (run.folder / "job.yaml").write_text(json.dumps(run.job(**fields).model_dump()))
    assert "Removed 15 answers" in invoke("store", "prune", run.folder / "job.yaml", "--older-than", 0).stdout


@pytest.mark.parametrize(
    ("store", "options", "words"),
    [
        ("s3://rowmill/store", {"secret": "not-the-secret"}, "cannot read"),
        ("s3://rowmill/store", {"anon": True}, "cannot"),
    ],
)
def test_a_store_that_refuses_access_stops_the_run_before_any_request(s3, run, server, store, options, words):
    with pytest.raises(RowmillError, match=words):
        run(store=store, storage_options=s3.storage_options | options)
    assert server.bodies == []


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return request.getfixturevalue(request.param)


def place_in(bucket, name, server, tmp_path):
    return Place(f"{bucket.url}/{uuid.uuid4().hex}/{name}", server, tmp_path / "store", bucket.storage_options)


@pytest.mark.parametrize("stalled", [False, True], ids=["slow", "stalled"])
@pytest.mark.parametrize(("name", "at"), [("out.jsonl", "out.jsonl"), ("out.jsonl", "manifest"), ("out/", "manifest")])
def test_runs_that_overlap_on_a_bucket_leave_one_runs_output(
    bucket, server, tmp_path, monkeypatch, caplog, name, at, stalled
):
    place = place_in(bucket, name, server, tmp_path)
    overlap(place, monkeypatch, caplog, at, stalled=stalled)
    assert (place.publisher(), place.hidden_files()) == ("first" if stalled else "second", [])


def test_a_publisher_that_was_killed_on_a_bucket_leaves_no_wrong_manifest_and_its_lease_runs_out(
    bucket, server, tmp_path, monkeypatch
):
    place = place_in(bucket, "out.jsonl", server, tmp_path)
    place.run("old")
    place.kill("killed", at="manifest")
    assert not place.fs.exists(place.beside("manifest.json"))
    assert place.hidden_files()
    monkeypatch.setattr("rowmill._util.locks.LEASE_SECONDS", 2)
    place.run("next")
    assert (place.publisher(), place.hidden_files()) == ("next", [])


def test_a_large_file_is_uploaded_before_the_old_manifest_goes(bucket, server, tmp_path, monkeypatch):
    place = place_in(bucket, "out.jsonl", server, tmp_path)
    monkeypatch.setattr("rowmill._util.files.LARGE_UPLOAD_BYTES", 1)
    place.run("old")

    def cut_off(source, target):
        target.write(source.read(10))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("rowmill._util.files.shutil.copyfileobj", cut_off)
        place.run("stopped")
    assert place.publisher() == "old"


@pytest.mark.parametrize("fault", ["no bucket", "no access"])
def test_an_output_on_a_bucket_that_cannot_be_written_is_refused_before_any_request(s3, server, tmp_path, fault):
    place = place_in(s3, "out.jsonl", server, tmp_path)
    change = {"storage_options": s3.storage_options | READER}
    if fault == "no bucket":
        change["output"] = "s3://no-such-bucket/out.jsonl"
    with pytest.raises(RowmillError, match=r"out.jsonl: cannot write: .* Nothing was asked"):
        rowmill.run(**place.job("refused") | change)
    assert server.bodies == []


@pytest.mark.parametrize("where", ["local", "s3"])
def test_a_short_soak(request, prefect_api, tmp_path, where):
    result = soak(tmp_path, kills=8, bucket=request.getfixturevalue("s3") if where == "s3" else None)
    assert (result.kills, result.faults) == (8, {})
    assert result.published >= 2


def test_delta_to_delta_on_s3(s3, server):
    root, options = f"{s3.url}/{uuid.uuid4().hex}", s3.storage_options | {"client_kwargs": {"region_name": "us-east-1"}}
    own = delta_options(root, options)
    job = {
        "input": f"{root}/in",
        "output": f"{root}/out/",
        "output_options": {"format": "delta"},
        "prompt": "{{ text }}",
    }
    for rows in (reviews(3), reviews(4)):
        write_deltalake(f"{root}/in", pa.Table.from_pylist(rows), mode="overwrite", storage_options=own)
        manifest = rowmill.run(**job, url=server.url, storage_options=options, progress=False).manifest
    assert (manifest["input"]["version"], manifest["output"]["version"], len(server.prompts)) == (1, 1, 4)
    published = pa.table(DeltaTable(f"{root}/out", storage_options=own).scan())
    assert published["output"].to_pylist() == [f"echo review {n}" for n in range(4)]
