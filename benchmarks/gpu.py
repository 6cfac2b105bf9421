"""`classify`, `embed` and `generate` on a GPU with the transformers engine, beside the libraries' own batching.

The models have real shapes and seeded weights, and the texts are seeded too, so this needs no network, Prefect or vLLM.
All contenders share one process, a device and a dtype, and hold their models from round to round. Each runs once
untimed. A peer first tries several batch sizes on a sample, and the fastest also with cuDNN's attention, and then runs
at its best. Rowmill runs as it is.

A peer's time is one call, from texts in a list to answers in memory. Rowmill's whole call is `rowmill.run` from a JSON
Lines file to a Parquet file, with a new store and checkpoints but no expectations. Its steady state is the manifest's
`infer`: tokenising, the model and storing every answer. No figure holds imports or loading a model.

Every run's answers are checked against Rowmill's first, and the table's title has the lowest agreement.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu --tiny    # only to try the script
"""

import argparse
import math
import os
import platform
import random
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import pyarrow as pa
import seeded_models
import torch
import transformers

import rowmill

STEADY, WHOLE = harness.STEADY, "whole call, s"
PROMPT_TOKENS, ANSWER_TOKENS = 128, 64

Peer = Callable[[list[str], int], Any]
"""From texts and a batch size to their answers, in order."""


class Load(NamedTuple):
    mode: str
    shape: str
    rows: int
    median_tokens: int
    """Of a text. For `generate` all are this long; otherwise the lengths are log-normal, from 4 to 510."""


class Setting(NamedTuple):
    """How a peer runs."""

    batch_size: int
    cudnn: bool = False
    """Whether torch may use cuDNN's attention, which is slow the first time that it meets a shape."""

    def __str__(self) -> str:
        return f"batches of {self.batch_size}{', cuDNN' if self.cudnn else ''}"


LOADS = {
    "classify-short": Load("classify", "BERT-base", 20_000, 24),
    "classify-long": Load("classify", "BERT-base", 5000, 200),
    "embed-short": Load("embed", "MiniLM-L6", 20_000, 24),
    "embed-long": Load("embed", "MiniLM-L6", 5000, 200),
    "generate": Load("generate", "Llama-3.2-1B", 2048, PROMPT_TOKENS),
}


def sorted_pipeline(model: Path, device: str, dtype: str) -> Peer:
    classify = transformers.pipeline("text-classification", str(model), device=device, dtype=dtype)

    def answers(texts: list[str], batch_size: int) -> Any:
        # By characters, which costs the peer no second tokenising.
        order = np.argsort([-len(text) for text in texts])
        found = classify([texts[row] for row in order], batch_size=batch_size, function_to_apply="none", top_k=None)
        logits = [[each["score"] for each in sorted(row, key=lambda each: each["label"])] for row in found]
        return np.array(logits)[np.argsort(order)]

    return answers


