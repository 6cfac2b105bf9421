"""For each mode, what vLLM must be started with and how it is then spoken to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import orjson

from rowmill.engines.codec import GroupCodec, HttpRequest, Target
from rowmill.engines.labels import Labels, refuse_other_heads
from rowmill.engines.languages import refuse_unknown_language
from rowmill.engines.model_files import hub_token, model_json
from rowmill.engines.openai.codecs import CODECS, Codec
from rowmill.engines.openai.codecs.embed import EmbedCodec, PoolingCodec, floats
from rowmill.engines.openai.codecs.raw import RawCodec
from rowmill.engines.openai.codecs.rerank import RerankCodec, finite
from rowmill.engines.scores import Activation, activation_of
from rowmill.engines.vllm import backends
from rowmill.errors import BadJob, EngineDown, RowError
from rowmill.job.settings import CHOOSE, EngineSettings, RequestSettings
from rowmill.types import Classification, Model, PairPrompt, Prompt, Reply, Score


class Serving(NamedTuple):
    options: dict[str, Any]
    """The job's own engine options override these."""
    codec: Codec


class ClassifyCodec(PoolingCodec):
    def __init__(self, requests: RequestSettings, target: Target, labels: Labels) -> None:
        # Without its activation, vLLM's `probs` are the logits.
        super().__init__(requests, target, {"use_activation": False})
        self._labels = labels

    def _path(self) -> str:
        return "/classify"

    def _output(self, result: dict[str, Any]) -> Classification:
        [output] = self._labels.classify(floats(result["probs"])[None])
        if isinstance(output, RowError):
            raise output
        return output


class CrossEncoderCodec(RerankCodec, GroupCodec):
    """vLLM chooses its activation by other rules than sentence-transformers, so it is asked for the logit."""

    def __init__(self, requests: RequestSettings, target: Target, activation: Activation) -> None:
        super().__init__(requests, target)
        self._fields["use_activation"] = False
        self._activation = activation

    def encode_group(self, prompts: list[Prompt]) -> HttpRequest:
        """`/rerank` has one query for all documents, and `/score` one for each."""
        pairs = cast(list[PairPrompt], prompts)
        texts = {"queries": [pair.query for pair in pairs], "documents": [pair.text for pair in pairs]}
        return HttpRequest("/score", orjson.dumps(texts | self._fields))

    def _decode_result(self, result: dict[str, Any]) -> Reply:
        return Reply(self._score(finite(result["score"])))

    def _score(self, given: float) -> Score:
        return Score(self._activation(given))


def refuse_unfit_options(settings: EngineSettings) -> None:
    """Raises BadJob."""
    options, requests = settings.given_options, settings.requests
    if requests.tools and "tool_call_parser" not in options:
        raise BadJob(
            "tools: vLLM must be told how this model writes a call. Set engine_options.tool_call_parser to the parser "
            "that vLLM's manual names for it, such as hermes for Qwen."
        )
    if requests.choices and options.get("logprobs_mode", "raw_logprobs") != "raw_logprobs":
        raise BadJob("engine_options.logprobs_mode: choices needs the model's own log probabilities. Remove it.")


def _generate(settings: EngineSettings, model: Model, target: Target) -> Serving:
    # Otherwise the model's generation_config.json would fill in sampling options that the job leaves out.
    options: dict[str, Any] = {"generation_config": "vllm", "enable_prompt_tokens_details": True}
    if settings.requests.tools:
        options["enable_auto_tool_choice"] = True
    # This affects only constrained requests, so it is set without a schema too, and a warm vLLM serves both.
    # Tools and `extra_body` may bring constraints that it refuses, so they are left to vLLM's choice.
    if settings.requests.output_schema is not None or not (settings.requests.tools or target.options.get("extra_body")):
        options[backends.OPTION] = backends.GUIDANCE
    return Serving(options, CODECS[settings.requests.kind](settings.requests, target))


def _classify(settings: EngineSettings, model: Model, target: Target) -> Serving:
    config = _config(settings, model)
    architectures = config.get("architectures") or []
    if settings.requests.has_images:
        _refuse_without_vision(model, config)
        if not any(kind.endswith("ForSequenceClassification") for kind in architectures) and (
            "convert" not in settings.given_options
        ):
            raise BadJob(f"{model.name} was not trained to classify images. Choose another model or another mode.")
    refuse_other_heads(str(model.name), architectures)
    is_language_model = any(kind.endswith(("ForCausalLM", "ForMaskedLM")) for kind in architectures)
    if is_language_model and "convert" not in settings.given_options:
        raise BadJob(f"{model.name} was not trained to classify text. Choose another model or another mode.")
    return Serving({"runner": "pooling"}, ClassifyCodec(settings.requests, target, Labels(config)))


def _embed(settings: EngineSettings, model: Model, target: Target) -> Serving:
    if settings.requests.has_images:
        _refuse_without_vision(model, _config(settings, model))
    return Serving({"runner": "pooling"}, EmbedCodec(settings.requests, target))


def _rerank(settings: EngineSettings, model: Model, target: Target) -> Serving:
    # Given a model for embeddings, vLLM would answer with their cosine.
    with _reading_files_of(model):
        activation = activation_of(model, _config(settings, model), hub_token(settings))
    if model.chat and "chat_template" not in settings.given_options:
        raise BadJob(
            f"{model.name} has a chat template, and vLLM writes a pair with one only when it is told to. "
            "Set engine_options.chat_template to the template that the model was trained to score with."
        )
    return Serving({"runner": "pooling"}, CrossEncoderCodec(settings.requests, target, activation))


def _transcribe(settings: EngineSettings, model: Model, target: Target) -> Serving:
    config = _config(settings, model)
    if any(kind.endswith("ForCTC") for kind in config.get("architectures") or ()):
        raise BadJob(f"{model.name} is a CTC model, which vLLM does not transcribe with. Set engine to transformers.")
    with _reading_files_of(model):
        generation_config = model_json(model, "generation_config.json", hub_token(settings))
    refuse_unknown_language(str(model.name), settings.requests.language, generation_config)
    return Serving({"generation_config": "vllm"}, CODECS["transcribe"](settings.requests, target))


def _raw(settings: EngineSettings, model: Model, target: Target) -> Serving:
    # Without a list of hosts, vLLM fetches any picture that a body links to. No host has this name.
    options = {} if settings.images.access.web else {"allowed_media_domains": ["/"]}
    return Serving(options, RawCodec(settings.requests, target))


def _config(settings: EngineSettings, model: Model) -> dict[str, Any]:
    """The model's `config.json`, as vLLM will have it."""
    with _reading_files_of(model):
        config = model_json(model, "config.json", hub_token(settings))
    overrides = settings.given_options.get("hf_overrides") or {}
    return config | (orjson.loads(overrides) if isinstance(overrides, str) else overrides)


@contextmanager
def _reading_files_of(model: Model) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EngineDown(f"model: cannot read the configuration of {model.name}: {error}") from error


def _refuse_without_vision(model: Model, config: dict[str, Any]) -> None:
    if config.keys().isdisjoint(("vision_config", "img_processor")):
        raise BadJob(
            f"image_column: vLLM takes images only for a model of both text and images, such as CLIP or SigLIP, and "
            f"{model.name} is not one. For a model of images alone, such as ViT, set engine to transformers."
        )


SERVING: dict[str, Callable[[EngineSettings, Model, Target], Serving]] = {
    "generate": _generate,
    CHOOSE: _generate,
    "classify": _classify,
    "embed": _embed,
    "rerank": _rerank,
    "transcribe": _transcribe,
    "raw": _raw,
}
"""Each may block, to read the model's small files."""
