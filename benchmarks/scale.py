"""Time and memory on many rows: the real command on JSON Lines rows of 200 bytes, with checks on both sides.

Release fe9213c runs beside it, from this repository's history, on the same input.
Memory is the highest sum, sampled ten times a second, of the resident sizes of Rowmill and all that it starts.
The stage rate is rows over the manifest's time in ingest, plan, merge, assemble and publish.
Every output row is checked.

Asking ten million times takes most of an hour even when the server answers at once. With --stored, the store is filled
beforehand, untimed, so each release asks nothing but reads every answer from its own copy of that store. A second table
then times a job of 1,000 new rows, with --no-prefect and without checks, on that store and on an empty one.
"""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import orjson
import pyarrow as pa
from instant_server import MODEL, InstantServer, instant_server

from rowmill import Job
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.run import open_run
from rowmill.plan.keys import key_of, key_prefix
from rowmill.store.compaction import compact
from rowmill.store.model_cache import SCHEMA

RELEASE = "fe9213c"
NEW_ROWS = 1000
CHECKPOINT_ROWS = 100_000
STAGES = ("ingest", "plan", "merge", "assemble", "publish")
WORDS = "the quick brown fox jumps over a lazy dog and then runs far away into some dark green wood".split()  # noqa: SIM905
FILLERS = [" ".join(WORDS[(start + step * 7) % len(WORDS)] for step in range(60)) for start in range(len(WORDS))]


def label(row: int, rows: int) -> str:
    """Distinct, and in no order, so that the plan and the merge have real sorting to do. Later rows are new."""
    return f"row-{row * 1_000_003 % rows if row < rows else row}"


def text(row: int, rows: int) -> str:
    """As long as makes a line of 200 bytes."""
    return f"{label(row, rows)} {FILLERS[row % len(WORDS)]}"[: 182 - len(str(row))]


def write_input(path: Path, ids: Iterable[int], rows: int) -> Path:
    with path.open("w") as file:
        file.writelines(f'{{"id":{row},"text":"{text(row, rows)}"}}\n' for row in ids)
    return path


def write_job(folder: Path, source: Path, server_url: str, **more: Any) -> Path:
    job = {"input": source, "output": "out.jsonl", "url": server_url, "model": MODEL, "prompt": "Review: {{ text }}"}
    (folder / "job.yaml").write_text(json.dumps(job | more, default=str))
    return folder / "job.yaml"


