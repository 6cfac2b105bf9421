"""`choices` beside an `output_schema` enum of the same labels, on real vLLM and AG News.

Both are Rowmill, with the same prompt and engine. The enum has the model write its label as a JSON string, token by
token and under a grammar. `choices` reads every label's probability off one pass. Accuracy is against the file's own
labels.

    python benchmarks/choices.py ag-news-test.csv --keep-engines

The file has a header, and the columns `label` and `text`.
"""

from functools import partial
from pathlib import Path
from typing import Any

import harness
import pandas as pd
import vllm_bench
from cascade import CHECKS, LABELS, PROMPT

CONTENDERS = {
    "`choices`": {"choices": LABELS},
    "an `output_schema` enum": {"output_schema": {"type": "string", "enum": LABELS}, "sampling": {"max_tokens": 16}},
}


def label(engines: vllm_bench.Engines, source: Path, fields: dict[str, Any], folder: Path) -> harness.Sample:
    job = {"input": source, "output": folder / "out.parquet", "prompt": PROMPT, "checks": CHECKS}
    seconds = engines.rowmill(folder, job | fields)
    rows = pd.read_parquet(folder / "out.parquet")
    return harness.timed(*seconds, len(rows), "rows") | {
        "output tokens a row": rows["output_completion_tokens"].mean(),
        "accuracy, %": 100 * (rows["output"] == rows["label"]).mean(),
    }


def main() -> None:
    parser = vllm_bench.arguments(__doc__, width=32)
    parser.add_argument("file", type=Path)
    rows = 7600 if harness.gpus() else 256
    parser.add_argument("--rows", type=harness.positive, default=rows, help="a seeded sample; default: %(default)s")
    arguments = parser.parse_args()

    with (
        harness.workspace(arguments.prefect) as workspace,
        vllm_bench.Engines(arguments, max_model_len=1024) as engines,
    ):
        engines.print_setting()
        source = workspace / "news.parquet"
        pd.read_csv(arguments.file).sample(arguments.rows, random_state=0).to_parquet(source, index=False)
        contenders = {name: partial(label, engines, source, fields) for name, fields in CONTENDERS.items()}
        results = harness.alternate(contenders, arguments.rounds)
        harness.print_table(f"{arguments.rows:,} rows. {engines.describe()}", results, harness.GAINS)


if __name__ == "__main__":
    main()
