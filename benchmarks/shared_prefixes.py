"""What ordering is worth: real vLLM on XQuAD, whose questions share passages but stand in shuffled order.

The peer is `vllm run-batch` on the same chat requests in file order, with prefix caching on. There is one table for a
KV cache smaller than the passages, and one for a cache that holds every prompt. A question that the file repeats is
asked once by both. Every question must have an answer, the contenders' prompts must have the same token counts, and
their texts are compared.

    python benchmarks/shared_prefixes.py xquad-en-shuffled.jsonl

The file has a line of JSON for each question, with `context` and `question`.
"""

import argparse
import math
from pathlib import Path

import harness
import vllm_bench

from rowmill.engines.model_files import model_file
from rowmill.types import Model

PROMPT = "{context}\n\nAnswer in a few words: {question}"
BLOCK = 32
# Room for the chat template, the answer and the rest of the last block.
SPARE_TOKENS = 128


def read_questions(file: Path, passages: int | None) -> list[dict[str, str]]:
    """All questions on the first passages that the file names, in its order."""
    pairs = dict.fromkeys((row["context"], row["question"]) for row in harness.read_lines(file))
    kept = set(list(dict.fromkeys(context for context, _ in pairs))[:passages])
    return [
        {"id": str(number), "context": context, "question": question}
        for number, (context, question) in enumerate(pairs)
        if context in kept
    ]


def token_counts(model: str, texts: list[str]) -> list[int]:
    from tokenizers import Tokenizer

    file = model_file(Model("vllm", model), "tokenizer.json")
    harness.check(file, f"{model} has no tokenizer.json")
    return [len(encoding) for encoding in Tokenizer.from_file(str(file)).encode_batch(texts)]


def compare(arguments: argparse.Namespace, engines: vllm_bench.Engines, workspace: Path, title: str) -> None:
    rows = list(harness.read_lines(workspace / "questions.jsonl"))
    sampling, answers = {"max_tokens": arguments.max_tokens, "temperature": 0}, vllm_bench.Answers()
    bodies = ({"messages": [{"role": "user", "content": PROMPT.format(**row)}]} for row in rows)
    head = {"method": "POST", "url": "/v1/chat/completions"}
    batch = harness.write_lines(
        workspace / "batch.jsonl",
        (
            {"custom_id": row["id"], **head, "body": {"model": arguments.model, **body, **sampling}}
            for row, body in zip(rows, bodies, strict=True)
        ),
    )
    prompt_tokens = set()

    def sample(seconds: tuple[float, float], found: list[tuple[str, str, int]]) -> harness.Sample:
        ids, texts, tokens = zip(*found, strict=True)
        prompt_tokens.add(tokens)
        harness.check(list(ids) == [row["id"] for row in rows], "rows are missing or out of order")
        harness.check(len(prompt_tokens) == 1, "the contenders' prompts differ in their token counts")
        answers.add(list(texts))
        return harness.timed(*seconds, len(rows), "questions")

    def ours(folder: Path) -> harness.Sample:
        job = {
            "input": workspace / "questions.jsonl",
            "output": folder / "out.jsonl",
            "prompt": PROMPT.format(context="{{ context }}", question="{{ question }}"),
            "sampling": sampling,
            "checks": harness.usual_checks("id"),
        }
        seconds = engines.rowmill(folder, job)
        output = harness.read_lines(folder / "out.jsonl")
        return sample(seconds, [(row["id"], row["output"], row["output_prompt_tokens"]) for row in output])

    def theirs(folder: Path) -> harness.Sample:
        seconds, found = engines.peer("run-batch", input=batch, output=folder / "out.jsonl"), []
        for line in harness.read_lines(folder / "out.jsonl"):
            harness.check(not line["error"], f"run-batch failed a line: {line['error']}")
            body = line["response"]["body"]
            found.append((line["custom_id"], body["choices"][0]["message"]["content"], body["usage"]["prompt_tokens"]))
        return sample(seconds, found)

    results = harness.alternate({"Rowmill": ours, "`vllm run-batch`": theirs}, arguments.rounds)
    harness.print_table(f"{title} {engines.describe()} {answers.describe()}", results, harness.GAINS)


def main() -> None:
    parser = vllm_bench.arguments(__doc__, width=32)
    parser.add_argument("file", type=Path)
    parser.add_argument("--passages", type=harness.positive, help="default: all")
    parser.add_argument("--max-tokens", type=harness.positive, default=8, help="default: %(default)s")
    parser.add_argument("--caches", nargs="+", choices=["small", "fits"], default=["small", "fits"])
    parser.add_argument("--small-cache", type=harness.positive, default=8192, help="tokens; default: %(default)s")
    arguments = parser.parse_args()

    rows = read_questions(arguments.file, arguments.passages)
    passages = token_counts(arguments.model, list({row["context"] for row in rows}))
    questions = token_counts(arguments.model, [row["question"] for row in rows])
    spare = SPARE_TOKENS + arguments.max_tokens
    context = max(passages) + max(questions) + spare
    sizes = {"small": arguments.small_cache, "fits": sum(passages) + sum(questions) + spare * len(rows) + BLOCK}
    if "small" in arguments.caches and not context + BLOCK <= sizes["small"] < sum(passages):
        parser.error(f"--small-cache must be from {context + BLOCK} tokens up to the passages' {sum(passages)}")

    with harness.workspace(arguments.prefect) as workspace:
        harness.write_lines(workspace / "questions.jsonl", rows)
        for number, cache in enumerate(arguments.caches):
            options = {"block_size": BLOCK, "num_gpu_blocks_override": math.ceil(sizes[cache] / BLOCK)}
            with vllm_bench.Engines(arguments, max_model_len=context, **options) as engines:
                if not number:
                    engines.print_setting()
                tokens = engines.options["block_size"] * engines.options["num_gpu_blocks_override"]
                title = (
                    f"{len(rows):,} questions on {len(passages)} passages of {sum(passages):,} tokens in all, "
                    f"up to {arguments.max_tokens} tokens out, and a KV cache of {tokens:,} tokens."
                )
                compare(arguments, engines, workspace, title)


if __name__ == "__main__":
    main()