def fill_store(job_file: Path, rows: int) -> None:
    """As a run would leave it: in another order than the rows', and compacted."""
    with open_run(Job.from_file(job_file), RunOptions()) as run:
        mode, cache = run.steps[0].mode(pa.schema({"text": pa.string()})), run.steps[0].assignment.cache
        prefix, shuffled = key_prefix(mode, ""), np.random.default_rng(0).permutation(rows)
        for start in range(0, rows, CHECKPOINT_ROWS):
            ids = shuffled[start : start + CHECKPOINT_ROWS].tolist()
            keys = [key_of(prefix, mode.render({"text": text(row, rows)})) for row in ids]
            payloads = [f'["{label(row, rows)}"]' for row in ids]
            same = ("stop", 50, 4, mode.max_tokens, 0, time.time_ns() // 1000, start)
            columns = [keys, payloads, *(pa.repeat(value, len(ids)) for value in same)]
            cache.write(iter([pa.record_batch(columns, SCHEMA.names).cast(SCHEMA)]))
        compact(cache)


def copy_store(store: Path | None, folder: Path) -> None:
    if store:
        shutil.copytree(store, folder / ".rowmill", copy_function=os.link)  # A store's files are never changed.


def extract_release(folder: Path) -> list[Any]:
    """Returns its command."""
    folder.mkdir()
    harness.run(["git", "-C", harness.HERE.parent, "archive", "--output", folder / "release.tar", RELEASE])
    harness.run(["tar", "-xf", folder / "release.tar", "-C", folder])
    for package in ("flows", "tasks", "validation"):
        (folder / package).rename(folder / "rowmill" / package)
    harness.run([sys.executable, "-m", "compileall", "-q", folder / "rowmill"])
    return ["env", f"PYTHONPATH={folder}", sys.executable, "-P", "-m", "rowmill"]


def check_output(folder: Path, ids: Iterable[int], rows: int) -> None:
    with (folder / "out.jsonl").open("rb") as output:
        for row, line in zip(ids, output, strict=True):
            harness.check(orjson.loads(line)["output"] == label(row, rows), "an answer is on the wrong row")


def measure(
    command: Sequence[Any], source: Path, rows: int, server: InstantServer, store: Path | None, folder: Path
) -> harness.Sample:
    copy_store(store, folder)
    job_file = write_job(folder, source, server.url, checks=harness.usual_checks("id"))
    peak, whole = harness.run_with_peak_memory([*command, "run", job_file])
    harness.check(server.traffic().requests == (0 if store else rows), "the server got other requests than it should")
    check_output(folder, range(rows), rows)
    # The release has no stage named assemble: its merge does that work.
    timings = {"assemble": 0} | json.loads((folder / "out.jsonl.manifest.json").read_text())["timings"]
    return {
        "peak memory, MB": peak / 1e6,
        "ingest, s": timings["ingest"],
        "plan, s": timings["plan"],
        "merge and assemble, s": timings["merge"] + timings["assemble"],
        "publish, s": timings["publish"],
        "stage rows/s": rows / sum(timings[stage] for stage in STAGES),
        **({} if store else {"infer, s": timings["infer"]}),
        "checks, s": timings["check_input"] + timings["check_output"],
        harness.WHOLE: whole,
    }


def measure_new_rows(rows: int, server: InstantServer, store: Path | None, folder: Path) -> harness.Sample:
    copy_store(store, folder)
    ids = range(rows, rows + NEW_ROWS)
    job_file = write_job(folder, write_input(folder / "new.jsonl", ids, rows), server.url)
    process = harness.run([harness.ROWMILL, "run", job_file, "--no-prefect", "--json"])
    harness.check(server.traffic().requests == NEW_ROWS, "the server got other requests than it should")
    harness.check(len(list(folder.glob(".rowmill/answers/*"))) == 1, "the stored answers are another model's")
    check_output(folder, ids, rows)
    return {"plan, s": json.loads(process.stdout)["timings"]["plan"], harness.WHOLE: process.seconds}


def main() -> None:
    parser = harness.arguments(__doc__, rounds=1)
    parser.add_argument("--rows", type=harness.positive, default=10_000_000, help="default: %(default)s")
    parser.add_argument("--stored", action="store_true", help="fill the store beforehand")
    parser.add_argument("--no-release", dest="release", action="store_false", help=f"leave out {RELEASE}")
    args = parser.parse_args()
    rows, store = args.rows, None
    harness.print_setting(harness.versions("duckdb", "pyarrow"))
    with harness.workspace() as folder, instant_server() as server:
        source = folder / "in.jsonl"
        with ProcessPoolExecutor(1) as pool:  # So that its memory is given back.
            filled = pool.submit(fill_store, write_job(folder, source, server.url), rows) if args.stored else None
            write_input(source, range(rows), rows)
        if filled:
            filled.result()
            store = folder / ".rowmill"
            stores = {"an empty store": None, f"{rows:,} stored answers": store}
            contenders = {name: partial(measure_new_rows, rows, server, one) for name, one in stores.items()}
            results = harness.alternate(contenders, 3 * args.rounds)
            harness.print_table(f"{NEW_ROWS:,} new rows", results, {"time, against an empty store": harness.WHOLE})
        commands = {RELEASE: extract_release(folder / RELEASE)} if args.release else {}
        commands["Rowmill"] = [harness.ROWMILL]
        contenders = {name: partial(measure, one, source, rows, server, store) for name, one in commands.items()}
        results = harness.alternate(contenders, args.rounds)
    gains = {f"rate, against {RELEASE}": "stage rows/s"} if args.release else {}
    harness.print_table(f"{rows:,} rows of 200 bytes", results, gains)


if __name__ == "__main__":
    main()
