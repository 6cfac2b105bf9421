"""Memory when rows multiply: each row explodes into ten, each of those is asked, and the answers are collected again.

It runs the real command, as a flow. The items repeat, so that the 10,000 distinct requests take little of the time.
Memory is the highest sum, sampled ten times a second, of the resident sizes of Rowmill and all that it starts.
Every output row is checked.
"""

import json
from functools import partial
from pathlib import Path

import harness
import pyarrow.parquet as pq
from instant_server import MODEL, InstantServer, instant_server

ITEMS, DISTINCT = 10, 10_000
PARTS = [
    {"name": "item", "explode": "items"},
    {"name": "answer", "prompt": "Review: {{ item }}"},
    {"name": "is_right", "compute": "answer = item"},
    {"filter": "is_right"},
]
JOBS = {"published as parts": PARTS, "collected again": [*PARTS, {"collect": "item"}]}


def items(row: int) -> list[str]:
    return [f"row-{(row * ITEMS + item) * 7919 % DISTINCT}" for item in range(ITEMS)]


def measure(
    source: Path, rows: int, steps: list[dict[str, str]], server: InstantServer, folder: Path
) -> harness.Sample:
    job = {"input": str(source), "output": "out.parquet", "url": server.url, "model": MODEL, "steps": steps}
    (folder / "job.yaml").write_text(json.dumps(job | {"metrics": {"rows": "count(*)"}}))
    peak, seconds = harness.run_with_peak_memory([harness.ROWMILL, "run", folder / "job.yaml"])
    batches = pq.ParquetFile(folder / "out.parquet").iter_batches(columns=["id", "answer"])
    published = (pair for batch in batches for pair in zip(*batch.to_pydict().values(), strict=True))
    if "collect" in steps[-1]:
        expected = ((row, items(row)) for row in range(rows))
    else:
        expected = ((row, item) for row in range(rows) for item in items(row))
    harness.check(all(a == b for a, b in zip(published, expected, strict=True)), "an answer is on the wrong row")
    return {"peak memory, MB": peak / 1e6, harness.WHOLE: seconds}


def main() -> None:
    parser = harness.arguments(__doc__, rounds=1)
    parser.add_argument("--rows", type=harness.positive, default=1_000_000)
    args = parser.parse_args()
    harness.print_setting(harness.versions("duckdb", "pyarrow"))
    with harness.workspace() as folder, instant_server() as server:
        rows = ({"id": row, "text": "some words " * 6, "items": items(row)} for row in range(args.rows))
        source = harness.write_lines(folder / "in.jsonl", rows)
        contenders = {name: partial(measure, source, args.rows, steps, server) for name, steps in JOBS.items()}
        results = harness.alternate(contenders, args.rounds)
    harness.print_table(f"{args.rows:,} rows, {ITEMS} items each", results, {})


if __name__ == "__main__":
    main()
