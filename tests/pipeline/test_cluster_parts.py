"""The parts of a run on Ray that need no cluster."""

import pickle
import shutil
import stat
import subprocess
import sys
import time

import pytest

from rowmill._util.files import Location
from rowmill._util.user_code import run_module
from rowmill.executors.ray import pickling
from rowmill.executors.ray.chunk_files import fetch_chunk, share_chunks
from rowmill.executors.ray.shared_folder import shared_folder
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.run import open_run
from rowmill.pipeline.stages import ingest
from rowmill.store import Answer, ModelCache
from rowmill.store.cluster_folders import ABANDONED_SECONDS, HEARTBEAT, create_cluster_folder
from support.processes import rowmill


@pytest.fixture
def shared(run):
    """The requests of each of a plan's chunks, and the nodes' copies of those chunks once the plan's files are gone."""
    root = Location.of(run.store)
    with open_run(run.job(chunk_rows=5, sampling={"temperature": 1}), RunOptions()) as opened:
        plan = opened.steps[0].plan(ingest(opened.input, opened.wanted_columns, None, opened.scratch))
        requests = [list(chunk.requests()) for chunk in (plan.canary, *plan.chunks)]
        with shared_folder(root) as folder:
            plan = share_chunks(plan, folder)
            shutil.rmtree(plan.folder)
            return requests, [fetch_chunk(chunk, root, run.folder) for chunk in (plan.canary, *plan.chunks)]


def test_a_shared_chunk_has_the_same_requests_without_the_plans_files(shared):
    requests, chunks = shared
    assert [list(chunk.requests()) for chunk in chunks] == requests
    assert sum(chunk.to_ask for chunk in chunks) == 20


def test_a_retry_leaves_out_what_that_replica_stored_in_this_round_since_it_began(shared, tmp_path):
    [requests, *_], [chunk, *_] = shared
    lost, other = (ModelCache(Location.of(tmp_path / "cache"), writer=writer) for writer in ("0000000a", "0000000b"))
    lost.add([(requests[0], Answer(b"before"))], 0)
    time.sleep(0.002)
    began = time.time()
    other.add([(requests[1], Answer(b"another's"))], 0)
    lost.add([(requests[2], Answer(b"stored")), (requests[3]._replace(round=-1), Answer(b"of an earlier round"))], 0)
    left = chunk.without(map(other.read, other.files_by("0000000a", since=began)))
    assert list(left.requests()) == [*requests[:2], *requests[3:]]
    assert left.to_ask == len(requests) - 1


def test_a_shared_folder_is_private_and_goes_with_its_run(tmp_path):
    with shared_folder(Location.of(tmp_path)) as folder:
        (folder / "part" / "prompts").write(b"private")
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("cluster/**/*")}
    assert (modes[folder.name], modes["prompts"]) == (0o700, 0o600)
    assert not list(tmp_path.glob("cluster/*"))


def test_pruning_removes_the_shared_folders_of_runs_that_were_killed_long_ago(run):
    run()
    killed, running = (create_cluster_folder(Location.of(run.store)) for _ in range(2))
    (killed / "part" / "prompts").write(b"private")
    (killed / HEARTBEAT).write(str(time.time() - ABANDONED_SECONDS - 1).encode())
    assert run()["rows"]["reused"] == 20
    assert rowmill("store", "prune", run.store, "--older-than", 0).returncode == 0
    assert [path.name for path in run.store.glob("cluster/*")] == [running.name]


@pytest.fixture
def own_module(tmp_path):
    source = "import threading\nLOCK = threading.Lock()\ndef double(x): return 2 * x\ndef locks(): return LOCK\n"
    (tmp_path / "only_here.py").write_text(source)
    yield run_module(tmp_path / "only_here.py", "only_here")
    del sys.modules["only_here"]


def test_a_function_of_the_users_own_module_is_sent_with_its_code(own_module):
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(21))"
    result = subprocess.run(
        [sys.executable, "-c", script], input=pickling.dumps(own_module.double), capture_output=True
    )
    assert result.stdout == b"42\n", result.stderr


def test_a_function_that_cannot_be_sent_is_named_for_the_node_to_import(own_module):
    assert pickle.loads(pickling.dumps(own_module.locks)) is own_module.locks
