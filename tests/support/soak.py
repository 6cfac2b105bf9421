"""Kills the real flow with SIGKILL at random moments of random stages, while a reader polls its output.

Runs are forked from a process that has done the imports, so that the kills fall in the stages and not in start-up.
Before each run the oldest rows go, as many new ones come, and all are shuffled.
"""

import json
import logging
import multiprocessing
import os
import random
import shutil
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import fsspec

from support.server import FakeServer

STAGES = ("ingest", "check_input", "plan", "infer", "merge", "check_output", "publish")
ROWS, NEW_ROWS = 2000, 300
CONCURRENCY, FLUSH_EVERY = 16, 50
BOUND = CONCURRENCY + FLUSH_EVERY
_KILLS_BETWEEN_WHOLE_RUNS = 5


@dataclass
class Result:
    by_stage: Counter = field(default_factory=Counter)
    published: int = 0
    reads: int = 0
    requests: int = 0
    repaid: Counter = field(default_factory=Counter)
    """By the run that had already paid."""
    faults: Counter = field(default_factory=Counter)

    @property
    def kills(self):
        return self.by_stage.total()


def soak(folder, kills, bucket=None, seed=0):
    """Needs PREFECT_API_URL. With a bucket, every run starts with an empty local disk."""
    fs, root = (bucket.fs, f"{bucket.url}/soak-{time.time_ns()}") if bucket else (fsspec.filesystem("file"), folder)
    chance, result, server = random.Random(seed), Result(), FakeServer()
    job = {"input": f"{root}/in.jsonl", "output": f"{root}/out.jsonl", "url": server.url, "model": "m"}
    job |= {"prompt": "{{ text }}", "concurrency": CONCURRENCY, "flush_every": FLUSH_EVERY, "chunk_rows": 500}
    job |= {"storage_options": bucket.storage_options if bucket else {}, "scratch": str(folder / "disk" / "scratch")}
    versions, paid_by, seconds, finished = [], {}, {}, threading.Event()
    reader = threading.Thread(target=_poll, args=(fs, job["output"], versions, result, finished))
    reader.start()
    try:
        whole_run_due = True
        while whole_run_due or result.kills < kills:
            number = len(versions)
            versions.append(chance.sample(range(number * NEW_ROWS, number * NEW_ROWS + ROWS), ROWS))
            fs.pipe_file(job["input"], b"".join(b'{"id": %d, "text": "row %d"}\n' % (n, n) for n in versions[-1]))
            if bucket:
                shutil.rmtree(folder / "disk", ignore_errors=True)
            server.forget()
            target = None if whole_run_due else chance.choice(STAGES)
            killed_in = _run(job, folder / "disk", target, chance.random(), seconds)
            for prompt in server.prompts:
                if prompt in paid_by:
                    result.repaid[paid_by[prompt]] += 1
                paid_by[prompt] = number
            result.requests += len(server.bodies)
            if killed_in:
                result.by_stage[killed_in] += 1
            else:
                result.published += 1
                result.faults += _faults(fs.cat_file(job["output"]), versions[-1:])
            whole_run_due = bool(killed_in) and (result.kills % _KILLS_BETWEEN_WHOLE_RUNS == 0 or result.kills == kills)
    finally:
        finished.set()
        reader.join()
        server.close()
    result.faults += Counter({"repaid past the bound": sum(count > BOUND for count in result.repaid.values())})
    return result


def _run(job, disk, target, fraction, seconds):
    """Returns the stage in which it was killed, if it was. `seconds` keeps each stage's latest duration."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["rowmill.flows.infer", "pandas", "s3fs", "rowmill.engines.openai.engine", "support.soak"]
    )
    news, pipe = context.Pipe(duplex=False)
    process = context.Process(target=_flow, args=(job, disk, os.environ["PREFECT_API_URL"], pipe))
    process.start()
    pipe.close()
    stage, timer = None, None
    try:
        while True:
            stage, took = news.recv()
            if took is not None:
                seconds[stage] = took
            elif stage == target:
                timer = threading.Timer(fraction * seconds[stage], process.kill)
                timer.start()
    except EOFError:
        if timer:
            timer.cancel()
    process.join()
    assert process.exitcode in (0, -9), f"a run failed in {stage}"
    return stage if process.exitcode else None


def _flow(job, disk, api, pipe):
    from prefect.settings import PREFECT_API_URL, PREFECT_HOME, PREFECT_LOCAL_STORAGE_PATH, temporary_settings

    from rowmill import Job
    from rowmill.flows import infer_dataset
    from rowmill.pipeline.events import StageFinished, StageStarted, listening

    def announce(event):
        if isinstance(event, StageStarted):
            pipe.send((event.name, None))
        elif isinstance(event, StageFinished):
            pipe.send((event.name, event.seconds))

    logging.disable(logging.INFO)
    settings = {PREFECT_API_URL: api, PREFECT_HOME: disk, PREFECT_LOCAL_STORAGE_PATH: disk / "cache"}
    with temporary_settings(settings), listening(announce):
        infer_dataset(Job(**job))
    os._exit(0)


def _poll(fs, output, versions, result, finished):
    last = None
    while not finished.wait(0.01):
        try:
            content = fs.cat_file(output)
        except FileNotFoundError:
            result.faults += Counter({"output missing": int(last is not None)})
            continue
        except OSError as error:
            result.faults[f"output unreadable: {error}"] += 1
            continue
        result.reads += 1
        if content != last and _faults(content, versions):
            result.faults["partial output seen"] += 1
        last = content


def _faults(content, versions):
    """Compares an output with the version of the input that it is closest to."""
    try:
        rows = [json.loads(line) for line in content.splitlines()]
    except ValueError:
        return Counter(torn=1)
    ids = [row["id"] for row in rows]
    wanted = next((version for version in reversed(versions) if version[:20] == ids[:20]), versions[-1])
    answers_astray = sum(row["output"] != f"echo row {row['id']}" for row in rows)
    return +Counter(
        lost=len(set(wanted) - set(ids)),
        repeated=len(ids) - len(set(ids)),
        misplaced=answers_astray + sum(one != other for one, other in zip(ids, wanted, strict=False)),
    )
