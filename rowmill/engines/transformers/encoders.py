"""Classification and embeddings: one pass through the model for each batch."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import transformers

from rowmill.engines.labels import OVERFLOW, Labels, refuse_other_heads
from rowmill.engines.model_files import model_json
from rowmill.engines.transformers.checkpoint import Checkpoint
from rowmill.engines.transformers.devices import free_memory
from rowmill.engines.transformers.libraries import import_runner
from rowmill.engines.transformers.onednn import fastest_linear_layers
from rowmill.engines.transformers.options import Options
from rowmill.engines.transformers.runner import OnReply, Row, Runner
from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.errors import BadJob, RowError, require
from rowmill.job.settings import ImageSettings, RequestSettings
from rowmill.types import TOO_LONG, Classification, Embedding, Model, Reply, Request, Score, TextPrompt

# A CPU is fastest while a batch stays in its caches.
_MAX_TOKENS = {"cpu": 1536, "mps": 16_384, "cuda": 65_536}
_CHARACTERS_PER_TOKEN = 32
# T5's embedding checkpoints hold only the encoder.
UNUSED_BY_EMBEDDINGS = ("pooler.", "decoder.")


class EncodedText(NamedTuple):
    text: str
    ids: list[int]
    token_types: list[int] | None


class Encoder(Runner):
    _what = "the text"
    """For messages."""

    def __init__(
        self, checkpoint: Checkpoint, requests: RequestSettings, options: Options, images: ImageSettings
    ) -> None:
        super().__init__(checkpoint, requests, options, images)
        self.prefix = options.embedding_prompt or ""
        self._tokenizer = tokenizer = checkpoint.tokenizer
        self._limit = checkpoint.context_length(options.max_model_len, usual=tokenizer.model_max_length)
        if self._limit <= tokenizer.num_special_tokens_to_add():
            raise BadJob(f"engine_options.max_model_len is {self._limit}, which leaves no room for text. Raise it.")
        # Only a few families, such as XLNet's, give a single text token types other than the default.
        self._has_token_types = any(tokenizer("a").get("token_type_ids", ()))
        self._vocabulary = getattr(checkpoint.config.get_text_config(), "vocab_size", None)
        self._pads_left = checkpoint.config.model_type == "xlnet"
        checkpoint.network.config.use_cache = False

    def tokens_that_fit(self) -> int:
        return tokens_in_one_pass(self.checkpoint)

    def limits(self) -> BatchLimits:
        kind = self.checkpoint.device.type
        tokens = min(self.tokens_that_fit(), _MAX_TOKENS.get(kind, 4096))
        if kind == "cpu":
            return BatchLimits(256, tokens, padding=0.03, free_padding=24)
        return BatchLimits(1024, tokens, padding=0.15, free_padding=2048)

    def prepare(self, requests: list[Request]) -> Sequence[list[Row] | RowError]:
        texts = [self._shortened(cast(TextPrompt, request.prompt()).text) for request in requests]
        return self._tokenized_rows(texts, [self.prefix + text for text in texts])

    def run(self, rows: list[Row], on_reply: OnReply) -> Sequence[Reply | RowError]:
        with fastest_linear_layers(self.checkpoint.network):
            outputs = self._outputs([row.prompt for row in rows])
        return [
            output if isinstance(output, RowError) else Reply(output, prompt_tokens=row.length)
            for row, output in zip(rows, outputs, strict=True)
        ]

    @abstractmethod
    def _outputs(self, texts: list[EncodedText]) -> Sequence[Classification | Embedding | Score | RowError]: ...

    def _tokenized_rows(self, texts: list[str], inputs: Sequence[str | tuple[str, str]]) -> list[list[Row] | RowError]:
        """`inputs` are the texts as the tokenizer is to get them."""
        # One token more than fits is enough to tell that a text is too long.
        encoded = self._tokenize(inputs, self._limit if self.requests.truncate else self._limit + 1)
        types = encoded["token_type_ids"] if self._has_token_types else [None] * len(texts)
        return [self._rows(EncodedText(*fields)) for fields in zip(texts, encoded["input_ids"], types, strict=True)]

    def _logits(self, texts: list[EncodedText]) -> np.ndarray:
        """Of a network for sequence classification."""
        network = self.checkpoint.network
        # The checkpoint's configuration is a copy of the network's, and stays as the model's files have it.
        pad_token = getattr(self.checkpoint.config.get_text_config(), "pad_token_id", None)
        if pad_token is None or pad_token < 0:
            # A decoder is classified at its last token that is not padding, so any token that ends no row will do.
            last_tokens = {text.ids[-1] for text in texts}
            pad_token = next(token for token in count() if token not in last_tokens)
            network.config.get_text_config().pad_token_id = pad_token
        logits = network(**self._inputs(texts, pad_token)).logits
        return logits.float().contiguous().cpu().numpy()

    def _inputs(self, texts: list[EncodedText], pad_token: int) -> dict[str, torch.Tensor]:
        inputs = self.checkpoint.pad([text.ids for text in texts], pad_token, self._pads_left)
        if self._has_token_types:
            types = [text.token_types or [] for text in texts]
            inputs["token_type_ids"] = self.checkpoint.pad(types, 0, self._pads_left)["input_ids"]
        return inputs

    def _tokenize(self, texts: Sequence[str | tuple[str, str]], max_length: int) -> Any:
        return self._tokenizer(
            texts,
            truncation=True,
            max_length=max_length,
            return_attention_mask=False,
            return_token_type_ids=self._has_token_types,
        )

    def _shortened(self, text: str) -> str:
        """Drops what is far past the limit: tokenising takes over a hundred times the text's size in memory."""
        enough = self._limit + 64
        size = enough * _CHARACTERS_PER_TOKEN
        while size < len(text):
            part = text[:size] if self._tokenizer.truncation_side == "right" else text[-size:]
            if len(self._tokenize([part], enough)["input_ids"][0]) == enough:
                return part
            size *= 4
        return text

    def _rows(self, text: EncodedText) -> list[Row] | RowError:
        if len(text.ids) > self._limit:
            return RowError(
                TOO_LONG, f"{self._what} has more than the model's {self._limit} tokens. Set truncate to cut it."
            )
        # On a GPU such an id would stop the device, and so every run of the job.
        if self._vocabulary and max(text.ids, default=0) >= self._vocabulary:
            token = self._tokenizer.convert_ids_to_tokens(max(text.ids))
            return RowError("bad prompt", f"the tokenizer has the token {token}, and the model does not.")
        return [Row(len(text.ids), text)] if text.ids else RowError("empty prompt", "it has no tokens.")


