"""Classification and embeddings: one pass through the model for each batch."""

import threading
from abc import abstractmethod
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import orjson
import torch
import transformers

from rowmill.engines.labels import OVERFLOW, Labels
from rowmill.engines.transformers.checkpoint import Checkpoint
from rowmill.engines.transformers.devices import free_memory
from rowmill.engines.transformers.options import Options
from rowmill.engines.transformers.pooling import Recipe
from rowmill.engines.transformers.runner import Early, Row, Runner
from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.errors import BadJob, RowError
from rowmill.job import Job
from rowmill.types import Answer, Model, Request

# A CPU is fastest while a batch stays in its caches.
_MOST_TOKENS = {"cpu": 1536, "mps": 16_384, "cuda": 65_536}
_CHARACTERS_A_TOKEN = 32


class _Encoder(Runner):
    def __init__(self, job: Job, checkpoint: Checkpoint, usual_length: int | None = None) -> None:
        self.checkpoint = checkpoint
        self._truncate = job.truncate
        self._tokenizer = tokenizer = checkpoint.tokenizer
        self._limit = checkpoint.context_length(usual_length or tokenizer.model_max_length)
        if self._limit <= tokenizer.num_special_tokens_to_add():
            raise BadJob(f"engine_options.max_model_len is {self._limit}, which leaves no room for text. Raise it.")
        # Only a few families, such as XLNet's, give a single text token types other than the default.
        self._typed = any(tokenizer("a").get("token_type_ids", ()))
        self._pads_left = checkpoint.config.model_type == "xlnet"
        checkpoint.network.config.use_cache = False

    def tokens_that_fit(self) -> int:
        return max(1, free_memory(self.checkpoint.device) // (2 * self.checkpoint.activation_bytes()))

    def limits(self) -> BatchLimits:
        kind = self.checkpoint.device.type
        tokens = min(self.tokens_that_fit(), _MOST_TOKENS.get(kind, 4096))
        if kind == "cpu":
            return BatchLimits(256, tokens, padding=0.03, free_padding=24)
        return BatchLimits(1024, tokens, padding=0.15, free_padding=2048)

    def prepare(self, requests: list[Request]) -> Sequence[list[Row] | RowError]:
        texts = [self._shortened(self._text(orjson.loads(request.body)["text"])) for request in requests]
        # One token more than fits is enough to tell that a text is too long.
        encoded = self._encode(texts, self._limit + (not self._truncate))
        types = encoded["token_type_ids"] if self._typed else [None] * len(texts)
        return [self._rows(ids, kinds) for ids, kinds in zip(encoded["input_ids"], types, strict=True)]

    def run(self, rows: list[Row], early: Early) -> Sequence[Answer | RowError]:
        ids = [row.prompt[0] for row in rows]
        inputs = self.checkpoint.pad(ids, self._pad_token(ids), self._pads_left)
        if self._typed:
            inputs["token_type_ids"] = self.checkpoint.pad([row.prompt[1] for row in rows], 0, self._pads_left)[
                "input_ids"
            ]
        return [
            payload if isinstance(payload, RowError) else Answer(payload, prompt_tokens=row.length)
            for row, payload in zip(rows, self._payloads(inputs), strict=True)
        ]

    @abstractmethod
    def _payloads(self, inputs: dict[str, torch.Tensor]) -> list[bytes | RowError]: ...

    def _text(self, text: str) -> str:
        return text

    def _pad_token(self, ids: list[list[int]]) -> int:
        return self._tokenizer.pad_token_id or 0

    def _encode(self, texts: list[str], most: int) -> Any:
        return self._tokenizer(
            texts, truncation=True, max_length=most, return_attention_mask=False, return_token_type_ids=self._typed
        )

    def _shortened(self, text: str) -> str:
        """Drops what is far past the limit: tokenising takes over a hundred times the text's size in memory."""
        size = (self._limit + 64) * _CHARACTERS_A_TOKEN
        while size < len(text):
            part = text[:size] if self._tokenizer.truncation_side == "right" else text[-size:]
            if len(self._encode([part], self._limit + 64)["input_ids"][0]) == self._limit + 64:
                return part
            size *= 4
        return text

    def _rows(self, ids: list[int], types: list[int] | None) -> list[Row] | RowError:
        if len(ids) > self._limit:
            return RowError(
                "too long", f"the text has more than the model's {self._limit} tokens. Set truncate to cut it."
            )
        return [Row(len(ids), (ids, types))] if ids else RowError("empty prompt", "it has no tokens.")


class Classifier(_Encoder):
    def __init__(self, job: Job, model: Model, options: Options, stopping: threading.Event) -> None:
        checkpoint = Checkpoint(model, options, stopping)
        checkpoint.load(transformers.AutoModelForSequenceClassification, "classify text")
        super().__init__(job, checkpoint)
        self._labels = Labels(checkpoint.config.to_dict())
        self._config = checkpoint.network.config.get_text_config()
        self._own_pad_token = getattr(self._config, "pad_token_id", None)

    def _pad_token(self, ids: list[list[int]]) -> int:
        if self._own_pad_token is not None and self._own_pad_token >= 0:
            return self._own_pad_token
        # A decoder reads its verdict at the last token that is not padding, so any token that ends no row will do.
        last = {row[-1] for row in ids}
        self._config.pad_token_id = token = next(token for token in count() if token not in last)
        return token

    def _payloads(self, inputs: dict[str, torch.Tensor]) -> list[bytes | RowError]:
        return self._labels.payloads(self.checkpoint.network(**inputs).logits.float().contiguous().cpu().numpy())


class Embedder(_Encoder):
    def __init__(self, job: Job, model: Model, options: Options, stopping: threading.Event) -> None:
        self._recipe = recipe = Recipe(model)
        checkpoint = Checkpoint(model, options, stopping, recipe.subfolder)
        # T5's embedding checkpoints hold only the encoder.
        checkpoint.load(transformers.AutoModel, "embed text", unused=("pooler.", "decoder."))
        if hasattr(checkpoint.network, "encoder") and hasattr(checkpoint.network, "decoder"):
            checkpoint.network = checkpoint.network.encoder
        super().__init__(job, checkpoint, recipe.max_length)
        recipe.load(checkpoint.config, checkpoint.device)
        self._unpooled = 0
        if recipe.prompt and not recipe.pools_prompt:
            ids = self._tokenizer(self._text(""))["input_ids"]
            self._unpooled = len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def _text(self, text: str) -> str:
        text = self._recipe.prompt + text
        return text.lower() if self._recipe.lower_case else text

    def _payloads(self, inputs: dict[str, torch.Tensor]) -> list[bytes | RowError]:
        states, mask = self.checkpoint.network(**inputs)[0], inputs["attention_mask"]
        if self._unpooled:
            mask = mask * (mask.cumsum(dim=1) > self._unpooled)
        vectors = self._recipe.apply(states, mask).cpu().numpy().astype("<f4", copy=False)
        finite = np.isfinite(vectors).all(axis=1)
        return [vector.tobytes() if good else RowError(*OVERFLOW) for vector, good in zip(vectors, finite, strict=True)]
