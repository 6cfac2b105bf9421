"""From a classifier's logits to its answer, in the same way on every engine."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rowmill.errors import RowError
from rowmill.types import Classification, Failure

OVERFLOW = Failure("model error", "its output is not a finite number. Set engine_options.dtype to float32.")


class Labels:
    """Takes the model's `config.json`. Probabilities follow transformers' text-classification pipeline."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._names = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
        self._problem = config.get("problem_type")

    def classify(self, logits: np.ndarray) -> list[Classification | RowError]:
        """One for each line of float32 logits."""
        with np.errstate(all="ignore"):
            probabilities = self._probabilities(logits)
        lines = zip(logits.argmax(axis=1).tolist(), logits, probabilities, np.isfinite(logits).all(axis=1), strict=True)
        return [
            Classification(self._names.get(best, f"LABEL_{best}"), line, chances) if finite else RowError(*OVERFLOW)
            for best, line, chances, finite in lines
        ]

    def _probabilities(self, logits: np.ndarray) -> Any:
        if self._problem == "regression":
            return [None] * len(logits)
        if self._problem == "multi_label_classification" or logits.shape[1] == 1:
            return 1 / (1 + np.exp(-logits))
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)
