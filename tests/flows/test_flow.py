"""What Prefect adds to the stages: tasks, and a cache that never overrules the store."""

import asyncio
import shutil

import pandas as pd
import pytest

from rowmill.pipeline import events
from rowmill.pipeline.direct import run_stages
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.run import open_run
from support.deployed import Api, poll
from support.rows import reviews


@pytest.fixture
def run(run_flow):
    return run_flow


def test_the_flow_and_a_direct_run_take_the_same_stages_and_publish_the_same(run, prefect_api):
    def watched(start):
        seen = []
        with events.listening(seen.append):
            manifest = start()
        stages = [event.name for event in seen if isinstance(event, events.StageStarted)]
        return stages, run.output.read_bytes(), manifest

    def directly():
        with open_run(run.job(store=run.folder / "other", chunk_rows=10), RunOptions()) as opened:
            return run_stages(opened)[1]

    (*as_flow, manifest), (*direct, other) = watched(lambda: run(chunk_rows=10)), watched(directly)
    assert as_flow == direct
    assert manifest.keys() == other.keys() | {"flow_run"}
    names = {"ingest", "check input", "plan", "probe", "chunk 1 of 2", "chunk 2 of 2", "merge"}
    last = {"assemble", "check output", "publish"}
    api = Api(prefect_api)
    poll(lambda: {task["name"] for task in api.of_run(manifest["flow_run"]["id"], "task_runs")} == {*names, *last})


def test_a_second_run_is_all_cached_and_needs_no_server(run, server):
    assert run(chunk_rows=6)["chunks"] == {"total": 4, "cached": 0}
    server.stop()
    assert run(chunk_rows=6)["chunks"] == {"total": 4, "cached": 4}


def test_a_lost_store_is_asked_again_though_prefects_cache_is_warm(run, server):
    run()
    shutil.rmtree(run.store)
    assert (run()["chunks"]["cached"], len(server.bodies)) == (0, 20)


def test_a_lost_prefect_cache_costs_no_request(run, server, tmp_path):
    from prefect.settings import PREFECT_LOCAL_STORAGE_PATH, temporary_settings

    run()
    with temporary_settings({PREFECT_LOCAL_STORAGE_PATH: tmp_path / "new-machine"}):
        assert (run()["chunks"]["cached"], server.bodies) == (0, [])


def test_it_runs_inside_a_running_event_loop_as_in_a_notebook(run):
    async def cell():
        return run()

    assert asyncio.run(cell())["rows"]["inferred"] == 20


@pytest.mark.parametrize("rows", [reviews(3), pd.DataFrame(reviews(3))], ids=["list", "frame"])
def test_it_takes_a_job_with_rows_in_memory_and_a_prompt_function(run, rows):
    run(input=rows, prompt=lambda row: row["text"].upper())
    assert run.answers == [f"echo REVIEW {number}" for number in range(3)]
