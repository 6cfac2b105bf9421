"""Time and memory as the dataset grows: the real command on JSON Lines rows of 200 bytes, with checks on both sides.

Memory is the highest sum, sampled ten times a second, of the resident sizes of Rowmill and all that it starts.
The stage rate is rows over the manifest's time in ingest, plan, merge, assemble and publish.
Every output row is checked.

Asking ten million times takes most of an hour even when the server answers at once. With --stored, the store is filled
beforehand, untimed, so the run asks nothing but reads every answer from the store.
"""

import json
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import harness
import orjson
from instant_server import MODEL, InstantServer, instant_server

from rowmill import Job
from rowmill.pipeline import stages
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.run import open_run
from rowmill.store import Answer

LABEL = re.compile(rb"row-\d+")
STAGES = ("ingest", "plan", "merge", "assemble", "publish")
WORDS = "the quick brown fox jumps over a lazy dog and then runs far away into some dark green wood".split()  # noqa: SIM905


def label(row: int, rows: int) -> str:
    """Distinct, and in no order, so that the plan and the merge have real sorting to do."""
    return f"row-{row * 1_000_003 % rows}"


def write_input(path: Path, rows: int) -> Path:
    fillers = [" ".join(WORDS[(start + step * 7) % len(WORDS)] for step in range(60)) for start in range(len(WORDS))]
    with path.open("w") as file:
        for row in range(rows):
            file.write(f'{{"id":{row},"text":"{label(row, rows)} {fillers[row % len(WORDS)]}'[:197] + '"}\n')
    return path


def fill_store(job: Job) -> None:
    with open_run(job, RunOptions()) as run:
        plan = stages.plan(stages.ingest(run.input, [], None, run.scratch), run.steps[0])
        for chunk in (plan.canary, *plan.chunks):
            answered = [
                (request, Answer(b'["%b"]' % LABEL.search(request.body)[0], "stop", 50, 4))
                for request in chunk.requests()
            ]
            run.steps[0].assignment.cache.add(answered, plan.wanted.max_tokens)


def measure(source: Path, rows: int, server: InstantServer, stored: bool, folder: Path) -> harness.Sample:
    job = {"input": source, "output": "out.jsonl", "url": server.url, "model": MODEL, "prompt": "Review: {{ text }}"}
    (folder / "job.yaml").write_text(json.dumps(job | {"checks": harness.usual_checks("id")}, default=str))
    if stored:
        with ProcessPoolExecutor(1) as pool:  # So that its memory is given back.
            pool.submit(fill_store, Job.from_file(folder / "job.yaml")).result()
    peak, whole = harness.run_with_peak_memory([harness.ROWMILL, "run", folder / "job.yaml"])
    harness.check(server.traffic().requests == (0 if stored else rows), "the server got other requests than it should")
    with (folder / "out.jsonl").open("rb") as output:
        for row, line in zip(range(rows), output, strict=True):
            harness.check(orjson.loads(line)["output"] == label(row, rows), "an answer is on the wrong row")
    timings = json.loads((folder / "out.jsonl.manifest.json").read_text())["timings"]
    return {
        "peak memory, MB": peak / 1e6,
        "stage rows/s": rows / sum(timings[stage] for stage in STAGES),
        **{f"{stage}, s": timings[stage] for stage in (*STAGES, "infer")},
        "checks, s": timings["check_input"] + timings["check_output"],
        harness.WHOLE: whole,
    }


def main() -> None:
    parser = harness.arguments(__doc__, rounds=1)
    parser.add_argument("--rows", type=harness.positive, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--stored", action="store_true", help="fill the store beforehand")
    args = parser.parse_args()
    harness.print_setting(harness.versions("duckdb", "pyarrow"))
    with harness.workspace() as folder, instant_server() as server:
        sources = {rows: write_input(folder / f"{rows}.jsonl", rows) for rows in args.rows}
        contenders = {
            f"{rows:,} rows": partial(measure, source, rows, server, args.stored) for rows, source in sources.items()
        }
        results = harness.alternate(contenders, args.rounds)
    harness.print_table("Rows of 200 bytes", results, {"time, against the first": harness.WHOLE})


if __name__ == "__main__":
    main()
