"""What the benchmarks share: alternating rounds, medians with their spread, the `rowmill` command and the table.

Importing this keeps every library on this machine, so import it before any of them.
"""

import argparse
import json
import os
import platform
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from support.loopback import SETTINGS  # noqa: E402

os.environ.update(SETTINGS)

ROWMILL = Path(sys.executable).with_name("rowmill")

Sample = dict[str, float]
"""One contender's figures in one round, by the table's headings."""
Contender = Callable[[Path], Sample]
"""Runs once in an empty folder, and checks its output."""


def arguments(description: str | None, rounds: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=positive, default=rounds, help="default: %(default)s")
    return parser


def add_no_prefect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-prefect", dest="prefect", action="store_false", help="run Rowmill with --no-prefect")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def check(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(f"Check failed: {fault}")


def read_lines(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


def write_lines(path: Path, rows: Iterable[Any]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


@contextmanager
def workspace(prefect: bool = True) -> Iterator[Path]:
    """A temporary folder. Unless PREFECT_API_URL is set, the embedded Prefect server gets a migrated database in it."""
    with tempfile.TemporaryDirectory(prefix="rowmill-benchmark-") as temporary:
        os.environ["PREFECT_HOME"] = f"{temporary}/prefect"
        if prefect and not os.environ.get("PREFECT_API_URL"):
            run([sys.executable, "-m", "prefect", "server", "database", "upgrade", "--yes"])
        yield Path(temporary)


class Finished(NamedTuple):
    stdout: str
    began: float
    """By time.monotonic(), which all of a machine's processes share."""
    ended: float
    said: list[tuple[float, str]]
    """The lines of its standard error, each with its time.time()."""

    @property
    def seconds(self) -> float:
        return self.ended - self.began


def run(command: Sequence[Any], env: Mapping[str, str] | None = None, cwd: Path | None = None) -> Finished:
    """Times a whole process. One that fails ends the benchmark."""
    words = list(map(str, command))
    env, began = {**os.environ, **(env or {})}, time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as out:
        with subprocess.Popen(words, stdout=out, stderr=subprocess.PIPE, env=env, cwd=cwd) as process:
            said = [(time.time(), line.decode(errors="replace")) for line in process.stderr or ()]
        ended = time.monotonic()
        out.seek(0)
        if process.returncode:
            errors = "".join(line for _, line in said)
            sys.exit(f"{out.read()[-2000:]}{errors[-4000:]}\n{' '.join(words)} ended with code {process.returncode}.")
        return Finished(out.read(), began, ended, said)


def run_with_peak_memory(command: Sequence[Any]) -> tuple[int, float]:
    """The highest sum of the resident sizes of a process and all that it starts, in bytes, and its seconds."""
    import psutil

    began, peak = time.monotonic(), 0
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(recursive=True))))
            time.sleep(0.1)
    check(process.returncode == 0, f"rowmill ended with code {process.returncode}")
    return peak, time.monotonic() - began


class RowmillRun(NamedTuple):
    process: Finished
    manifest: dict[str, Any]

    @property
    def steady(self) -> float:
        """Seconds from a model that Rowmill loads being ready until its last checkpoint, by the store's time stamp.

        The manifest's `infer` would also hold the engine's shutdown, which is not in the peers' steady state. So would
        the times of the store's files, which are compacted after the run.
        """
        import pyarrow.parquet as pq

        ready = [at for at, line in self.process.said if line.startswith("The model is ready")]
        check(len(ready) == 1, "Rowmill did not say once that the model is ready")
        files = Path(self.manifest["store"]["path"]).glob("answers/*/*.parquet")
        return max(max(pq.read_table(file, columns=["written"])[0].to_pylist()) for file in files) / 1e6 - ready[0]


def rowmill(
    folder: Path, job: Mapping[str, Any], env: Mapping[str, str] | None = None, *, prefect: bool = True
) -> RowmillRun:
    """Runs the real command on a job file in the folder. A new folder means a new store."""
    (folder / "job.yaml").write_text(json.dumps(job, default=str))
    process = run([ROWMILL, "run", folder / "job.yaml", "--json", *([] if prefect else ["--no-prefect"])], env)
    manifest = json.loads(process.stdout)
    check(not manifest["rows"]["failed"], f"Rowmill failed {manifest['rows']['failed']} rows")
    return RowmillRun(process, manifest)


