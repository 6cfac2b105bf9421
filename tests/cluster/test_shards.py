"""The stages over shards give what they give on one machine. Ray itself is in tests/services/test_ray_stages.py."""

import io
import json
import logging
import random
import threading
import uuid
from datetime import UTC, datetime

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowmill
from rowmill import BadJob, InputRefused, OutputRejected
from rowmill._util import sql
from rowmill.cluster import ShardedTable, Workers, workers
from rowmill.cluster.waiting import Waiting
from rowmill.errors import EngineDown
from rowmill.pipeline.placement import cluster_workers
from rowmill.store import ModelCache
from support import shards
from support.pictures import data_url, picture
from support.reference import random_job
from support.rows import reviews
from support.server import error, prompt_of, saying

CLUSTER = {"address": "127.0.0.1:9"}
MAY_FAIL = {"max_failed_fraction": 1}


class Bucket:
    """A job on files in a bucket, which can run with and without a cluster."""

    def __init__(self, server):
        self.server, self.fs, self.url = server, fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"

    def put(self, **files):
        """A name's last `_` stands for its dot."""
        for name, content in files.items():
            if isinstance(content, list):
                content = "".join(json.dumps(row) + "\n" for row in content)
            elif isinstance(content, pa.Table):
                pq.write_table(content, file := io.BytesIO())
                content = file.getvalue()
            path = f"{self.url}/in/{'.'.join(name.rsplit('_', 1))}"
            self.fs.pipe_file(path, content.encode() if isinstance(content, str) else content)

    def run(self, place="cluster", output="out.parquet", **fields):
        self.server.forget()
        job = {"input": f"{self.url}/in/", "output": f"{self.url}/{place}/{output}", "url": self.server.url}
        job |= {"model": "m", "prompt": None if "steps" in fields else "{{ text }}"}
        return rowmill.run(progress=False, **job | {"cluster": CLUSTER if place == "cluster" else {}} | fields)

    def run_both(self, least_shards=2, **fields):
        """Holds the cluster's run to the other, and returns its result."""
        alone = self.run("alone", **fields)
        asked = sorted(map(json.dumps, self.server.bodies))
        result = self.run(**fields)
        assert sorted(map(json.dumps, self.server.bodies)) == asked
        assert isinstance(result._rows, ShardedTable) and len(result._rows.shards) >= least_shards
        assert result.to_arrow().equals(alone.to_arrow()) and result.to_pandas().equals(alone.to_pandas())
        for section in ("input", "rows", "tokens", "errors", "steps", "checks", "metrics"):
            assert result.manifest.get(section) == alone.manifest.get(section), section
        assert result._survey == alone._survey
        assert not self.fs.find(f"{self.url}/cluster/.rowmill/cluster")
        return result

    def refusal_of_both(self, kind=InputRefused, **fields):
        with pytest.raises(kind) as alone:
            self.run("alone", **fields)
        with pytest.raises(kind) as on_cluster:
            self.run(**fields)
        assert str(on_cluster.value) == str(alone.value).replace("/alone/", "/cluster/")
        return str(on_cluster.value)


@pytest.fixture
def bucket(server, monkeypatch):
    shards.run_tasks_here(monkeypatch)
    shards.use_small_shards(monkeypatch)
    monkeypatch.setattr(Workers, "most_shards", lambda self: 3)
    server.fault = lambda body: error(400, "unfit") if str(prompt_of(body)).endswith("bad") else None
    made = Bucket(server)
    yield made
    made.fs.rm(made.url, recursive=True)


def texts(*values):
    return [{"text": value} for value in values]


def test_a_request_that_two_shards_hold_is_asked_once_and_has_the_same_key_as_on_one_machine(bucket, server):
    bucket.put(a_jsonl=texts("x", "", "y"), b_jsonl=texts("bad", "x"), c_jsonl=texts("y", "z", "bad"))
    result = bucket.run_both(checks=MAY_FAIL, metrics={"longest": "max(len(output))"})
    assert sorted(server.prompts) == ["bad", "x", "y", "z"]
    assert result.manifest["errors"]["HTTP 400"]["first"] == "b.jsonl line 1"
    assert bucket.fs.cat_file(f"{bucket.url}/cluster/out.parquet") == bucket.fs.cat_file(
        f"{bucket.url}/alone/out.parquet"
    )
    bucket.run(store=f"{bucket.url}/alone/.rowmill", checks=MAY_FAIL)
    assert server.prompts == ["bad"]


