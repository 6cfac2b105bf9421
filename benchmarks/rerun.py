"""What it costs to find that there is nothing to do: a small unchanged job beside an empty Prefect flow, and `--help`.

All are whole processes. The job has 1,000 stored rows, and runs once without and once with expectations.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import harness
from instant_server import MODEL, instant_server

EMPTY_FLOW = "from prefect import flow\n\n\n@flow\ndef nothing():\n    pass\n\n\nnothing()\n"


def again(home: Path, job: dict[str, Any], _: Path) -> harness.Sample:
    run = harness.rowmill(home, job)
    harness.check(run.manifest["chunks"] == {"total": 1, "cached": 1}, "the chunk was not Cached")
    return {harness.WHOLE: run.process.seconds}


def process(command: list[Any], _: Path) -> harness.Sample:
    return {harness.WHOLE: harness.run(command, {"PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180"}).seconds}


def main() -> None:
    args = harness.arguments(__doc__).parse_args()
    harness.print_setting()
    with harness.workspace() as folder, instant_server() as server:
        source = harness.write_lines(folder / "in.jsonl", ({"id": row, "input": f"row-{row}"} for row in range(1000)))
        job = {"input": source, "url": server.url, "model": MODEL}
        harness.rowmill(folder, job)
        (folder / "empty.py").write_text(EMPTY_FLOW)
        contenders = {
            "an empty Prefect flow": partial(process, [sys.executable, folder / "empty.py"]),
            "the job again": partial(again, folder, job),
            "the job again, with expectations": partial(again, folder, job | {"checks": harness.usual_checks("id")}),
            "`rowmill --help`": partial(process, [harness.ROWMILL, "--help"]),
        }
        results = harness.alternate(contenders, args.rounds)
    harness.print_table("Nothing to do", results, {"against the empty flow": harness.WHOLE})


if __name__ == "__main__":
    main()