def usual_checks(unique_column: str) -> dict[str, Any]:
    """A job's `checks`: one over the whole input and one on each answer, so Great Expectations runs on both sides."""
    return {
        "input": [{"type": "expect_column_values_to_be_unique", "kwargs": {"column": unique_column}}],
        "output": [{"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "output"}}],
    }


def alternate(contenders: Mapping[str, Contender], rounds: int | Mapping[str, int]) -> dict[str, list[Sample]]:
    """Runs each in turn, in reverse order every other round so that drift favours none, and prints each result."""
    counts = dict.fromkeys(contenders, rounds) if isinstance(rounds, int) else rounds
    results: dict[str, list[Sample]] = {name: [] for name in contenders}
    for turn in range(max(counts.values())):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            if turn < counts[name]:
                with tempfile.TemporaryDirectory(prefix="rowmill-round-") as folder:
                    sample = contenders[name](Path(folder))
                results[name].append(sample)
                figures = "; ".join(f"{heading}: {number(value)}" for heading, value in sample.items())
                print(f"Round {turn + 1}, {name}: {figures}", flush=True)
    return results


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def spread(values: Sequence[float]) -> str:
    """The median, then the lowest and the highest."""
    median = number(statistics.median(values))
    return f"{median} ({number(min(values))} to {number(max(values))})" if len(values) > 1 else median


def median(samples: Sequence[Sample], heading: str) -> float:
    return statistics.median(sample[heading] for sample in samples)


def print_table(title: str, results: Mapping[str, Sequence[Sample]], gains: Mapping[str, str] | None = None) -> None:
    """`gains` adds columns, by heading: a row's median of that figure over the first row's. Use it for times."""
    gains, first = gains or {}, next(iter(results.values()))
    headings = list(dict.fromkeys(heading for samples in results.values() for heading in samples[0]))
    print(f"\n{title}\n\n| | rounds | {' | '.join([*headings, *gains])} |")
    print("|---" * (2 + len(headings) + len(gains)) + "|")
    for name, samples in results.items():
        cells = [spread([sample[h] for sample in samples]) if h in samples[0] else "" for h in headings]
        cells += ["" if samples is first else f"{median(samples, h) / median(first, h):.2f}x" for h in gains.values()]
        print(f"| {name} | {len(samples)} | {' | '.join(cells)} |")
    print(flush=True)


STEADY, REST, WHOLE = "steady state, s", "start-up and end, s", "whole process, s"
GAINS = {"Rowmill's gain, steady": STEADY, "Rowmill's gain, whole": WHOLE}


def timed(steady: float, whole: float, amount: int, unit: str) -> Sample:
    check(0 < steady < whole, f"a steady state of {steady} s does not lie within a process of {whole} s")
    return {f"{unit}/s": amount / steady, STEADY: steady, REST: whole - steady, WHOLE: whole}


def gpus() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader"]
    if not shutil.which(command[0]) or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return []
    found = subprocess.run(command, capture_output=True, text=True)
    return [] if found.returncode else found.stdout.splitlines()


def versions(*packages: str, python: str | Path = sys.executable) -> str:
    script = "import sys, importlib.metadata as m; print(', '.join(f'{p} {m.version(p)}' for p in sys.argv[1:]))"
    return run([python, "-c", script, *packages]).stdout.strip()


def print_setting(*more_versions: str, prefect: bool = True) -> None:
    """The hardware, the versions and the command. Print it first, so that an interrupted run has it too."""
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    cpu = names[0].partition(":")[2].strip() if names else platform.machine()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    server = "a running Prefect server" if os.environ.get("PREFECT_API_URL") else "its embedded Prefect server"
    print(
        f"`python {shlex.join(sys.argv)}`\n\n"
        f"{cpu}, {cores} cores, {memory:.0f} GiB, {'; '.join(gpus()) or 'no GPU'}; "
        f"load {os.getloadavg()[0]:.1f} at the start.\n"
        f"Python {platform.python_version()}, {', '.join([versions('rowmill', 'prefect'), *more_versions])}.\n"
        f"Rowmill runs with {server if prefect else '`--no-prefect`'}. Figures are medians (lowest to highest).\n",
        flush=True,
    )
