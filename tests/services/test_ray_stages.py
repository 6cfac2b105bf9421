"""The stages as Ray tasks, on two nodes that share nothing but a real S3 server."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial

import pyarrow.parquet as pq
import pytest

import rowmill
from rowmill.errors import EngineDown, InputRefused
from rowmill.pipeline import events
from support.buckets import s3_bucket
from support.processes import wait_for
from support.ray_cluster import driver_only, ray_cluster

pytestmark = pytest.mark.services

UNIQUE = {"type": "expect_column_values_to_be_unique", "kwargs": {"column": "id"}}


@pytest.fixture(scope="module")
def cluster(prefect_api):
    with ray_cluster() as nodes:
        yield nodes


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with s3_bucket(tmp_path_factory.mktemp("s3")) as made:
        yield made


@pytest.fixture
def job(cluster, bucket, server, tmp_path):
    """Makes the fields of a job on so many rows, in three files. Each text is in two rows."""

    def fields(rows, name="", **more):
        url = f"{bucket.url}/{tmp_path.name}{name}"
        for part in range(3):
            ids = range(part * rows // 3, (part + 1) * rows // 3)
            lines = (json.dumps({"id": n, "text": f"review {n % min(500, rows // 2)}", "more": "x" * 80}) for n in ids)
            bucket.fs.pipe_file(f"{url}/in/{part}.jsonl", "\n".join(lines).encode())
        usual = {"input": f"{url}/in/", "output": f"{url}/out.parquet", "storage_options": bucket.storage_options}
        usual |= {"url": server.url, "model": "m", "cluster": {"address": cluster.address, "placement_timeout": 120}}
        return usual | ({} if "steps" in more else {"prompt": "{{ text }}"}) | more

    return fields


def published(bucket, fields):
    with bucket.fs.open(fields["output"]) as file:
        return pq.read_table(file).to_pylist()


def hold_after(function, note, item):
    """The first task to get here has done its work, and then waits for its node's death instead of returning."""
    result = function(item)
    with suppress(FileExistsError, FileNotFoundError):
        with open(note, "x") as file:
            file.write(os.environ["NODE_NAME"])
        while os.path.exists(note):
            time.sleep(0.1)
    return result


def test_a_node_is_killed_in_each_stage_and_every_row_is_published_once(
    job, cluster, bucket, server, flow, tmp_path, monkeypatch
):
    from rowmill.cluster.ray_workers import RayWorkers  # Ray may be imported only once the cluster has started.

    stage, killed, real_map = [""], set(), RayWorkers.map

    notes = tmp_path / "notes"
    notes.mkdir()

    def replace_each_node_that_holds():
        for note in notes.iterdir():
            if note.name not in killed and (name := note.read_text()):
                killed.add(note.name)
                cluster.kill(name)
                cluster.add_node(name)

    def map_with_a_death(self, function, items):
        return real_map(self, partial(hold_after, function, str(notes / stage[0])), items)

    def listen(event):
        if isinstance(event, events.StageStarted):
            stage[0] = event.name

    def shout(frame):
        """It holds the first batch that it gets, until its node is killed."""
        return hold_after(lambda texts: [f"{text.upper()}!" for text in texts], str(notes / "infer"), frame["said"])

    steps = [
        {"name": "said", "prompt": "{{ text }}"},
        {"name": "words", "compute": "len(string_split(said, ' '))"},
        {"name": "loud", "model": shout, "input_column": "said"},
        {"filter": "id % 10 > 0"},
    ]
    monkeypatch.setattr(RayWorkers, "map", map_with_a_death)
    with driver_only(tmp_path) as scratch, events.listening(listen), ThreadPoolExecutor(1) as thread:
        monkeypatch.setattr("tempfile.tempdir", str(scratch))
        fields = job(300, steps=steps, checks={"input": [UNIQUE], "output": [UNIQUE]})
        running = thread.submit(copy_context().run, flow, rowmill.Job(**fields))
        try:  # Ray starts nodes only from the main thread.
            wait_for(lambda: replace_each_node_that_holds() or running.done(), seconds=800, what="the run's end")
        finally:
            shutil.rmtree(notes)
    manifest = running.result()

    stages = {"ingest", "check_input", "plan", "infer", "merge", "transform", "assemble", "check_output", "publish"}
    assert killed == stages and manifest["cluster"]["lost"] >= 1
    rows = [(row["id"], row["words"], row["loud"]) for row in published(bucket, fields)]
    assert rows == [(n, 3, f"ECHO REVIEW {n % 150}!") for n in range(300) if n % 10]
    assert sorted(server.prompts) == sorted(f"review {n}" for n in range(150))
    assert manifest["status"] == "published" and all(check["passed"] for check in manifest["checks"]["output"])
    assert not [name for name in bucket.fs.find(fields["output"].removesuffix("out.parquet")) if "/cluster/" in name]


def test_the_drivers_disk_does_not_grow_with_the_rows(job, bucket, flow, tmp_path):
    def most_bytes(rows):
        sizes, scratch = [], tmp_path / f"scratch-{rows}"

        def measure(event):
            if isinstance(event, events.StageFinished):
                sizes.append(sum(file.stat().st_size for file in scratch.rglob("*") if file.is_file()))

        scratch.mkdir()
        with driver_only(scratch) as path, pytest.MonkeyPatch.context() as patch, events.listening(measure):
            patch.setattr("tempfile.tempdir", str(path))
            fields = job(rows, f"-{rows}")
            assert flow(rowmill.Job(**fields))["rows"]["total"] == rows
        assert published(bucket, fields)[-1]["output"] == f"echo review {(rows - 1) % 500}"
        return max(sizes)

    assert most_bytes(60_000) < 20_000


def test_the_driver_does_the_task_that_a_node_lacks_access_for(job, bucket, server, monkeypatch, caplog):
    """With every answer stored, a job whose credentials only the driver has needs no replica."""
    fields = job(30)
    rowmill.run(progress=False, **fields | {"cluster": {}})
    server.forget()
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    options = {"endpoint_url": bucket.storage_options["endpoint_url"]}
    result = rowmill.run(progress=False, **fields | {"storage_options": options})
    assert result.to_list()[-1]["output"] == "echo review 14" and server.prompts == []
    assert caplog.text.count("could not do its part, so this machine did") == 1


def test_a_refusal_cancels_no_finished_task_which_could_abort_the_driver(job, bucket, monkeypatch):
    fields, cancelled = job(30), []
    bucket.fs.pipe_file(bad := f"{fields['input']}bad.jsonl", b'{"text": "a"}\n{"text": oops\n')
    monkeypatch.setattr("ray.cancel", lambda call, force: cancelled.append(call))
    with pytest.raises(InputRefused, match="jsonl line 2"):
        rowmill.run(progress=False, **fields | {"input": bad})
    assert not cancelled


def test_a_task_that_keeps_killing_its_process_stops_the_run(job, monkeypatch):
    monkeypatch.setattr("rowmill.cluster.ray_workers.MOST_DEATHS", 2)
    with pytest.raises(EngineDown, match="died 2 times"):
        rowmill.run(progress=False, **job(30, prompt=lambda row: os._exit(1)))
