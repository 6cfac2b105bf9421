"""What the client costs: rows of about 200 bytes against a server that answers at once.

The peers are a bare aiohttp and uvloop loop that keeps nothing, which is about the most that one Python process can
do, and saturate, datatrove and Curator, which checkpoint. Each is one process with the same number of requests in
flight; peers/clients.py has their settings. benchmarks/install-peers installs them on first use.

Steady state is by the server's clock: requests a second, leaving out the first and the last tenth of them. Start-up
runs from the process's launch to its first request, and the end from its last request to its exit. Rowmill checks,
checkpoints and publishes. Without --no-prefect or PREFECT_API_URL, its times include its embedded Prefect server, on a
migrated database. The server must be asked once for each row, and each row must get its own answer.

    python benchmarks/overhead.py
    python benchmarks/overhead.py --peers bare    # installs nothing, and takes minutes
"""

import argparse
import os
import random
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import harness
import pyarrow.parquet as pq
from instant_server import MODEL, InstantServer, instant_server
from peers.clients import SAMPLING

PACKAGES = {"saturate": "saturate", "datatrove": "datatrove", "curator": "bespokelabs-curator"}
NAMES = {"bare": "bare aiohttp loop", "curator": "Curator"}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PEERS = Path(os.environ.get("ROWMILL_PEERS") or CACHE / "rowmill-peers")
ROW_TIME = "µs a row"
WORDS = ("plot", "acting", "slow", "moving", "score", "dull", "bright", "long", "story", "ending", "cast", "fine")


def reviews(count: int) -> Iterator[dict[str, str]]:
    chance = random.Random(0)
    for number in range(count):
        yield {"id": f"row-{number}", "text": f"{' '.join(chance.choices(WORDS, k=26))} row-{number}"}


def python_of(peer: str) -> str | Path:
    return PEERS / peer / "bin" / "python" if peer in PACKAGES else sys.executable


def answers_of(name: str, out: Path) -> list[tuple[str, str]]:
    if name == "datatrove":
        rows = (row for file in out.glob("*.jsonl") for row in harness.read_lines(file))
        return [(row["id"], *row["metadata"]["rollout_results"]) for row in rows]
    tables = (pq.read_table(file, columns=["id", "output"]) for file in out.glob("part-*.parquet"))
    return [(row["id"], row["output"]) for table in tables for row in table.to_pylist()]


def contend(
    name: str, server: InstantServer, source: Path, arguments: argparse.Namespace, folder: Path
) -> harness.Sample:
    rows, width = arguments.rows, arguments.concurrency
    if name == "Rowmill":
        job = {
            "input": source,
            "output": folder / "out" / "part-0.parquet",
            "url": server.url,
            "model": MODEL,
            "prompt": "Review: {{ text }}",
            "sampling": SAMPLING,
            "concurrency": width,
            "checks": harness.usual_checks("id"),
        }
        process = harness.rowmill(folder, job, prefect=arguments.prefect).process
    else:
        script = harness.HERE / "peers" / "clients.py"
        process = harness.run([python_of(name), script, name, source, folder, server.url, width], cwd=folder)
    traffic = server.traffic()
    harness.check(traffic.requests == rows, f"{name} sent {traffic.requests} requests for {rows} rows")
    if name != "bare":  # It keeps nothing, so it checks each answer as it arrives.
        found, wanted = answers_of(name, folder / "out"), [(f"row-{number}",) * 2 for number in range(rows)]
        right = found == wanted if name == "Rowmill" else sorted(found) == sorted(wanted)
        harness.check(right, f"{name}'s output is wrong")
    return {
        "steady state, rows/s": traffic.steady_rate,
        ROW_TIME: 1e6 / traffic.steady_rate,
        "start-up, s": traffic.first - process.began,
        "end, s": process.ended - traffic.last,
        harness.WHOLE: process.seconds,
    }


def main() -> None:
    parser, everyone = harness.arguments(__doc__), ["bare", *PACKAGES]
    parser.add_argument("--rows", type=harness.positive, default=200_000, help="default: %(default)s")
    parser.add_argument("--concurrency", type=harness.positive, default=256, help="default: %(default)s")
    parser.add_argument("--peers", nargs="*", choices=everyone, default=everyone, help="default: all")
    parser.add_argument("--slow-rounds", type=harness.positive, help="for all peers but bare; default: --rounds")
    harness.add_no_prefect(parser)
    arguments = parser.parse_args()
    if arguments.rows < 10:
        parser.error("--rows must be 10 or more")

    if slow := [peer for peer in arguments.peers if peer in PACKAGES]:
        harness.run([harness.HERE / "install-peers", *slow])
    versions = [harness.versions(PACKAGES[peer], python=python_of(peer)) for peer in slow]
    harness.print_setting(harness.versions("aiohttp", "uvloop"), *versions, prefect=arguments.prefect)
    with harness.workspace(arguments.prefect) as workspace, instant_server() as server:
        source = harness.write_lines(workspace / "reviews.jsonl", reviews(arguments.rows))
        contenders, rounds = {}, {}
        for name in ("Rowmill", *arguments.peers):
            label = NAMES.get(name, name)
            contenders[label] = partial(contend, name, server, source, arguments)
            rounds[label] = (name in slow and arguments.slow_rounds) or arguments.rounds
        results = harness.alternate(contenders, rounds)
    gains = dict(zip(harness.GAINS, (ROW_TIME, harness.WHOLE), strict=True))
    harness.print_table(f"{arguments.rows:,} rows, {arguments.concurrency} in flight.", results, gains)


if __name__ == "__main__":
    main()
