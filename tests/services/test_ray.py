"""A real Ray cluster on this machine: a head, and two nodes with two GPUs each that exist only as numbers."""

import asyncio
import io
import json
import logging
import socket
import stat
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import pairwise

import fsspec
import psutil
import pyarrow.parquet as pq
import pytest

import rowmill
from rowmill import BadJob
from rowmill._util.user_code import run_module
from rowmill.errors import EngineDown
from rowmill.pipeline.events import listening, on_progress
from support import slotted_vllm
from support.buckets import s3_bucket
from support.fake_vllm import is_alive
from support.labels import TOPICS, Models, items
from support.models import CHAT
from support.pictures import data_url, picture
from support.processes import start_rowmill, wait_for
from support.ray_cluster import driver_only, ray_cluster
from support.rows import reviews, write_rows
from support.server import error, prompt_of

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def cluster(prefect_api):
    with ray_cluster() as nodes:
        yield nodes


@pytest.fixture
def changing_nodes(cluster):
    """The test may add and kill nodes."""
    usual = set(cluster.workers)
    yield
    for name in cluster.workers.keys() - usual:
        cluster.kill(name)
    for name in usual - cluster.workers.keys():
        cluster.add_node(name)


@pytest.fixture
def own_disk(tmp_path_factory, monkeypatch):
    """A folder that no node can reach. The driver's scratch is in it."""
    with driver_only(tmp_path_factory.mktemp("driver")) as folder:
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        yield folder


class Engines:
    """A job on stand-ins for vLLM, one in each replica, and what they were asked."""

    def __init__(self, run, cluster):
        self.run, self.address = run, cluster.address
        self.model, self.diary = slotted_vllm.model_folder(run.folder / "model"), run.folder / "diary"
        self.diary.mkdir()

    def fields(self, cluster=(), options=(), **fields):
        return {
            "url": None,
            "engine": "vllm",
            "model": str(self.model),
            "engine_options": {"diary": str(self.diary), "max_num_seqs": 4, **dict(options)},
            "cluster": {"address": self.address, "placement_timeout": 120, **dict(cluster)},
            "chunk_rows": 10,
            "concurrency": 4,
            "checks": {"max_failed_fraction": 1},
        } | fields

    def start(self, rows, **fields):
        """The run's future."""
        return self._thread.submit(copy_context().run, self.run, rows, **self.fields(**fields))

    def wait_for(self, running, condition):
        wait_for(lambda: running.done() or condition())
        assert not running.done(), running.result()

    def go(self):
        (self.diary / "go").touch()

    @property
    def asked(self):
        return {pid: lines for pid, lines in slotted_vllm.diaries(self.diary).items() if lines}

    @property
    def prompts(self):
        return Counter(line["prompt"] for lines in self.asked.values() for line in lines)

    @property
    def alive(self):
        return [pid for pid in slotted_vllm.diaries(self.diary) if is_alive(pid)]

    def __enter__(self):
        self._thread = ThreadPoolExecutor(1)
        return self

    def __exit__(self, *exc_info):
        self.go()
        self._thread.shutdown()


@pytest.fixture
def engines(run, cluster):
    with Engines(run, cluster) as engines:
        yield engines


def numbered(count, held):
    """Rows whose plan is in this order. An engine keeps those for which `held` is true until it is told to go."""
    return [{"text": f"{number:04d} {'hold' if held(number) else 'pass'}"} for number in range(count)]


def echoes(rows):
    return [f"echo {row['text']}" for row in rows]


def kill_replica_of(engine):
    guard = psutil.Process(engine).parent()
    guard.parent().kill()


def stored(store, storage_options=None):
    """The prompts that the store has answers to."""
    fs, root = fsspec.url_to_fs(str(store), use_listings_cache=False, **storage_options or {})
    tables = [pq.read_table(io.BytesIO(fs.cat_file(path))) for path in fs.glob(f"{root}/answers/*/*.parquet")]
    return {json.loads(one)[0].removeprefix("echo ") for table in tables for one in table["payload"].to_pylist()}


