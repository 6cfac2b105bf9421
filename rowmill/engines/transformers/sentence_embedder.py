"""Embeddings from sentence-transformers, for the models that were saved by it."""

import copy
import posixpath
from collections.abc import Sequence
from typing import Any

import transformers
from sentence_transformers import SentenceTransformer, SentenceTransformerModelCardData

from rowmill.engines.model_files import model_json
from rowmill.engines.transformers.checkpoint import Checkpoint
from rowmill.engines.transformers.encoders import UNUSED_BY_EMBEDDINGS, EncodedText, Encoder, embeddings
from rowmill.engines.transformers.options import Options
from rowmill.errors import BadJob, RowError
from rowmill.job.settings import ImageSettings, RequestSettings
from rowmill.types import Embedding, Model


class SentenceCheckpoint(Checkpoint):
    def __init__(self, model: Model, options: Options) -> None:
        modules = model_json(model, "modules.json")
        _check_modules(model, modules, options.trust_remote_code)
        # The library reads the tokenizer.
        super().__init__(model, options, subfolder=modules[0]["path"], reads_text=False)
        # The library does not say which weights were missing, so they are first read without it, and dropped.
        self._read_trained(transformers.AutoModel, "embed text", UNUSED_BY_EMBEDDINGS, dtype="auto")
        self.pipeline = SentenceTransformer(
            self.name,
            revision=model.hub_revision,
            trust_remote_code=options.trust_remote_code,
            device=None if options.device_map else str(self.device),
            model_kwargs=dict(self._weight_settings),
            model_card_data=SentenceTransformerModelCardData(local_files_only=True),
        )
        if self.pipeline.modalities != ["text"] or self.pipeline[0].processing_kwargs:
            raise _unsupported(model, "a chat template or processing settings of its own")
        self.network, self.device = self.pipeline.transformers_model, self.pipeline.device
        # Tokens are counted in another thread, and a tokenizer's settings change with each call.
        self.tokenizer = copy.deepcopy(self.pipeline.tokenizer)

    def unload(self) -> None:
        del self.pipeline
        super().unload()


class SentenceEmbedder(Encoder):
    checkpoint: SentenceCheckpoint

    def __init__(
        self, checkpoint: SentenceCheckpoint, requests: RequestSettings, options: Options, images: ImageSettings
    ) -> None:
        super().__init__(checkpoint, requests, options, images)
        pipeline, tokenizer = checkpoint.pipeline, checkpoint.pipeline.tokenizer
        if options.embedding_prompt is None:
            self.prefix = pipeline.prompts.get(pipeline.default_prompt_name or "") or ""
        pipeline.max_seq_length = self._limit
        # Padding on the other side would shift a text's positions, and make its vector depend on its batch.
        tokenizer.padding_side = "left" if self._pads_left else "right"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    @classmethod
    def load(cls, model: Model, options: Options, requests: RequestSettings) -> Checkpoint:
        return SentenceCheckpoint(model, options)

    def _outputs(self, texts: list[EncodedText]) -> Sequence[Embedding | RowError]:
        vectors = self.checkpoint.pipeline.encode(
            [text.text for text in texts],
            prompt=self.prefix,
            batch_size=len(texts),
            convert_to_tensor=True,
            show_progress_bar=False,
        )
        return embeddings(vectors)


def _check_modules(model: Model, modules: list[dict[str, Any]], trusted: bool) -> None:
    """Refuses a model whose tokens cannot be counted, or of which the library would silently replace a part."""
    kinds = [_kind(module) for module in modules]
    model_type = model_json(model, "config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    if kinds[0] != "Transformer" or "Pooling" not in kinds or model_type != "SentenceTransformer":
        raise _unsupported(model, f"the modules {', '.join(kinds)}")
    dense_layers = [module["path"] for module in modules if _kind(module) == "Dense"]
    configs = [model_json(model, posixpath.join(path, "config.json")) for path in dense_layers]
    if not trusted and not all(config.get("activation_function", "torch.").startswith("torch.") for config in configs):
        raise _unsupported(model, "an activation function of its own")


def _kind(module: dict[str, Any]) -> str:
    """The library's classes have moved between its versions, and one of the model's own may share a name with them."""
    path: str = module["type"]
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _unsupported(model: Model, what: str) -> BadJob:
    return BadJob(
        f"{model.name} makes its embeddings with {what}, which the transformers engine cannot follow. "
        "Serve it, and set url."
    )
