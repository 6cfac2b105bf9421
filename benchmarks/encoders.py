"""`classify` and `embed` on SST-2 with the transformers engine, beside `pipeline` and sentence-transformers.

Every contender is a new process in each round, on the same device and in the same dtype. Each peer first tries the
--batch-sizes on a sample, untimed, and then runs at its fastest; Rowmill chooses its own. `pipeline` takes the texts in
file order, and again sorted by length, which it leaves to its caller. All ask a repeated text once.

Steady state runs from the model being loaded until the last answer is in hand: returned by the peer, stored by Rowmill.
Start-up and end is the rest of the process. For Rowmill that includes reading, checking, planning, merging, publishing
and an expectation on each side; without --no-prefect or PREFECT_API_URL, also its embedded Prefect server on a migrated
database. In every run, 99% of the labels must equal the first run's, and every vector must have a cosine of 0.999 with
the first run's.

    python benchmarks/encoders.py sst2-dev.tsv

The file is tab-separated, with a header and a column `sentence`.
"""

import argparse
import csv
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pyarrow.parquet as pq

MODELS = {
    "classify": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
}
# Whether each makes its batches in order of length.
PEERS = {"classify": {"`pipeline`": False, "`pipeline`, sorted": True}, "embed": {"sentence-transformers": True}}


class Comparison:
    def __init__(self, mode: str, arguments: argparse.Namespace, workspace: Path, texts: list[str]) -> None:
        self._mode, self._model, self._rows = mode, getattr(arguments, f"{mode}_model"), len(texts)
        self._arguments, self._workspace = arguments, workspace
        self._options = {"device": arguments.device, "dtype": arguments.dtype}
        self._texts = [{"id": number, "text": text} for number, text in enumerate(texts)]
        self._input = harness.write_lines(workspace / "texts.jsonl", self._texts)
        self._first: Any = None
        self._agreement = 1.0

    def run(self) -> None:
        contenders: dict[str, harness.Contender] = {"Rowmill": partial(self._rowmill, harness.usual_checks("id"))}
        if self._arguments.also_unchecked:
            contenders["Rowmill, no expectations"] = partial(self._rowmill, {})
        for name, by_length in PEERS[self._mode].items():
            if self._arguments.sorted_only and not by_length:
                continue
            size = self._fastest_batch_size(name, by_length)
            contenders[f"{name}, batches of {size}"] = partial(self._peer, by_length, size)
        results = harness.alternate(contenders, self._arguments.rounds)
        agreement = "share of equal labels" if self._mode == "classify" else "cosine between runs"
        title = f"{self._mode}: {self._rows:,} texts, {self._model}, {self._arguments.dtype}, {self._arguments.device}."
        harness.print_table(f"{title} Lowest {agreement}: {self._agreement:.5f}.", results, harness.GAINS)

    def _fastest_batch_size(self, name: str, by_length: bool) -> int:
        sizes = self._arguments.batch_sizes
        if len(sizes) == 1:
            return sizes[0]
        # Neighbours in the peer's own order, so that the sample needs as much padding as the file does.
        rows = sorted(self._texts, key=lambda row: len(row["text"])) if by_length else self._texts
        start = max(0, len(rows) // 2 - max(sizes))
        sample = harness.write_lines(self._workspace / "sample.jsonl", rows[start : start + 2 * max(sizes)])
        seconds = json.loads(self._run_peer(sample, self._workspace, by_length, sizes).stdout)
        tried = ", ".join(f"{size}: {took:.2f} s" for size, took in zip(sizes, seconds, strict=True))
        print(f"Batch sizes of {name} on a sample: {tried}", flush=True)
        return sizes[seconds.index(min(seconds))]

    def _run_peer(self, source: Path, folder: Path, by_length: bool, sizes: list[int]) -> harness.Finished:
        settings = {"mode": self._mode, "model": self._model, "by_length": by_length, "batch_sizes": sizes}
        settings |= {"input": str(source), "output": str(folder / "out.npy"), **self._options}
        return harness.run([sys.executable, harness.HERE / "peers" / "libraries.py", json.dumps(settings)])

    def _peer(self, by_length: bool, size: int, folder: Path) -> harness.Sample:
        process = self._run_peer(self._input, folder, by_length, [size])
        self._check(np.load(folder / "out.npy"))
        return harness.timed(json.loads(process.stdout)[0], process.seconds, self._rows, "rows")

    def _rowmill(self, checks: dict[str, Any], folder: Path) -> harness.Sample:
        job = {
            "input": self._input,
            "output": folder / "out.parquet",
            "input_column": "text",
            "mode": self._mode,
            "truncate": True,
            "model": self._model,
            "engine": "transformers",
            "engine_options": self._options,
            "checks": checks,
        }
        run = harness.rowmill(folder, job, prefect=self._arguments.prefect)
        self._check(np.array(pq.read_table(folder / "out.parquet")["output"].to_pylist()))
        return harness.timed(run.steady, run.process.seconds, self._rows, "rows")

    def _check(self, answers: Any) -> None:
        harness.check(len(answers) == self._rows, f"{len(answers)} answers for {self._rows} texts")
        if self._mode == "embed":
            answers = answers.astype(float)
            answers /= np.linalg.norm(answers, axis=1, keepdims=True)
        self._first = answers if self._first is None else self._first
        if self._mode == "embed":
            agreement, least = (answers * self._first).sum(axis=1).min(), 0.999
        else:
            agreement, least = (answers == self._first).mean(), 0.99
        harness.check(agreement >= least, f"the answers agree with the first run's only to {agreement:.5f}")
        self._agreement = min(self._agreement, agreement)


def main() -> None:
    parser, gpu = harness.arguments(__doc__), bool(harness.gpus())
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=harness.positive, help="default: all")
    parser.add_argument("--modes", nargs="+", choices=list(MODELS), default=list(MODELS))
    for mode, model in MODELS.items():
        parser.add_argument(f"--{mode}-model", default=model, help="default: %(default)s")
    parser.add_argument("--device", default="cuda" if gpu else "cpu", help="default: %(default)s")
    parser.add_argument("--dtype", default="float16" if gpu else "float32", help="default: %(default)s")
    sizes = [32, 64, 128, 256, 512] if gpu else [4, 8, 16, 32, 64]
    parser.add_argument("--batch-sizes", nargs="+", type=harness.positive, default=sizes, help="default: %(default)s")
    parser.add_argument("--sorted-only", action="store_true", help="leave out `pipeline` in file order")
    parser.add_argument("--also-unchecked", action="store_true", help="add a row for Rowmill with no expectations")
    harness.add_no_prefect(parser)
    arguments = parser.parse_args()

    with arguments.file.open(newline="", encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        texts = list(dict.fromkeys(row["sentence"] for row in rows))[: arguments.rows]
    harness.print_setting(harness.versions("torch", "transformers", "sentence-transformers"), prefect=arguments.prefect)
    with harness.workspace(arguments.prefect) as workspace:
        for mode in arguments.modes:
            Comparison(mode, arguments, workspace, texts).run()


if __name__ == "__main__":
    main()
