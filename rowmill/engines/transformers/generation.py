"""Batched text generation."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import transformers

from rowmill.engines.transformers import decoding
from rowmill.engines.transformers.checkpoint import Checkpoint
from rowmill.engines.transformers.completion import Completion
from rowmill.engines.transformers.devices import free_memory
from rowmill.engines.transformers.options import Options
from rowmill.engines.transformers.prompts import TextPrompts, VisionPrompts
from rowmill.engines.transformers.runner import Early, Row, Runner
from rowmill.engines.transformers.sampler import Sampler
from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.errors import BadJob, RowError, require
from rowmill.job import Job
from rowmill.job.sampling import Sampling
from rowmill.types import Answer, Model, Request

_MOST_ROWS = {"cpu": 64, "mps": 64, "cuda": 256}
_MOST_IMAGE_ROWS = {"cpu": 2, "mps": 4, "cuda": 32}
# Past this, a CPU gains nothing from a larger batch, and the first answers only come later.
_MOST_CPU_TOKENS = 24_576


class Generator(Runner):
    def __init__(self, job: Job, model: Model, options: Options, stopping: threading.Event) -> None:
        self._job = job
        self.checkpoint = checkpoint = Checkpoint(model, options, stopping)
        auto_class = _auto_class(checkpoint, job)
        checkpoint.load(auto_class, "generate text")
        network, tokenizer = checkpoint.network, checkpoint.tokenizer
        own = network.generation_config
        self._end_tokens = list(dict.fromkeys([*_listed(tokenizer.eos_token_id), *_listed(own.eos_token_id)]))
        pad_token = [*_listed(tokenizer.pad_token_id), *self._end_tokens, 0][0]
        if pad_token >= network.get_input_embeddings().weight.shape[0]:
            pad_token = 0
        # `generate` fills every unset option from the model's own, which hold a temperature, beams and penalties.
        network.generation_config = transformers.GenerationConfig(
            pad_token_id=pad_token,
            bos_token_id=own.bos_token_id,
            decoder_start_token_id=own.decoder_start_token_id,
            forced_bos_token_id=own.forced_bos_token_id if job.output_schema is None else None,
        )
        sees = auto_class is transformers.AutoModelForImageTextToText
        self._prompts = (VisionPrompts if sees else TextPrompts)(job, checkpoint, pad_token)
        self._shrinks = not sees and decoding.can_shrink(network)
        self._decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._vocabulary = checkpoint.config.get_text_config(decoder=True).vocab_size
        self._grammar = None
        if job.output_schema is not None:
            require("output_schema on the transformers engine", "transformers", "llguidance")
            from rowmill.engines.transformers.grammar import Grammar

            self._grammar = Grammar(job.output_schema, tokenizer, self._vocabulary, self._end_tokens)

    def tokens_that_fit(self) -> int:
        checkpoint = self.checkpoint
        # A CPU that runs out kills the process instead of raising an error, so it gets the wider margin.
        memory = free_memory(checkpoint.device) * (0.8 if checkpoint.device.type == "cuda" else 0.4)
        return max(1, int(memory // (checkpoint.cache_bytes() + checkpoint.activation_bytes())))

    def limits(self) -> BatchLimits:
        kind, tokens = self.checkpoint.device.type, self.tokens_that_fit()
        rows = (_MOST_IMAGE_ROWS if self._job.image_column else _MOST_ROWS).get(kind, 8)
        if kind == "cpu":
            return BatchLimits(rows, min(tokens, _MOST_CPU_TOKENS), padding=0.15, free_padding=256)
        return BatchLimits(rows, tokens, padding=0.4, free_padding=4096)

    def prepare(self, requests: list[Request]) -> Sequence[list[Row] | RowError]:
        return [self._rows(request) for request in requests]

    def run(self, rows: list[Row], early: Early) -> Sequence[Answer | RowError]:
        return self._generate(rows, self._job.sampling, early)

    def rehearse(self, rows: list[Row]) -> None:
        steps = self._job.sampling.max_tokens
        if type(rows[0].prompt) is list and not self.checkpoint.config.is_encoder_decoder:
            # As part of the prompt, the answer's tokens fill the same cache without a step for each.
            rows, steps = [Row(row.length, row.prompt[:1] * (steps - 1) + row.prompt) for row in rows], 1
        to_the_end = {"max_tokens": steps, "ignore_eos": True, "stop": []}
        self._generate(rows, self._job.sampling.model_copy(update=to_the_end), lambda row, answer: None)

    def _rows(self, request: Request) -> list[Row] | RowError:
        try:
            prompt, length = self._prompts.read(request)
        except RowError as error:
            return error
        sampling, seed = self._job.sampling, request.seed
        return [
            Row(length + sampling.max_tokens, prompt, None if seed is None else seed + i) for i in range(sampling.n)
        ]

    def _generate(self, rows: list[Row], sampling: Sampling, early: Early) -> list[Answer | RowError]:
        network = self.checkpoint.network
        inputs, prompts = self._prompts.batch([row.prompt for row in rows])
        continues = not network.config.is_encoder_decoder
        completions = [Completion(sampling, self._decode, self._end_tokens, ids, continues) for ids in prompts]
        sampler = Sampler(sampling, completions, [row.seed for row in rows], self._end_tokens, self._grammar)
        unreported = set(sampler.live)

        def report() -> None:
            for index in unreported.difference(sampler.live):
                unreported.remove(index)
                if isinstance(result := completions[index].result, Answer):
                    early(rows[index], result)

        if self._shrinks:
            decoding.decode_shrinking(network, inputs, sampler, report)
        else:
            decoding.decode_whole(network, inputs, sampler, report, sampling.max_tokens)
        return [cast(Answer | RowError, completion.result) for completion in completions]


def _auto_class(checkpoint: Checkpoint, job: Job) -> Any:
    config = checkpoint.config
    writes = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if job.image_column or (sees and not writes):
        return transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    # BERT's family would load, and write nonsense.
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        raise BadJob(f"{checkpoint.name} is an encoder and cannot generate text. Did you mean mode classify or embed?")
    return transformers.AutoModelForCausalLM


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else list(tokens)
