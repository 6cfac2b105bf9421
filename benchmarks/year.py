"""A year of nightly runs on one store, each with 10 rows edited and 10 added: its files, and the time to plan.

The stages run in this process, without Prefect. Each figure is the median of the ten nights up to the one named.
"""

import random
import statistics
import tempfile
from pathlib import Path

import harness
from instant_server import MODEL, instant_server

import rowmill


def main() -> None:
    harness.print_setting()
    chance, rows, seconds, files = random.Random(0), [f"row-{number}" for number in range(2000)], [], []
    with tempfile.TemporaryDirectory() as folder, instant_server() as server:
        source = Path(folder, "in.jsonl")
        for night in range(1, 366):
            for edit, position in enumerate(chance.sample(range(len(rows)), 10)):
                rows[position] = f"row-{night}00{edit} edited"
            rows += [f"row-{night}00{number} added" for number in range(10)]
            harness.write_lines(source, ({"input": text} for text in rows))
            result = rowmill.run(
                input=source, output=Path(folder, "out.jsonl"), url=server.url, model=MODEL, progress=False
            )
            seconds.append(result.manifest["timings"]["plan"])
            files.append(sum(path.is_file() for path in Path(folder, ".rowmill").rglob("*")))
            if night in (10, 365):
                plan = 1000 * statistics.median(seconds[-10:])
                print(f"Night {night}: {len(rows):,} rows, {plan:.0f} ms to plan, at most {max(files)} files so far")


if __name__ == "__main__":
    main()