def test_a_real_model_gives_the_same_output_as_without_ray(run, cluster):
    things = ("fruit", "city", "colour", "bird", "river", "metal", "tree", "fish")
    rows = [{"text": f"{verb} a {thing}."} for thing in things for verb in ("Name", "Describe")]
    model = {"url": None, "model": CHAT, "engine": "transformers", "sampling": {"max_tokens": 6}, "chunk_rows": 2}
    model["engine_options"] = {"dtype": "float32", "device": "cpu", "threads": 1}
    manifest = run(rows, **model, store=run.folder / "one", cluster={"address": cluster.address, "replicas": 1})
    on_ray = run.output.read_bytes()
    assert manifest["rows"]["inferred"] == run(**model, store=run.folder / "other")["rows"]["inferred"] == 16
    assert run.output.read_bytes() == on_ray
    assert len(set(run.answers)) > 4


def test_each_replica_has_gpus_of_its_own_and_runs_of_chunks_and_each_chunk_a_task(run_flow, engines, caplog):
    from prefect import get_client
    from prefect.client.schemas.filters import TaskRunFilter

    def task_states():
        with get_client(sync_client=True) as client:
            tasks = client.read_task_runs(task_run_filter=TaskRunFilter(name={"like_": " of 41"}))
        return {task.name: task.state_name for task in tasks}

    run = engines.run = run_flow
    rows, seen = numbered(410, lambda _: True), []
    with caplog.at_level(logging.INFO, "rowmill"), listening(on_progress(lambda progress: seen.append(progress.done))):
        running = engines.start(rows)
        engines.wait_for(running, lambda: len(engines.asked) == 4)
        engines.go()
        manifest = running.result()
    assert run.answers == echoes(rows)
    assert set(engines.prompts.values()) == {1}
    places = sorted((lines[0]["node"], lines[0]["gpus"]) for lines in engines.asked.values())
    assert places == [("first", "0"), ("first", "1"), ("second", "0"), ("second", "1")]
    chunks = [[int(line["prompt"][:4]) // 10 for line in lines] for lines in engines.asked.values()]
    assert sum(len(set(one)) for one in chunks) == 41
    assert sum(abs(one - other) > 1 for each in chunks for one, other in pairwise(dict.fromkeys(each))) < 15
    assert manifest["cluster"] == {"replicas": 4, "lost": 0}
    assert manifest["requests"]["asked"] == seen[-1] == 410
    assert "Replica 4: Loading the model." in caplog.messages
    assert not engines.alive
    assert not [*run.store.glob(".*"), *run.store.glob("cluster/*")]
    wait_for(lambda: task_states() == {f"chunk {number} of 41": "Completed" for number in range(1, 42)})


def test_slow_rows_hold_up_no_later_chunk_and_only_they_are_asked_again_when_ray_restarts_a_replica(run, engines):
    rows = numbered(60, lambda number: number in (1, 59))  # The last is in the canary.
    running = engines.start(rows, cluster={"replicas": 1}, options={"tensor_parallel_size": 2}, checks={})
    engines.wait_for(running, lambda: len(stored(run.store)) == 58)
    [(pid, lines)] = engines.asked.items()
    assert len(lines) == 60 and sorted(lines[0]["gpus"].split(",")) == ["0", "1"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.store.glob("cluster/*")} == {0o700}
    kill_replica_of(pid)
    wait_for(lambda: pid not in engines.alive)
    engines.go()
    assert running.result()["cluster"] == {"replicas": 1, "lost": 1}
    assert run.answers == echoes(rows)
    assert {prompt for prompt, times in engines.prompts.items() if times > 1} == {"0001 hold", "0059 hold"}


def test_a_bucket_is_enough_and_a_killed_node_costs_only_what_it_had_not_stored(
    run, engines, cluster, changing_nodes, own_disk, tmp_path_factory, capfd
):
    rows = numbered(120, lambda number: number % 10 == 5)
    with s3_bucket(tmp_path_factory.mktemp("s3")) as bucket:
        # With a local input the driver plans and shares the chunks. test_ray_stages.py has them planned on a node.
        places = {"output": f"{bucket.url}/out.jsonl", "store": f"{bucket.url}/store"}
        running = engines.start(rows, cluster={"gpus_per_replica": 2}, storage_options=bucket.storage_options, **places)
        engines.wait_for(running, lambda: sum("hold" in prompt for prompt in engines.prompts) == 8)
        answered = {prompt for prompt in engines.prompts if "pass" in prompt}
        wait_for(lambda: stored(places["store"], bucket.storage_options) >= answered)
        assert all(list(cluster.temporary_folder(name).glob("rowmill-run-*/*.arrow")) for name in ("first", "second"))
        [(pid, lines)] = [(pid, lines) for pid, lines in engines.asked.items() if lines[0]["node"] == "second"]
        cluster.kill("second")
        wait_for(lambda: pid not in engines.alive)
        engines.go()
        manifest = running.result()
        output = bucket.fs.cat_file(places["output"]).splitlines()
        assert not bucket.fs.du(f"{places['store']}/cluster")
    assert [json.loads(line)["output"] for line in output] == echoes(rows)
    twice = {prompt for prompt, times in engines.prompts.items() if times > 1}
    assert twice == {line["prompt"] for line in lines} - answered
    assert len(twice) == 4
    assert manifest["cluster"]["lost"] >= 1
    assert capfd.readouterr().out == ""


def test_chunks_that_a_replica_took_just_before_it_died_are_not_lost(run, engines, monkeypatch):
    # As if it had died before it could report them.
    monkeypatch.setattr("rowmill.executors.ray.chunk_queue.ChunkQueue.put_back", lambda *_, **__: 0)
    rows = numbered(3, lambda _: True)
    running = engines.start(rows)
    engines.wait_for(running, lambda: engines.asked)
    kill_replica_of(min(engines.asked))
    engines.go()
    assert running.result()["cluster"]["lost"] == 1
    assert run.answers == echoes(rows)


def test_a_replica_that_keeps_dying_stops_the_run(run, engines, monkeypatch, capfd):
    monkeypatch.setattr("rowmill.executors.ray.pool.MOST_DEATHS", 2)
    running = engines.start(numbered(1, lambda _: True))
    for life in (1, 2):
        engines.wait_for(running, lambda life=life: len(engines.asked) == life)
        kill_replica_of(max(engines.asked, key=lambda pid: engines.asked[pid][0]["at"]))
    with pytest.raises(EngineDown, match="2 times in a row with nothing stored"):
        running.result()
    assert capfd.readouterr().out == ""


def test_a_node_that_joins_gets_work_unless_it_lacks_the_model(run, engines, cluster, changing_nodes, caplog):
    rows = numbered(100, lambda _: True)
    running = engines.start(rows, cluster={"gpus_per_replica": 2})
    engines.wait_for(running, lambda: len(engines.asked) == 2)
    cluster.add_node("late")
    engines.wait_for(running, lambda: len(engines.asked) == 3)
    (engines.model / "config.json").write_text('{"other": "weights"}')
    cluster.add_node("stale")
    engines.wait_for(running, lambda: f"has other files in {engines.model}" in caplog.text)
    engines.go()
    running.result()
    assert run.answers == echoes(rows)
    assert {lines[0]["node"] for lines in engines.asked.values()} == {"first", "second", "late"}


def test_a_store_that_the_nodes_cannot_reach_is_refused_before_any_engine_starts(run, engines):
    with pytest.raises(BadJob, match=r"node 127.0.0.1 cannot work on this job. store: it does not see .*Set store"):
        run(**engines.fields(cluster={"replicas": 1}, store=f"memory://{run.folder.name}"))
    assert not slotted_vllm.diaries(engines.diary)


def test_a_scratch_that_the_nodes_cannot_write_is_refused_before_any_engine_starts(run, engines, own_disk):
    with pytest.raises(BadJob, match=r"scratch: .*Set scratch"):
        run(**engines.fields(cluster={"replicas": 1}, scratch=str(own_disk / "scratch")))
    assert not slotted_vllm.diaries(engines.diary)


def test_a_node_with_another_rowmill_is_refused_before_any_engine_starts(run, engines, monkeypatch):
    monkeypatch.setattr("rowmill.executors.ray.worker_context.version", lambda _: "0.0.1")
    with pytest.raises(BadJob, match=r"It has Rowmill .*, not 0\.0\.1\. Install the same"):
        run(**engines.fields(cluster={"replicas": 1}))
    assert not slotted_vllm.diaries(engines.diary)


def test_a_job_stops_on_ray_and_finishes_locally(run, engines):
    rows = numbered(120, lambda number: number % 10 == 5)
    write_rows(run.input, rows)
    fields = engines.fields(cluster={"replicas": 2})
    (run.folder / "job.yaml").write_text(run.job(**fields).model_dump_json())
    with start_rowmill("run", "job.yaml", "--json", cwd=run.folder) as process:
        wait_for(lambda: process.poll() is not None or sum("hold" in prompt for prompt in engines.prompts) == 8)
        process.terminate()
        stdout, stderr = process.communicate()
    assert process.returncode and not stdout and "Traceback" not in stderr and "***" not in stderr, stderr
    assert not engines.alive
    answered = {prompt for prompt in engines.prompts if "pass" in prompt}
    assert stored(run.store) == answered
    assert not list(run.store.glob("cluster/*"))
    engines.go()
    manifest = run(**fields | {"cluster": {}})
    assert run.answers == echoes(rows)
    assert manifest["rows"]["reused"] == len(answered) > 0
    assert {engines.prompts[prompt] for prompt in answered} == {1}


def test_a_secret_reaches_the_replicas_and_no_log_and_their_error_reaches_the_driver(
    run, server, cluster, monkeypatch, caplog
):
    secret = "sk-known-only-to-the-driver"
    monkeypatch.setenv("SERVER_KEY", secret)
    server.fault = lambda body: error(401, f"{secret} has expired")
    with caplog.at_level(logging.DEBUG, "rowmill"), pytest.raises(EngineDown, match=r"\*\*\* has expired") as raised:
        run(api_key_env="SERVER_KEY", cluster={"address": cluster.address, "replicas": 1})
    assert type(raised.value) is EngineDown
    assert server.headers[0]["Authorization"] == f"Bearer {secret}"
    assert secret not in caplog.text + str(raised.value)
    logs = [path for path in cluster.home.glob("ray/session_latest/logs/**/*") if path.is_file()]
    assert logs and not [path for path in logs if secret.encode() in path.read_bytes()]


def test_replicas_blame_a_forbidden_row_but_no_row_for_spent_credit(run, server, cluster, own_disk):
    rows = [{"model": "m", "messages": [{"role": "user", "content": row["text"]}]} for row in reviews(200)]
    job = {"mode": "raw", "prompt": None, "cluster": {"address": cluster.address, "replicas": 2}}
    server.fault = lambda body: error(400, "no credit") if len(server.bodies) > 8 else None
    with pytest.raises(EngineDown, match=r"no credit.*no row is blamed"):
        run(rows, checks={"max_failed_fraction": 0.99}, **job)
    assert not run.output.exists()
    server.fault = lambda body: error(403) if prompt_of(body) == "review 77" else None
    assert run(**job | {"cluster": job["cluster"] | {"replicas": 1}})["rows"]["failed"] == 1
    assert run.rows[77]["output_error"].startswith("HTTP 403")


def test_a_secret_block_and_a_rate_limit_hold_across_the_replicas(run_flow, server, cluster):
    from prefect.blocks.system import Secret

    async def wait_for_both_replicas(body):
        while max(server.loads) < 2:
            await asyncio.sleep(0.01)

    Secret(value="sk-from-a-block").save("ray-test-key", overwrite=True)
    server.fault = wait_for_both_replicas
    limited = {"requests_per_minute": 600, "concurrency": 1, "chunk_rows": 3, "checks": {"max_failed_fraction": 1}}
    manifest = run_flow(reviews(36), api_key_block="ray-test-key", cluster={"address": cluster.address}, **limited)
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer sk-from-a-block"}
    assert manifest["cluster"]["replicas"] == 2
    assert server.times[-1] - server.times[1] > (35 - 4) / 10


def test_a_replica_that_fits_nowhere_ends_the_run_with_its_needs(run, engines):
    with pytest.raises(EngineDown, match="no Ray node had 8 GPU and 1 CPU free"):
        run(**engines.fields(cluster={"placement_timeout": 1}, options={"tensor_parallel_size": 8}))


def test_an_address_with_no_cluster_is_an_error_that_says_how_to_go_on(run, cluster):
    with (
        socket.socket() as unused,
        pytest.raises(EngineDown, match=r"(?s)cannot join a Ray cluster.*cluster.address empty"),
    ):
        unused.bind(("127.0.0.1", 0))
        run(cluster={"address": f"127.0.0.1:{unused.getsockname()[1]}"})


def test_images_in_cells_reach_the_nodes(run, server, cluster, own_disk):
    images = [data_url(picture(colour)) for colour in ("red", "green", "blue")]
    rows = [row | {"image": images[number % 3]} for number, row in enumerate(reviews(12))]
    run(rows, image_column="image", chunk_rows=2, cluster={"address": cluster.address, "replicas": 1})
    sent = [{part["type"]: part for part in body["messages"][-1]["content"]} for body in server.bodies]
    pairs = [(parts["text"]["text"], parts["image_url"]["image_url"]["url"]) for parts in sent]
    assert sorted(pairs) == sorted((row["text"], row["image"]) for row in rows)


def test_functions_that_only_the_driver_has_run_on_the_nodes_as_steps(run, cluster, own_disk, request):
    (own_disk / "names.py").write_text("import os\ndef of_node():\n    return os.environ['NODE_NAME']\n")
    (own_disk / "where.py").write_text(
        "import names\n"
        "def node(frame):\n"
        "    assert 3 not in frame['id'].values\n"
        "    return [names.of_node()] * len(frame)\n"
    )
    imported = run_module(own_disk / "names.py", "imported_names")
    request.addfinalizer(lambda: sys.modules.pop("imported_names"))
    steps = [
        {"name": "node", "model": f"{own_disk}/where.py:node", "input_column": "id"},
        {"name": "again", "model": lambda frame: [imported.of_node()] * len(frame), "input_column": "node"},
    ]
    fields = {"cluster": {"address": cluster.address, "replicas": 1}, "max_failed_fraction": 0.05}
    job = run.job(prompt=None, url=None, model=None, steps=steps, engine="python")
    result = rowmill.run(job, progress=False, **fields)
    rows = result.to_list()
    assert "step node failed: function: raised AssertionError" in rows.pop(3)["again_error"]
    assert {row[name] for row in rows for name in ("node", "again")} <= {"first", "second"}
    assert rowmill.run(job, progress=False, max_failed_fraction=0.05).manifest["rows"]["inferred"] == 0


def test_a_cascade_gives_what_it_does_on_one_machine(run, server, cluster):
    server.fault = Models()
    job = {"model": "main", "choices": TOPICS, "cascade": {"model": "cheap", "url": server.url}, "chunk_rows": 200}
    run(items(range(700)), store=run.folder / "here", **job)
    expected, asked = run.rows, len(server.bodies)
    manifest = run(cluster={"address": cluster.address, "replicas": 1}, **job)
    assert (run.rows, len(server.bodies), manifest["cluster"]["replicas"]) == (expected, asked, 1)
    assert manifest["rows"]["spared"] > 0
