"""Scores from a cross-encoder, which reads a query and a text together."""

import math
from collections.abc import Sequence
from typing import cast

import transformers

from rowmill.engines.labels import OVERFLOW
from rowmill.engines.scores import activation_of
from rowmill.engines.transformers.checkpoint import Checkpoint
from rowmill.engines.transformers.encoders import EncodedText, Encoder
from rowmill.engines.transformers.options import Options
from rowmill.engines.transformers.runner import Row
from rowmill.errors import BadJob, RowError
from rowmill.job.settings import ImageSettings, RequestSettings
from rowmill.types import Model, PairPrompt, Request, Score


class CrossEncoderCheckpoint(Checkpoint):
    def __init__(self, model: Model, options: Options) -> None:
        super().__init__(model, options)
        self.activation = activation_of(model, self.config.to_dict())
        if self.tokenizer.chat_template:
            raise BadJob(
                f"{self.name} writes a pair with a chat template, which the transformers engine does not follow in "
                "mode rerank. Set engine to vllm, with the template in engine_options.chat_template."
            )
        self.load(transformers.AutoModelForSequenceClassification, "score pairs")


class Reranker(Encoder):
    checkpoint: CrossEncoderCheckpoint
    _what = "the query with its text"

    def __init__(
        self, checkpoint: CrossEncoderCheckpoint, requests: RequestSettings, options: Options, images: ImageSettings
    ) -> None:
        super().__init__(checkpoint, requests, options, images)
        if self._limit < self._tokenizer.num_special_tokens_to_add(pair=True) + 2:
            raise BadJob(f"engine_options.max_model_len is {self._limit}, which leaves no room for a pair. Raise it.")
        self._has_token_types = any(self._tokenizer("a", "b").get("token_type_ids", ()))

    @classmethod
    def load(cls, model: Model, options: Options, requests: RequestSettings) -> Checkpoint:
        return CrossEncoderCheckpoint(model, options)

    def prepare(self, requests: list[Request]) -> Sequence[list[Row] | RowError]:
        prompts = (cast(PairPrompt, request.prompt()) for request in requests)
        pairs = [(self._shortened(query), self._shortened(text)) for query, text in prompts]
        return self._tokenized_rows([text for _, text in pairs], pairs)

    def _outputs(self, texts: list[EncodedText]) -> Sequence[Score | RowError]:
        logits, activation = self._logits(texts)[:, 0].tolist(), self.checkpoint.activation
        return [Score(activation(logit)) if math.isfinite(logit) else RowError(*OVERFLOW) for logit in logits]
