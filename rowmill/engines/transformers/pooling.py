"""From token vectors to one vector a text, as the model's sentence-transformers files describe it."""

import posixpath
from collections.abc import Callable
from functools import partial
from typing import Any

import safetensors.torch
import torch

from rowmill.engines.model_files import model_file, model_json
from rowmill.errors import BadJob
from rowmill.types import Model

Step = Callable[[torch.Tensor], torch.Tensor]

# Older files have a flag for each mode. Their vectors are joined in this order.
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_LATER_MODULES = {"Dense", "LayerNorm", "Normalize", "Dropout"}


class Recipe:
    """A model without those files gets the mean of its tokens, or the last one if it is a decoder."""

    def __init__(self, model: Model) -> None:
        self._model = model
        listed = model_json(model, "modules.json")
        modules = [(module["type"], module["path"]) for module in listed]
        # The library's classes have moved between its versions. One of the model's own may share a name with them.
        kinds = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind, _ in modules]
        if listed and (kinds[:2] != ["Transformer", "Pooling"] or not _LATER_MODULES.issuperset(kinds[2:])):
            raise self._unsupported(f"the modules {', '.join(kinds)}")
        self.subfolder: str = modules[0][1] if listed else ""
        self._later = [(kind, path) for kind, (_, path) in zip(kinds[2:], modules[2:], strict=True)]
        encoder = self._read(self.subfolder, "sentence_bert_config.json") if listed else {}
        pooling = self._read(modules[1][1], "config.json") if listed else {}
        whole = self._read("", "config_sentence_transformers.json") if listed else {}
        if "message" in encoder.get("modality_config", {}) or encoder.get("processing_kwargs"):
            raise self._unsupported("a chat template or processing settings of its own")
        self.max_length: int | None = encoder.get("max_seq_length")
        self.lower_case: bool = encoder.get("do_lower_case", False)
        self.prompt: str = (whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or ""
        self.pools_prompt: bool = pooling.get("include_prompt", True)
        self._dimensions: int | None = whole.get("truncate_dim")
        modes = pooling.get("pooling_mode") or [mode for mode in _FLAGS if pooling.get(f"pooling_mode_{_FLAGS[mode]}")]
        self._modes: list[str] = [modes] if isinstance(modes, str) else modes or (["mean"] if listed else [])
        if unknown := set(self._modes) - _FLAGS.keys():
            raise self._unsupported(f"the pooling {unknown.pop()}")

    def load(self, config: Any, device: torch.device) -> None:
        if not self._modes:
            decodes = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ())
            self._modes = ["lasttoken" if decodes and getattr(config, "is_causal", True) else "mean"]
        self._steps = [self._step(kind, path, device) for kind, path in self._later if kind != "Dropout"]

    def apply(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Takes the last hidden states, and which of them count."""
        tokens, weights = tokens.float(), mask.to(tokens.device, torch.float32)
        vectors = torch.cat([_pool(mode, tokens, weights) for mode in self._modes], dim=1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors[:, : self._dimensions]

    def _step(self, kind: str, path: str, device: torch.device) -> Step:
        if kind == "Normalize":
            return torch.nn.functional.normalize
        if file := model_file(self._model, posixpath.join(path, "model.safetensors")):
            saved = safetensors.torch.load_file(file)
        elif file := model_file(self._model, posixpath.join(path, "pytorch_model.bin")):
            saved = torch.load(file, map_location="cpu", weights_only=True)
        else:
            raise BadJob(f"{self._model.name} has no weights in {path}. Download or copy the model again.")
        weights = {name: tensor.to(device, torch.float32) for name, tensor in saved.items()}
        if kind == "LayerNorm":
            scale = weights["norm.weight"]
            return partial(torch.layer_norm, normalized_shape=scale.shape, weight=scale, bias=weights["norm.bias"])
        config = self._read(path, "config.json")
        name = config.get("activation_function", "torch.nn.Tanh")
        if not name.startswith("torch.nn.") or config.get("module_input_name") not in (None, "sentence_embedding"):
            raise self._unsupported(f"a dense layer of its own in {path}")
        activation = getattr(torch.nn, name.rpartition(".")[2])()

        def dense(vectors: torch.Tensor) -> torch.Tensor:
            out = activation(torch.nn.functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias")))
            if not config.get("use_residual"):
                return out
            return out + (vectors @ weights["residual.weight"].T if "residual.weight" in weights else vectors)

        return dense

    def _read(self, folder: str, name: str) -> Any:
        return model_json(self._model, posixpath.join(folder, name))

    def _unsupported(self, what: str) -> BadJob:
        return BadJob(
            f"{self._model.name} makes its embeddings with {what}, which the transformers engine cannot follow. "
            "Serve it, and set url."
        )


def _pool(mode: str, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mode == "max":
        return tokens.masked_fill(mask[:, :, None] == 0, -torch.inf).amax(dim=1)
    places = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    if mode in ("cls", "lasttoken"):
        chosen = (mask if mode == "cls" else mask * places).argmax(dim=1)
        return tokens[torch.arange(len(tokens), device=mask.device), chosen]
    weights = mask * places if mode == "weightedmean" else mask
    count = weights.sum(dim=1, keepdim=True).clamp(min=1e-9)
    return torch.bmm(weights[:, None], tokens)[:, 0] / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)
