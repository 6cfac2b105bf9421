"""`rowmill export` and `rowmill check` go as far as the stored answers allow, and ask nothing."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rowmill
from support.commands import invoke
from support.processes import start_rowmill, wait_for
from support.rows import read_rows, write_rows
from support.server import prompt_of

STEPS = [
    {"name": "word", "explode": "string_split(text, ' ')"},
    {"name": "answer", "prompt": "{{ word }}"},
    {"filter": "answer_error is null and answer <> 'echo no'"},
    {"collect": "word"},
    {"name": "judge", "prompt": "Judge {{ answer | join(' and ') }}"},
]


@pytest.fixture
def job_file(run):
    write_rows(run.input, [{"text": "a no b"}, {"text": "c d"}])
    fields = {"input": "in.jsonl", "output": "out.jsonl", "url": run.server.url, "steps": STEPS, "flush_every": 1}
    (run.folder / "job.yaml").write_text(json.dumps(fields | {"metrics": {"judged": "count(judge)"}, "concurrency": 8}))
    return run.folder / "job.yaml"


def hang_at(server, prompt, released):
    async def fault(body):
        while prompt_of(body) == prompt and not released.is_set():
            await asyncio.sleep(0.02)

    server.fault = fault


def exported(job_file, *flags):
    done = invoke("export", job_file, "--json", *flags)
    assert done.exit_code == 0, done.output
    manifest = json.loads(done.stdout)
    return manifest, read_rows(job_file.parent / manifest["output"]["path"])


def test_export_during_a_run_marks_what_waits_and_disturbs_nothing(run, server, job_file):
    hang_at(server, "d", released := threading.Event())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(rowmill.run, job_file, progress=False)
        try:
            wait_for(lambda: rowmill.check(job_file).stored == 4)
            manifest, (first, second) = exported(job_file)
        finally:
            released.set()
        assert running.result().manifest["metrics"] == {"judged": 2}
    assert (first["answer"], second["answer"]) == (["echo a", "echo b"], None)
    assert first["judge_error"] == "unanswered: the store has no answer to it yet"
    assert second["judge_error"] == second["row_error"] == "step answer unanswered: the store has no answer to it yet"
    assert (manifest["status"], manifest["unanswered"], manifest["rows"]["failed"]) == ("partial", 2, 0)
    assert len(server.prompts) == 7
    assert exported(job_file)[1] == run.rows


def test_a_run_that_is_killed_in_a_later_step_can_be_exported_and_resumed(run, server, job_file):
    hang_at(server, "Judge echo c and echo d", threading.Event())
    with start_rowmill("run", job_file, "--no-prefect") as process:
        wait_for(lambda: process.poll() or (run.store.exists() and rowmill.check(job_file).stored == 6), 120)
        process.kill()
    server.forget()
    server.fault, stored = None, sorted(run.store.rglob("*"))
    manifest, rows = exported(job_file)
    assert [row["judge"] for row in rows] == ["echo Judge echo a and echo b", None]
    assert (manifest["unanswered"], manifest["metrics"]) == (1, {"judged": 1})
    assert (server.prompts, sorted(run.store.rglob("*")), run.output.exists()) == ([], stored, False)
    rowmill.run(job_file, progress=False)
    assert server.prompts == ["Judge echo c and echo d"]


def test_a_job_without_steps_exports_too(run, server):
    run(limit=2)
    done = invoke(
        "export",
        "--input",
        run.input,
        "--output",
        run.output,
        "--url",
        server.url,
        "--model",
        "m",
        "--prompt",
        "{{ text }}",
    )
    assert "out.partial.jsonl, 18 of them not answered yet." in done.stderr
    rows = read_rows(run.folder / "out.partial.jsonl")
    assert [row["output"] for row in rows[:3]] == ["echo review 0", "echo review 1", None]
    assert rows[2]["output_error"].startswith("unanswered: ")


def test_check_shows_each_step_and_its_prompts_as_far_as_they_are_known(server, job_file):
    before = rowmill.check(job_file)
    assert [(step.name, step.to_ask, step.waiting) for step in before.steps] == [
        ("word", 0, 0),
        ("answer", 5, 0),
        ("filter", 0, 5),
        ("collect word", 0, 2),
        ("judge", 0, 2),
    ]
    assert "in.jsonl line 1, word 2 of 3\n    user: no\n" in repr(before)
    assert "In all: 5 requests to ask, and more once those are answered" in repr(before)
    rowmill.run(job_file, limit=1, progress=False)
    server.forget()
    after = rowmill.check(job_file).steps[-1]
    assert ([request.parts for request in after.prompts], after.waiting) == ([[("user", "Judge echo a and echo b")]], 1)
    assert server.prompts == []
