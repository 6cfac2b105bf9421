"""`prune` never removes an answer that a published output uses."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

import rowmill
from rowmill.pipeline import stages
from rowmill.pipeline.direct import run_stages
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.run import open_run
from support.commands import invoke
from support.rows import reviews, write_rows


def prune(store):
    return invoke("store", "prune", store, "--older-than", 0).stdout


def test_two_outputs_that_differ_only_in_format_keep_their_answers(run):
    run(output=run.folder / "res.jsonl")
    run(output=run.folder / "res.parquet", prompt="Say {{ text }}")
    assert "Removed 0 answers" in prune(run.store)


def test_every_date_keeps_its_answers_until_it_is_run_again(run):
    job = run.job(input=run.folder / "{date}.jsonl", output=run.folder / "{date}" / "out.jsonl")

    def run_on(day, rows):
        write_rows(run.folder / f"2027-01-0{day}.jsonl", rows)
        with open_run(job, RunOptions(when=datetime(2027, 1, day))) as opened:
            run_stages(opened)

    run_on(1, reviews(5)), run_on(2, reviews(10)[5:])
    assert "Removed 0 answers" in prune(run.store)
    run_on(1, reviews(3))
    assert "Removed 2 answers" in prune(run.store)


@pytest.mark.parametrize("first_ends", ["first", "last"])
def test_after_two_overlapping_runs_the_published_one_keeps_its_answers(run, server, monkeypatch, first_ends):
    jobs = [run.job(prompt=f"{word} {{{{ text }}}}") for word in ("one", "two")]
    arrived, gates, publish = threading.Semaphore(0), [], stages.publish

    def publish_when_told(*args):
        gates.append(gate := threading.Event())
        arrived.release()
        assert gate.wait(120)
        return publish(*args)

    with monkeypatch.context() as patch, ThreadPoolExecutor() as threads:
        patch.setattr(stages, "publish", publish_when_told)
        runs = []
        for job in jobs:
            runs.append(threads.submit(rowmill.run, job, progress=False))
            assert arrived.acquire(timeout=120)
        order = [0, 1] if first_ends == "first" else [1, 0]
        for number in order:
            gates[number].set()
            runs[number].result()
    prune(run.store)
    server.forget()
    rowmill.run(jobs[order[-1]], progress=False)
    assert server.bodies == []
    assert "Removed 20 answers" in prune(run.store)


def test_a_killed_runs_answers_are_kept_for_two_weeks_and_no_longer(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rowmill.store.ledger.Ledger.close", lambda self, error: None)
        run(prompt="Killed {{ text }}")
    run()
    assert "Removed 0 answers" in prune(run.store)
    monkeypatch.setattr("rowmill.store.gc_roots._LONGEST_RUN_MICROSECONDS", 0)
    run()
    assert "Removed 20 answers" in prune(run.store)
    assert not list(run.store.rglob("*.running"))