def test_equal_sampled_rows_get_their_own_seeds_across_shards(bucket):
    bucket.put(a_jsonl=texts("x", "x"), b_jsonl=texts("x", "y"))
    assert len({row["output"] for row in bucket.run_both(temperature=1, seed=7).to_list()}) == 4


@pytest.mark.parametrize("seed", [1, 4, 5, 229])
def test_random_steps_and_their_failure_budget(bucket, seed):
    records, reference = random_job(random.Random(seed), sizes=[25])
    bucket.put(in_jsonl=records)
    bucket.run_both(steps=reference.steps, where="id <> 3", checks=MAY_FAIL)


def test_the_failure_budget_is_of_all_rows_though_one_shard_lost_all_of_its_own(bucket):
    bucket.put(a_jsonl=texts("bad"), b_jsonl=texts(*"abcdefghi"))
    steps = [{"name": "said", "prompt": "{{ text }}"}, {"filter": "said_error is null"}]
    assert len(bucket.run_both(steps=steps, checks={"max_failed_fraction": 0.1})) == 9
    message = bucket.refusal_of_both(OutputRejected, steps=steps, checks={"max_failed_fraction": 0.05})
    assert "10% of the rows failed" in message and bucket.fs.exists(f"{bucket.url}/cluster/out.rejected.parquet")


def test_types_and_spellings_are_settled_over_all_files(bucket):
    few, many = (pa.array([f"{name}{n}" for n in range(100)]).dictionary_encode() for name in "ab")
    kind = pa.dictionary(pa.int8(), pa.string())
    bucket.put(
        a_parquet=pa.table({"text": ["a"] * 100, "n": range(100), "kind": few.cast(kind)}),
        b_parquet=pa.table({"Text": ["b"] * 100, "n": [0.5] * 100, "kind": many.cast(kind)}),
        c_jsonl=[{"text": "c", "late": {"x": 1}}],
    )
    schema = bucket.run_both().to_arrow().schema
    assert schema.names[:4] == ["text", "n", "kind", "late"] and schema.field("n").type == pa.float64()


def test_a_later_part_without_a_header_is_refused(bucket):
    bucket.put(a_csv="id,text\n1,one\n", b_csv="2,two\n3,three\n")
    assert "b.csv" in bucket.refusal_of_both()


def test_declared_types_and_marked_rows_keep_their_places_when_a_file_is_cut(bucket):
    days = [f"0{n % 9 + 1}/01/2026" for n in range(20)] + ["31/01/2026", "never"]
    lines = "".join(f"{n % 20},row {n},{day}\n" for n, day in enumerate(days))
    bucket.put(a_csv="id,text,day\n" + lines, b_csv="id,text,day\n30,last,2026-02-03\n")
    unique = {"type": "expect_column_values_to_be_unique", "kwargs": {"column": "id"}}
    checks = {"on_invalid": "mark", "input": [unique], **MAY_FAIL}
    rows = bucket.run_both(least_shards=3, input_schema={"day": "date", "id": "int"}, checks=checks).to_list()
    assert [row["text"] for row in rows if row["output_error"]] == ["row 0", "row 20", "row 21"]
    assert str(rows[1]["day"]) == "2026-01-02"
    assert "a.csv line 23" in bucket.refusal_of_both(input_schema={"day": "date"})


def test_a_key_that_only_the_last_shard_has_is_no_typo(bucket):
    bucket.put(a_jsonl=[{"who": {"age": 1}, "n": 1}], b_jsonl=[{"who": {"name": "Ada"}, "n": 2}, {"who": 3, "n": 3}])
    bucket.run_both(prompt="{{ n }} {{ who.name }}", checks=MAY_FAIL)
    assert "no row has the key nme" in bucket.refusal_of_both(prompt="{{ n }} {{ who.nme }}")


