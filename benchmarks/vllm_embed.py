"""`embed` on real vLLM, beside one `LLM.embed()` over all texts, which has no HTTP, checkpoint or check.

Both cut a text to the model's context, and ask a repeated text once. In every run, each row's vector must have a cosine
of 0.999 with the first run's, and the same number of tokens.

    python benchmarks/vllm_embed.py ag-news-test.csv

The file is comma-separated, with a header and a column `text`.
"""

import csv
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pyarrow.parquet as pq
import vllm_bench


class Vectors:
    """Compares each run's with the first run's."""

    def __init__(self) -> None:
        self._first: Any = None
        self.tokens: list[int] = []
        self.lowest_cosine = 1.0

    def add(self, vectors: Any, tokens: list[int]) -> None:
        vectors = np.array(vectors, float)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        if self._first is None:
            self._first, self.tokens = vectors, tokens
        harness.check(tokens == self.tokens, "the token counts differ from the first run's")
        self.lowest_cosine = min(self.lowest_cosine, (vectors * self._first).sum(axis=1).min())
        harness.check(self.lowest_cosine >= 0.999, f"a vector has a cosine of only {self.lowest_cosine:.5f}")


def main() -> None:
    parser = vllm_bench.arguments(__doc__, width=256, model="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=harness.positive, help="default: all")
    arguments = parser.parse_args()
    with arguments.file.open(newline="", encoding="utf-8") as file:
        texts = list(dict.fromkeys(row["text"] for row in csv.DictReader(file)))[: arguments.rows]

    options = {"runner": "pooling", "max_model_len": None, "enable_prefix_caching": None}
    with harness.workspace(arguments.prefect) as workspace, vllm_bench.Engines(arguments, **options) as engines:
        engines.print_setting()
        rows = ({"id": number, "text": text} for number, text in enumerate(texts))
        source, vectors = harness.write_lines(workspace / "texts.jsonl", rows), Vectors()

        def ours(folder: Path) -> harness.Sample:
            job = {"input": source, "output": folder / "out.parquet", "input_column": "text", "mode": "embed"}
            seconds = engines.rowmill(folder, job | {"truncate": True, "checks": harness.usual_checks("id")})
            output = pq.read_table(folder / "out.parquet")
            vectors.add(output["output"].to_pylist(), output["output_prompt_tokens"].to_pylist())
            return harness.timed(*seconds, len(texts), "rows")

        def theirs(folder: Path) -> harness.Sample:
            seconds = engines.peer("embed", input=source, output=folder / "out.npz")
            with np.load(folder / "out.npz") as output:
                vectors.add(output["vectors"], output["tokens"].tolist())
            return harness.timed(*seconds, len(texts), "rows")

        results = harness.alternate({"Rowmill": ours, "one `LLM.embed()`": theirs}, arguments.rounds)
        title = f"{len(texts):,} texts of {sum(vectors.tokens):,} tokens. {engines.describe()}"
        harness.print_table(f"{title} Lowest cosine: {vectors.lowest_cosine:.5f}.", results, harness.GAINS)


if __name__ == "__main__":
    main()