def sorted_loop(model: Path, device: str, dtype: str) -> Peer:
    """What a careful caller would write instead of `pipeline`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(model, dtype=dtype).to(device)

    @torch.inference_mode()
    def answers(texts: list[str], batch_size: int) -> Any:
        order, logits = np.argsort([-len(text) for text in texts]), []
        for start in range(0, len(texts), batch_size):
            batch = tokenizer([texts[row] for row in order[start : start + batch_size]], padding=True)
            inputs = {name: torch.from_numpy(np.array(values)).to(device) for name, values in batch.items()}
            logits.append(network(**inputs).logits)
        return torch.cat(logits).float().cpu().numpy()[np.argsort(order)]

    return answers


def sentence_transformers(model: Path, device: str, dtype: str) -> Peer:
    from sentence_transformers import SentenceTransformer

    embed = SentenceTransformer(str(model), device=device, model_kwargs={"dtype": dtype}, local_files_only=True)

    def answers(texts: list[str], batch_size: int) -> Any:
        # As a tensor, so that it does not wait for the device after each batch.
        return embed.encode(texts, batch_size=batch_size, convert_to_tensor=True).float().cpu().numpy()

    return answers


def batched_generate(model: Path, device: str, dtype: str) -> Peer:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    network.generation_config.eos_token_id = None

    def answers(texts: list[str], batch_size: int) -> Any:
        found = []
        for start in range(0, len(texts), batch_size):
            inputs = tokenizer(texts[start : start + batch_size], padding=True, return_tensors="pt").to(device)
            tokens = network.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
            found += tokenizer.batch_decode(tokens[:, PROMPT_TOKENS:], skip_special_tokens=True)
        return found

    return answers


PEERS = {
    "classify": {"`pipeline`, sorted": sorted_pipeline, "a plain loop, sorted": sorted_loop},
    "embed": {"sentence-transformers": sentence_transformers},
    "generate": {"`generate`": batched_generate},
}
FIELDS: dict[str, dict[str, Any]] = {
    "classify": {"mode": "classify"},
    "embed": {"mode": "embed"},
    "generate": {"sampling": {"max_tokens": ANSWER_TOKENS, "ignore_eos": True}},
}


class Comparison:
    def __init__(self, load: Load, arguments: argparse.Namespace, workspace: Path) -> None:
        self._load, self._arguments = load, arguments
        self._options = {"device": arguments.device, "dtype": "bfloat16" if load.mode == "generate" else "float16"}
        self._model = self._save_model(workspace / f"{load.mode}-{load.shape}")
        self._lengths = _lengths(load)
        self._texts = seeded_models.texts(self._lengths)
        self._input = harness.write_lines(workspace / "texts.jsonl", ({"text": text} for text in self._texts))
        self._first: Any = None
        self._agreement = 1.0

    def run(self) -> None:
        load = self._load
        contenders: dict[str, harness.Contender] = {"Rowmill": self._rowmill}
        for name, create in PEERS[load.mode].items():
            peer = create(self._model, **self._options)
            setting = self._fastest_setting(name, peer)
            contenders[f"{name}, {setting}"] = partial(self._peer, peer, setting)
        print("Untimed, and for Rowmill with the loading of its model:")
        harness.alternate(contenders, 1)
        print("Timed:")
        results = harness.alternate(contenders, self._arguments.rounds)
        rowmill.release()
        title = (
            f"{load.mode}: {load.rows:,} texts of {sum(self._lengths):,} tokens, {load.shape}, "
            f"{self._options['dtype']}. Lowest agreement: {self._agreement:.5f}."
        )
        harness.print_table(title, results, {"Rowmill's gain, steady": STEADY, "Rowmill's gain, whole": WHOLE})

    def _save_model(self, folder: Path) -> Path:
        if folder.exists():
            return folder
        if self._load.mode == "generate":
            return seeded_models.save_decoder(folder, self._load.shape, **self._options)
        save = seeded_models.save_classifier if self._load.mode == "classify" else seeded_models.save_embedder
        return save(folder, self._load.shape, self._options["dtype"])

    def _fastest_setting(self, name: str, peer: Peer) -> Setting:
        sizes = [512, 1024, 2048] if self._load.mode == "generate" else [64, 128, 256, 512, 1024]
        # Neighbours in length, so that the sample needs as much padding as the whole.
        sample = sorted(self._texts, key=len)[max(0, self._load.rows // 2 - 1024) :][:2048]
        seconds: dict[Setting, float] = {}

        def attempt(setting: Setting) -> None:
            seconds[setting] = _timed(partial(_call, peer, sample, setting))[1]

        _call(peer, sample[: sizes[0]], Setting(sizes[0]))
        for size in sizes:
            attempt(Setting(size))
        best = min(seconds, key=seconds.__getitem__)
        for setting in (best, best._replace(cudnn=True), best._replace(cudnn=True)):
            attempt(setting)
        print(f"{name} on a sample: {'; '.join(f'{each}: {took:.2f} s' for each, took in seconds.items())}", flush=True)
        return min(seconds, key=seconds.__getitem__)

    def _peer(self, peer: Peer, setting: Setting, folder: Path) -> harness.Sample:
        answers, seconds = _timed(partial(_call, peer, self._texts, setting))
        self._check(answers)
        return {"rows/s": self._load.rows / seconds, STEADY: seconds, WHOLE: seconds}

    def _rowmill(self, folder: Path) -> harness.Sample:
        files = {"input": str(self._input), "output": str(folder / "out.parquet"), "store": str(folder / "store")}
        model = {"model": str(self._model), "engine": "transformers", "engine_options": self._options}
        fields = files | model | FIELDS[self._load.mode] | {"input_column": "text"}
        result, seconds = _timed(partial(rowmill.run, keep_warm=True, progress=False, **fields))
        harness.check(result.manifest["requests"]["asked"] == self._load.rows, "Rowmill did not ask every row")
        column = result.to_arrow()["output_logits" if self._load.mode == "classify" else "output"]
        self._check(column.to_pylist() if self._load.mode == "generate" else _matrix(column))
        steady = result.manifest["timings"]["infer"]
        return {"rows/s": self._load.rows / steady, STEADY: steady, WHOLE: seconds}

    def _check(self, answers: Any) -> None:
        harness.check(len(answers) == self._load.rows, f"{len(answers)} answers for {self._load.rows} texts")
        self._first = answers if self._first is None else self._first
        if self._load.mode == "generate":
            # Untrained weights leave many near ties, and all after one that rounding turns is different.
            pairs = [(ours.split(), first.split()) for ours, first in zip(answers, self._first, strict=True)]
            harness.check(np.mean([len(ours) for ours, _ in pairs]) > ANSWER_TOKENS - 1, "the answers are short")
            agreement, least = float(np.mean([ours[:1] == first[:1] for ours, first in pairs])), 0.5
        else:
            agreement, least = _correlation(answers, self._first), 0.99
        harness.check(agreement >= least, f"the answers agree with the first run's only to {agreement:.5f}")
        self._agreement = min(self._agreement, agreement)


def _lengths(load: Load) -> list[int]:
    if load.mode == "generate":
        return [load.median_tokens] * load.rows
    chance = random.Random(0)
    return [min(510, max(4, round(chance.lognormvariate(math.log(load.median_tokens), 0.5)))) for _ in range(load.rows)]


def _call(peer: Peer, texts: list[str], setting: Setting) -> Any:
    usual = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(setting.cudnn)
    try:
        return peer(texts, setting.batch_size)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(usual)


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """Every call returns its answers in the host's memory, so the device has finished."""
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def _matrix(column: pa.ChunkedArray) -> Any:
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)


def _correlation(answers: Any, first: Any) -> float:
    """Without what all rows share, so that answers on the wrong rows give about 0."""
    answers, first = (each - each.mean(axis=0, dtype=float) for each in (answers, first))
    return float(np.vdot(answers, first) / np.linalg.norm(answers) / np.linalg.norm(first))


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--loads", nargs="+", choices=list(LOADS), default=list(LOADS))
    parser.add_argument("--device", default="cuda", help="default: %(default)s")
    parser.add_argument("--tiny", action="store_true", help="tiny models, and a hundredth of the rows")
    arguments = parser.parse_args()
    if arguments.device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device.")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(
        f"`python {shlex.join(sys.argv)}`\n\n{'; '.join(harness.gpus()) or 'No GPU'}, {os.cpu_count()} cores. "
        f"Python {platform.python_version()}, {harness.versions('torch', 'transformers', 'sentence-transformers')}.\n"
    )
    with tempfile.TemporaryDirectory(prefix="rowmill-benchmark-") as workspace:
        for name in arguments.loads:
            load = LOADS[name]
            load = load._replace(shape="tiny", rows=load.rows // 100) if arguments.tiny else load
            Comparison(load, arguments, Path(workspace)).run()


if __name__ == "__main__":
    main()
