"""A cascade beside the same job without it, on AG News with the transformers engine.

Each contender is a new `rowmill run` with a new store, timed from its start to its exit. So a cascade's time holds the
embedding of every row, its samples, both models' loading and Prefect. Agreement is with the labels of the job without
a cascade, over all rows. Accuracy is against the file's own labels, which no model sees.

The share spared depends on which rows fall into the samples, and those are picked by the requests' keys. So that each
round is another draw, those after the first lower `max_model_len` a little: it is in the key, and no prompt reaches it.

    python benchmarks/cascade.py ag-news-test.csv

The file has a header, and the columns `label` and `text`.
"""

import argparse
from collections import Counter
from functools import partial
from pathlib import Path

import harness
import pandas as pd

LABELS = ["World", "Sports", "Business", "Science"]
PROMPT = "{{ text }}\n\nWhich topic is this article about?\nOPTIONS:\n" + "\n".join(f"- {label}" for label in LABELS)
CONTEXT = 512
CHECKS = {
    "input": [{"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "text"}}],
    "output": [{"type": "expect_column_values_to_be_in_set", "kwargs": {"column": "output", "value_set": LABELS}}],
}


class Comparison:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._alone: pd.Series | None = None
        self._draws: Counter[float | None] = Counter()

    def run(self, agreement: float | None, folder: Path) -> harness.Sample:
        arguments = self._arguments
        options = {"device": arguments.device, "dtype": arguments.dtype}
        draw = self._draws[agreement]
        self._draws[agreement] += 1
        job = {
            "input": arguments.file.resolve(),
            "output": folder / "out.parquet",
            "prompt": PROMPT,
            "choices": LABELS,
            "model": arguments.model,
            "engine": "transformers",
            "engine_options": options | ({"max_model_len": CONTEXT - draw} if draw else {}),
            "checks": CHECKS,
        }
        if agreement:
            cheap = {"model": arguments.embed_model, "mode": "embed", "engine_options": options}
            job["cascade"] = cheap | {"agreement": agreement}
        run = harness.rowmill(folder, job)
        rows = pd.read_parquet(folder / "out.parquet")
        if self._alone is None:
            self._alone = rows["output"]
        return {
            harness.WHOLE: run.process.seconds,
            "rows spared, %": 100 * run.manifest["rows"].get("spared", 0) / len(rows),
            "agreement, %": 100 * (rows["output"] == self._alone).mean(),
            "accuracy, %": 100 * (rows["output"] == rows["label"]).mean(),
        }


def main() -> None:
    parser, gpu = harness.arguments(__doc__), bool(harness.gpus())
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="google/flan-t5-base", help="default: %(default)s")
    parser.add_argument("--embed-model", default="sentence-transformers/all-MiniLM-L6-v2", help="default: %(default)s")
    parser.add_argument("--agreements", nargs="+", type=float, default=[0.95, 0.9], help="default: %(default)s")
    parser.add_argument("--slow-rounds", type=harness.positive, help="of the job without a cascade; default: --rounds")
    parser.add_argument("--device", default="cuda" if gpu else "cpu", help="default: %(default)s")
    parser.add_argument("--dtype", default="bfloat16" if gpu else "float32", help="default: %(default)s")
    arguments = parser.parse_args()

    harness.print_setting(harness.versions("torch", "transformers", "scikit-learn"))
    comparison = Comparison(arguments)
    contenders = {"no cascade": partial(comparison.run, None)}
    contenders |= {f"cascade at {one:.1%}": partial(comparison.run, one) for one in arguments.agreements}
    rounds = dict.fromkeys(contenders, arguments.rounds) | {"no cascade": arguments.slow_rounds or arguments.rounds}
    with harness.workspace():
        results = harness.alternate(contenders, rounds)
    alone = harness.median(results["no cascade"], harness.WHOLE)
    for samples in results.values():
        for sample in samples:
            sample["gain, x"] = alone / sample[harness.WHOLE]
    title = f"{arguments.model} and {arguments.embed_model}, {arguments.dtype}, {arguments.device}."
    harness.print_table(title, results)


if __name__ == "__main__":
    main()
