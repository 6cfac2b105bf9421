"""The loops that feed a batch to the model, token by token, until the sampler has ended every row."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from rowmill.engines.transformers.sampler import Sampler

Inputs = dict[str, torch.Tensor]
_PLAIN_INPUTS = {"input_ids", "attention_mask", "position_ids", "logits_to_keep"}


def can_shrink(network: Any) -> bool:
    """Whether this is a plain decoder, whose whole state is a cache of keys and values with one line a row."""
    config = network.config
    generic = transformers.GenerationMixin
    return (
        not config.is_encoder_decoder
        and config.get_text_config() is config
        and type(network).prepare_inputs_for_generation is generic.prepare_inputs_for_generation
        and type(network)._update_model_kwargs_for_generation is generic._update_model_kwargs_for_generation
        and not getattr(network, "_is_stateful", False)
        and inspect.signature(network.forward).parameters.keys() >= {*_PLAIN_INPUTS, _cache_argument(network)}
        and all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in DynamicCache(config=config).layers
        )
    )


def decode_shrinking(network: Any, inputs: Inputs, sampler: Sampler, after_step: Callable[[], None]) -> None:
    """A row that has ended leaves the batch, so that short answers do not cost as much as the longest."""
    tokens, mask = inputs["input_ids"], inputs["attention_mask"]
    positions = (mask.cumsum(dim=1) - 1).clamp_(min=0)
    cache, cache_argument = DynamicCache(config=network.config), _cache_argument(network)
    while rows := sampler.running:
        output = network(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{cache_argument: cache},
        )
        tokens = sampler.step(output.logits[:, -1].to(mask.device, torch.float32))[:, None]
        after_step()
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        positions = positions[:, -1:] + 1
        if 0 < len(sampler.running) < len(rows):
            running = set(sampler.running)
            kept = torch.tensor([line for line, row in enumerate(rows) if row in running], device=mask.device)
            cache.reorder_cache(kept)
            tokens, mask, positions = tokens[kept], mask[kept], positions[kept]


def decode_with_generate(
    network: Any, inputs: Inputs, sampler: Sampler, after_step: Callable[[], None], steps: int
) -> None:
    """Works for any model, through its own `generate`, which is left only one token to choose."""
    pad_token = network.generation_config.pad_token_id

    def pick(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens = torch.full((len(scores),), pad_token, device=scores.device)
        if rows := sampler.running:
            tokens[rows] = sampler.step(scores[rows])
            after_step()
        return torch.zeros_like(scores).scatter_(1, tokens[:, None], 1.0)

    def ended(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.full((len(ids),), not sampler.running, device=ids.device)

    network.generate(
        **inputs,
        max_new_tokens=steps,
        logits_processor=transformers.LogitsProcessorList([pick]),
        stopping_criteria=transformers.StoppingCriteriaList([ended]),
    )


def _cache_argument(network: Any) -> str:
    """transformers renamed it between the versions that Rowmill supports."""
    return "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
