"""The peers of encoders.py: transformers' `pipeline` and sentence-transformers. Takes its settings as JSON.

Prints the seconds that the texts took at each of the batch sizes, and saves the last answers.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Encode = Callable[[list[str], int], Any]


def classifier(model: str, device: str, dtype: str, by_length: bool) -> Encode:
    from transformers import pipeline

    classify = pipeline("text-classification", model, device=device, dtype=dtype)

    def encode(texts: list[str], batch_size: int) -> Any:
        order = list(range(len(texts)))
        if by_length:
            tokens = classify.tokenizer(texts, truncation=True)["input_ids"]
            order.sort(key=lambda row: -len(tokens[row]))
        answers = classify([texts[row] for row in order], batch_size=batch_size, truncation=True)
        return np.array([answer["label"] for answer in answers])[np.argsort(order)]

    return encode


def embedder(model: str, device: str, dtype: str, by_length: bool) -> Encode:
    """It orders by length itself."""
    from sentence_transformers import SentenceTransformer

    embed = SentenceTransformer(model, device=device, model_kwargs={"dtype": dtype})
    return lambda texts, batch_size: embed.encode(texts, batch_size=batch_size, show_progress_bar=False)


def main(mode: str, input: str, output: str, batch_sizes: list[int], **loading: Any) -> None:
    texts = [json.loads(line)["text"] for line in Path(input).read_text().splitlines()]
    encode, seconds = {"classify": classifier, "embed": embedder}[mode](**loading), []
    if len(batch_sizes) > 1:  # The first size must not pay for the model's first call.
        encode(texts[:8], 8)
    for batch_size in batch_sizes:
        began = time.monotonic()
        answers = encode(texts, batch_size)
        seconds.append(time.monotonic() - began)
    np.save(output, answers)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
