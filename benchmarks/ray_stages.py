"""What the driver spends as the rows grow, with the stages on a Ray cluster and without one.

The cluster is two local nodes with scratch folders of their own. The input, the store and the output are on SeaweedFS.
The input is eight JSON Lines files whose texts repeat, so that the 10,000 distinct requests take little of the time.
The driver is the real command with `--no-prefect`; its CPU time and its scratch folder are sampled ten times a second.
The nodes share the driver's cores, so the whole time says nothing of a real cluster. Every output row is checked.
"""

import json
import os
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import harness
import psutil
import pyarrow.parquet as pq
from instant_server import MODEL, instant_server

from support.buckets import Bucket, s3_bucket
from support.ray_cluster import ray_cluster

FILES, DISTINCT = 8, 10_000


def text(row: int) -> str:
    return f"row-{row * 7919 % DISTINCT}"


def write_input(bucket: Bucket, rows: int) -> str:
    for part in range(FILES):
        ids = range(part * rows // FILES, (part + 1) * rows // FILES)
        lines = (json.dumps({"id": row, "text": text(row), "more": "some words " * 14}) for row in ids)
        bucket.fs.pipe_file(f"{bucket.url}/{rows}/{part}.jsonl", "\n".join(lines).encode())
    return f"{bucket.url}/{rows}/"


def measure(bucket: Bucket, fields: dict[str, Any], rows: int, folder: Path) -> harness.Sample:
    output, scratch = f"{bucket.url}/{folder.name}/out.parquet", folder / "scratch"
    scratch.mkdir()
    (folder / "job.yaml").write_text(json.dumps(fields | {"output": output}))
    command = [harness.ROWMILL, "run", folder / "job.yaml", "--no-prefect"]
    began, seconds, most_bytes = time.monotonic(), 0.0, 0
    with psutil.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | {"TMPDIR": str(scratch)}) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error, FileNotFoundError):
                seconds = sum(driver.cpu_times()[:2])
                most_bytes = max(most_bytes, sum(file.stat().st_size for file in scratch.rglob("*") if file.is_file()))
            time.sleep(0.1)
    whole = time.monotonic() - began
    harness.check(driver.returncode == 0, f"rowmill ended with code {driver.returncode}")
    with bucket.fs.open(output) as file:
        answers = pq.read_table(file, columns=["output"])["output"].to_pylist()
    harness.check(answers == list(map(text, range(rows))), "an answer is on the wrong row")
    return {"driver's CPU, s": seconds, "driver's scratch, MB": most_bytes / 1e6, harness.WHOLE: whole}


def main() -> None:
    parser = harness.arguments(__doc__, rounds=1)
    parser.add_argument("--rows", type=harness.positive, nargs="+", default=[200_000, 2_000_000])
    args = parser.parse_args()
    harness.print_setting(harness.versions("ray"), prefect=False)
    with (
        harness.workspace(prefect=False) as folder,
        instant_server() as server,
        s3_bucket(folder) as bucket,
        ray_cluster() as cluster,
    ):
        job = {"url": server.url, "model": MODEL, "prompt": "Review: {{ text }}"}
        job |= {"storage_options": bucket.storage_options, "checks": harness.usual_checks("id")}
        contenders = {}
        for rows in args.rows:
            alone = job | {"input": write_input(bucket, rows)}
            on_ray = alone | {"cluster": {"address": cluster.address}}
            contenders[f"{rows:,} rows, on Ray"] = partial(measure, bucket, on_ray, rows)
            contenders[f"{rows:,} rows, no cluster"] = partial(measure, bucket, alone, rows)
        results = harness.alternate(contenders, args.rounds)
    harness.print_table("The driver", results)


if __name__ == "__main__":
    main()
