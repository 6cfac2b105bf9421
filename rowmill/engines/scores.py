"""From a cross-encoder's logit to its score, as sentence-transformers' `CrossEncoder` does it, on every engine."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from rowmill.engines.model_files import model_json
from rowmill.errors import BadJob
from rowmill.types import Model

Activation = Callable[[float], float]

_ACTIVATIONS: dict[str, Activation] = {
    "Identity": lambda logit: logit,
    "Sigmoid": lambda logit: math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit))),
    "Tanh": math.tanh,
}


def activation_of(model: Model, config: Mapping[str, Any], token: str | None = None) -> Activation:
    """Takes its `config.json`, and reads its other small files. Raises BadJob unless it gives a pair one logit."""
    _refuse_other_kinds(str(model.name), config)
    own = model_json(model, "config_sentence_transformers.json", token)
    if len(model_json(model, "modules.json", token)) > 1 or own.get("default_prompt_name"):
        raise BadJob(
            f"{model.name} scores with modules or a prompt of its own, which mode rerank cannot follow. "
            "Serve it, and set url."
        )
    # From the newest of the places where that library has kept it.
    path = (
        own.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise BadJob(
            f"{model.name} scores with the activation {path}, and mode rerank knows only torch's "
            f"{', '.join(_ACTIVATIONS)}. Serve it, and set url."
        )
    return _ACTIVATIONS[name]


def _refuse_other_kinds(model: str, config: Mapping[str, Any]) -> None:
    remedy = "Choose a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2."
    architectures = config.get("architectures") or []
    if architectures and not any(name.endswith("ForSequenceClassification") for name in architectures):
        raise BadJob(f"{model} is a {architectures[0]}, which has no head that scores a pair. {remedy}")
    # With this, vLLM makes a head of one logit from a language model's tokens for yes and no.
    usual = 1 if config.get("classifier_from_token") else 2
    if (labels := config.get("num_labels") or len(config.get("id2label") or ()) or usual) != 1:
        raise BadJob(f"{model} has {labels} labels, and mode rerank gives a pair one score. {remedy}")