class Classifier(Encoder):
    def __init__(
        self, checkpoint: Checkpoint, requests: RequestSettings, options: Options, images: ImageSettings
    ) -> None:
        super().__init__(checkpoint, requests, options, images)
        self._labels = Labels(checkpoint.config.to_dict())

    @classmethod
    def load(cls, model: Model, options: Options, requests: RequestSettings) -> Checkpoint:
        checkpoint = Checkpoint(model, options)
        refuse_other_heads(checkpoint.name, checkpoint.config.architectures or ())
        checkpoint.load(transformers.AutoModelForSequenceClassification, "classify text")
        return checkpoint

    def _outputs(self, texts: list[EncodedText]) -> Sequence[Classification | RowError]:
        return self._labels.classify(self._logits(texts))


class Embedder(Encoder):
    """For a plain model: the mean of its tokens, or the last one if it is a causal language model."""

    @classmethod
    def for_model(cls, model: Model) -> type[Runner]:
        if not model_json(model, "modules.json"):
            return cls
        require(f"{model.name}, a sentence-transformers model,", "transformers", "sentence_transformers")
        return import_runner("rowmill.engines.transformers.sentence_embedder:SentenceEmbedder")

    @classmethod
    def load(cls, model: Model, options: Options, requests: RequestSettings) -> Checkpoint:
        checkpoint = Checkpoint(model, options)
        checkpoint.load(transformers.AutoModel, "embed text", UNUSED_BY_EMBEDDINGS)
        if hasattr(checkpoint.network, "encoder") and hasattr(checkpoint.network, "decoder"):
            checkpoint.network = checkpoint.network.encoder
        return checkpoint

    def _outputs(self, texts: list[EncodedText]) -> Sequence[Embedding | RowError]:
        inputs = self._inputs(texts, self._tokenizer.pad_token_id or 0)
        states = self.checkpoint.network(**inputs)[0].float()
        mask = inputs["attention_mask"].to(states.device, torch.float32)
        if _is_causal(self.checkpoint.config):
            last = mask.cumsum(dim=1).argmax(dim=1)
            return embeddings(states[torch.arange(len(states), device=states.device), last])
        return embeddings(torch.bmm(mask[:, None], states)[:, 0] / mask.sum(dim=1, keepdim=True))


def tokens_in_one_pass(checkpoint: Checkpoint) -> int:
    return max(1, free_memory(checkpoint.device) // (2 * checkpoint.activation_bytes()))


def embeddings(vectors: torch.Tensor) -> list[Embedding | RowError]:
    lines = vectors.float().cpu().numpy().astype("<f4", copy=False)
    finite = np.isfinite(lines).all(axis=1)
    return [Embedding(line) if good else RowError(*OVERFLOW) for line, good in zip(lines, finite, strict=True)]


def _is_causal(config: Any) -> bool:
    decodes = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ())
    return decodes and getattr(config, "is_causal", True)
