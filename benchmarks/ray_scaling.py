"""The same job on one replica and on four, on a local Ray cluster of two nodes. It takes about three minutes.

Input, output and store are on a real S3 server (SeaweedFS), and each node has a scratch folder of its own.
Each replica's engine is a stand-in for vLLM that holds a fixed number of requests for a fixed time. It waits instead of
computing, so the figures show how well Rowmill keeps replicas fed, and say nothing of a GPU or a network.

    python benchmarks/ray_scaling.py
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import slotted_vllm
from support.buckets import Bucket, s3_bucket
from support.loopback import SETTINGS
from support.processes import prefect_server
from support.ray_cluster import ray_cluster
from support.rows import reviews, write_rows


class Rates(NamedTuple):
    """Rows a second. The first two are by the engines' own clocks."""

    steady: float
    """From the last engine's first request until the first engine has run out."""
    asking: float
    """From the first request to the last answer."""
    whole: float
    """The flow from start to end, with the start of replicas and engines."""


def measure(folder: Path, address: str, bucket: Bucket, replicas: int, options: argparse.Namespace) -> Rates:
    from rowmill import Job
    from rowmill.flows import infer_dataset

    rows, diary = reviews(options.rows), folder / "diary"
    diary.mkdir(parents=True)
    place = f"{bucket.url}/{replicas}"
    bucket.fs.pipe_file(f"{place}/in.jsonl", write_rows(folder / "in.jsonl", rows).read_bytes())
    job = Job(
        input=f"{place}/in.jsonl",
        output=f"{place}/out.jsonl",
        storage_options=bucket.storage_options,
        prompt="{{ text }}",
        engine="vllm",
        model=slotted_vllm.model_folder(folder / "model"),
        engine_options={"diary": str(diary), "max_num_seqs": options.slots, "seconds": options.seconds},
        cluster={"address": address, "replicas": replicas},
    )
    began = time.monotonic()
    infer_dataset(job)
    whole = time.monotonic() - began

    engines = [[line["at"] for line in lines] for lines in slotted_vllm.diaries(diary).values() if lines]
    times = [at for engine in engines for at in engine]
    answers = [json.loads(line)["output"] for line in bucket.fs.cat_file(f"{place}/out.jsonl").splitlines()]
    if answers != [f"echo {row['text']}" for row in rows]:
        sys.exit("The output is wrong.")
    if len(times) != len(rows) or len(engines) != replicas:
        sys.exit(f"{len(engines)} of {replicas} engines were asked {len(times)} requests. Try more --rows.")
    # A full engine takes requests in waves, so the window is a whole number of them.
    start = max(map(min, engines)) + options.seconds / 2
    length = (min(map(max, engines)) - start) // options.seconds * options.seconds
    if length <= 0:
        sys.exit("The engines never all worked at once. Try more --rows.")
    steady = sum(start <= at < start + length for at in times) / length
    return Rates(steady, len(rows) / (max(times) + options.seconds - min(times)), len(rows) / whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=3840)
    parser.add_argument("--slots", type=int, default=16, help="requests that an engine runs at once")
    parser.add_argument("--seconds", type=float, default=0.5, help="the time that each takes")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        os.environ.update(SETTINGS, PREFECT_HOME=f"{temporary}/prefect", PREFECT_LOGGING_LEVEL="WARNING")
        running = os.environ.get("ROWMILL_TEST_PREFECT")
        (s3 := Path(temporary, "s3")).mkdir()
        with (
            nullcontext(running) if running else prefect_server(temporary) as api,
            s3_bucket(s3) as bucket,
            ray_cluster() as cluster,
        ):
            os.environ["PREFECT_API_URL"] = api
            one, four = (measure(Path(temporary, str(n)), cluster.address, bucket, n, options) for n in (1, 4))
            from prefect.events.worker import EventsWorker
            from prefect.logging.handlers import APILogWorker

            EventsWorker.drain_all(timeout=30)
            APILogWorker.drain_all(timeout=30)

    print(f"{options.rows:,} rows; an engine's capacity is {options.slots / options.seconds:g} rows/s.\n")
    print("| rows/s | 1 replica | 4 replicas | gain |\n|---|---|---|---|")
    for name, alone, together in zip(("steady state", "first request to last", "whole run"), one, four, strict=True):
        print(f"| {name} | {alone:.1f} | {together:.1f} | {together / alone:.2f}x |")


if __name__ == "__main__":
    main()