def test_a_warning_about_answers_counts_those_of_all_shards(bucket, server, caplog):
    reply = {"choices": [{"message": {"content": "yes", "reasoning": "because"}, "finish_reason": "stop"}]}
    server.fault = lambda body: type(saying(""))(text=json.dumps(reply), content_type="application/json")
    bucket.put(a_jsonl=texts("a", "b"), b_jsonl=texts("c"))
    bucket.run()
    assert caplog.text.count("came with reasoning") == 1 and "3 answers in output came" in caplog.text


def test_a_functions_column_has_one_type_for_all_shards(bucket):
    bucket.put(a_jsonl=[{"n": 2}], b_jsonl=[{"n": 3}])
    halve = lambda frame: [n // 2 if n % 2 == 0 else n / 2 for n in frame["n"].tolist()]  # noqa: E731
    result = bucket.run_both(model=halve, url=None, prompt=None)
    assert result.to_arrow()["output"].to_pylist() == [1.0, 1.5]


def test_documents_and_the_images_in_cells_need_no_shared_disk(bucket, server):
    bucket.put(**{f"note{n}_md": f"Note {n}" for n in range(5)})
    assert bucket.run_both(input_options={"format": "documents"}).manifest["input"]["files"] == 5
    bucket.put(a_jsonl=[{"text": colour, "photo": data_url(picture(colour))} for colour in ("red", "blue") * 4])
    bucket.run_both(input=f"{bucket.url}/in/a.jsonl", image_column="photo")
    assert len(server.bodies) == 2 and all("data:image/png" in json.dumps(body) for body in server.bodies)


def test_fresh_is_resumed_and_retires_the_old_answers(bucket, server):
    bucket.put(a_jsonl=reviews(6), b_jsonl=texts("last"))
    bucket.run()
    server.fault = lambda body: error(401) if len(server.bodies) > 3 or not server.bodies else saying("new")
    with pytest.raises(EngineDown):
        bucket.run(fresh=True, concurrency=1, flush_every=1)
    server.fault = lambda body: saying("new")
    assert {row["output"] for row in bucket.run().to_list()} == {"new"}
    assert len(server.prompts) == 4
    bucket.run()
    assert server.prompts == [] and not bucket.fs.glob(f"{bucket.url}/cluster/.rowmill/answers/*/claims/*.running")


def test_formatters_and_outputs_outside_the_bucket(bucket, tmp_path):
    bucket.put(a_jsonl=reviews(4), b_jsonl=texts("last"))
    (tmp_path / "own.py").write_text("def short(row, answer):\n    return {'said': answer['output']}\n")
    bucket.run_both(least_shards=1, output="parts/", formatter="openai-batch", output_options={"part_rows": 2})
    assert len(bucket.fs.glob(f"{bucket.url}/cluster/parts/part-*")) == 3
    job = {"input": f"{bucket.url}/in/", "store": f"{bucket.url}/store", "output": tmp_path / "out.jsonl"}
    job |= {"url": bucket.server.url, "prompt": "{{ text }}", "formatter": f"{tmp_path}/own.py:short"}
    rowmill.run(cluster=CLUSTER, progress=False, **job)
    assert (tmp_path / "out.jsonl").read_text().splitlines()[-1] == '{"said":"echo last"}'


def test_no_rows_are_refused_or_allowed_as_on_one_machine(bucket):
    bucket.put(a_csv="id,text\n", b_csv="id,text\n")
    assert "there are no rows" in bucket.refusal_of_both()
    assert len(bucket.run_both(least_shards=1, allow_empty=True)) == 0


def test_a_sample_and_a_prompt_that_cannot_be_sent_stay_on_the_driver(bucket, caplog):
    bucket.put(a_jsonl=reviews(4), b_jsonl=texts("last"))
    assert not isinstance(bucket.run(limit=2)._rows, ShardedTable)
    lock = threading.Lock()
    with caplog.at_level(logging.INFO, "rowmill"):
        assert len(bucket.run(prompt=lambda row: lock and row["text"])) == 5
    assert "Only inference runs on the cluster, since a function of the job cannot be sent there" in caplog.text


def test_images_in_a_local_folder_are_read_by_the_driver_since_a_node_may_lack_them(bucket, tmp_path, caplog):
    (tmp_path / "red.png").write_bytes(picture("red"))
    bucket.put(a_jsonl=[{"text": "red", "photo": str(tmp_path / "red.png")}])
    with caplog.at_level(logging.INFO, "rowmill"):
        result = bucket.run(image_column="photo", image_access={"folders": [str(tmp_path)]})
    assert not isinstance(result._rows, ShardedTable) and result.manifest["rows"]["inferred"] == 1
    assert "since image_access.folders has a local folder" in caplog.text


def test_sql_has_the_drivers_time_zone_on_every_node(bucket, monkeypatch):
    connect, run_task, zone = sql.connect, workers.run_task, ["America/Lima"]

    def on_a_node_in_tokyo(*args):
        zone.append("Asia/Tokyo")
        try:
            return run_task(*args)
        finally:
            zone.pop()

    monkeypatch.setattr(sql, "connect", lambda scratch: connect(scratch).execute("SET TimeZone = ?", [zone[-1]]))
    monkeypatch.setattr(workers, "run_task", on_a_node_in_tokyo)
    late = pa.table({"text": ["x"], "sent": [datetime(2026, 1, 1, 23, tzinfo=UTC)]})
    bucket.put(a_parquet=late, b_parquet=late)
    steps = [{"name": "said", "prompt": "{{ text }}"}, {"name": "hours", "compute": "hour(sent)"}]
    result = bucket.run_both(steps=steps, where="day(sent) = 1", metrics={"last": "max(hour(sent))"})
    assert [row["hours"] for row in result.to_list()] == [18, 18] and result.manifest["metrics"] == {"last": 18}


def test_a_long_stage_says_how_far_it_is_and_a_cluster_without_cpus_is_given_up(caplog):
    waiting = Waiting(tasks=16, patience=100)
    with caplog.at_level(logging.INFO, "rowmill"):
        for seconds, cpus in [(1, 4), (30, 4), (31, 4), (40, 0), (140, 0), (141, 2), (150, 0), (250, 0)]:
            waiting.note(seconds, done=3, cpus=cpus)
    assert ["3 of 16 tasks done" in line for line in caplog.messages] == [True, False, True, False]
    assert caplog.text.count("Waiting for a Ray node with a CPU") == 2
    with pytest.raises(EngineDown, match="placement_timeout"):
        waiting.note(251, done=3, cpus=0)


def test_the_driver_reads_a_delta_table_that_a_node_cannot(bucket, monkeypatch, caplog):
    def refuse(self, function):
        monkeypatch.setattr(Workers, "call", call)
        raise InputRefused("the Delta table cannot be read: 403 Forbidden")

    call = Workers.call
    monkeypatch.setattr(Workers, "call", refuse)
    monkeypatch.setattr("rowmill.cluster.reading.table_input", lambda settings: True)  # deltalake has no memory://.
    bucket.put(a_jsonl=texts("x"))
    assert bucket.run().to_list()[0]["output"] == "echo x"
    assert "could not read the input, so this machine did: the Delta table cannot be read" in caplog.text


def test_a_job_with_no_model_step_names_the_extra_that_its_cluster_needs(bucket, monkeypatch):
    monkeypatch.setattr("rowmill.pipeline.run.cluster_workers", cluster_workers)
    monkeypatch.setattr("rowmill.errors.find_spec", lambda module: module != "ray")
    bucket.put(a_jsonl=texts("x"))
    with pytest.raises(BadJob, match="address needs Rowmill's `ray` extra"):
        bucket.run(steps=[{"name": "size", "compute": "len(text)"}], model=None, url=None)


def test_the_stores_files_are_read_as_often_for_three_shards_as_for_one(bucket, monkeypatch):
    bucket.put(a_jsonl=reviews(3), b_jsonl=texts("x", "y"), c_jsonl=texts("z"))
    bucket.run()
    real, reads = ModelCache.read, []

    def read(cache, name):
        reads.append(cache.folder.parent.name)
        return real(cache, name)

    monkeypatch.setattr(ModelCache, "read", read)
    assert len(bucket.run()._rows.shards) == 3
    for_three = reads.count("answers")
    monkeypatch.setattr(Workers, "most_shards", lambda self: 1)
    assert len(bucket.run()._rows.shards) == 1 and reads.count("answers") == 2 * for_three > 0
