"""What it costs to find that there is nothing to do: a small unchanged job beside an empty Prefect flow, and `--help`.

All are whole processes. The job has 1,000 stored rows. It runs as a flow, without and with expectations, then with
--no-prefect, then from Python as far as a DataFrame, which must not import Prefect, Great Expectations or torch.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import harness
from instant_server import MODEL, instant_server

EMPTY_FLOW = "from prefect import flow\n\n\n@flow\ndef nothing():\n    pass\n\n\nnothing()\n"
FROM_PYTHON = """
import sys

import rowmill

result = rowmill.run(sys.argv[1])
frame = result.to_pandas()
assert result.manifest["rows"]["reused"] == 1000 and list(frame["output"]) == list(frame["input"])
assert not {"prefect", "great_expectations", "torch"} & sys.modules.keys()
"""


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
        (folder / "plain.yaml").write_text(json.dumps(job, default=str))
        contenders = {
            "an empty Prefect flow": partial(process, [sys.executable, folder / "empty.py"]),
            "the job again": partial(again, folder, job),
            "the job again, with expectations": partial(again, folder, job | {"checks": harness.usual_checks("id")}),
            "with `--no-prefect`": partial(process, [harness.ROWMILL, "run", folder / "plain.yaml", "--no-prefect"]),
            "`rowmill.run`, to a DataFrame": partial(
                process, [sys.executable, "-c", FROM_PYTHON, folder / "plain.yaml"]
            ),
            "`rowmill --help`": partial(process, [harness.ROWMILL, "--help"]),
        }
        results = harness.alternate(contenders, args.rounds)
    harness.print_table("Nothing to do", results, {"against the empty flow": harness.WHOLE})


if __name__ == "__main__":
    main()
