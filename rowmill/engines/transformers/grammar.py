"""Holds decoding to `output_schema`, with llguidance."""

import json
from collections.abc import Sequence
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import torch

from rowmill.errors import BadJob

# Free white space lets a small model fill its whole answer with line breaks.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


class Grammar:
    def __init__(self, schema: dict[str, Any], tokenizer: Any, vocabulary: int, end_tokens: Sequence[int]) -> None:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_LAYOUT)
        try:
            tokens = llguidance.hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), list(end_tokens))
        except ValueError as error:
            raise BadJob(f"output_schema cannot be enforced with this model's tokenizer: {error}") from error
        self._start = llguidance.LLMatcher(tokens, grammar, log_level=0)
        if self._start.is_error():
            cause = self._start.get_error().strip().splitlines()[0]
            raise BadJob(f"output_schema cannot be enforced by the transformers engine: {cause}. Simplify it.")

    def start(self) -> llguidance.LLMatcher:
        return self._start.deep_copy()

    @staticmethod
    def forbidden(matchers: Sequence[llguidance.LLMatcher], scores: torch.Tensor) -> torch.Tensor:
        """Which of the scores are of tokens that cannot come next."""
        # llguidance's own torch helper needs a C++ compiler at run time.
        packed = np.stack([np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in matchers])
        allowed = np.unpackbits(packed, axis=1, count=scores.shape[1], bitorder="little")
        return torch.from_numpy(allowed).to(scores.device) == 0
