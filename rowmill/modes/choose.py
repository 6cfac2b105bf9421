"""One of the job's `choices`, with the probability of each."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from rowmill._util.humanize import count
from rowmill.job.settings import ModeSettings, RequestSettings
from rowmill.modes.prompted import Prompted
from rowmill.store.answers import TOKEN_DETAILS
from rowmill.types import Model

MAIN, CHEAP = "main", "cheap"
_TYPES = {"probabilities": pa.list_(pa.float32()), "confidence": pa.float32(), "source": pa.string()}
_LITTLE_MASS = 0.25
_SHARE_WORTH_A_WARNING = 0.1


def cheap_payload(label: str, probabilities: Sequence[float]) -> bytes:
    """What `Choose.read` takes for a row that a cascade's cheap model labelled."""
    return orjson.dumps({"label": label, "probabilities": probabilities, "source": CHEAP})


def label_in(payload: bytes) -> str:
    return orjson.loads(payload)["label"]


class Choose(Prompted):
    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        self.key_settings = {"choices": list(settings.requests.choices)}
        self._more = self.more_fields(settings)
        self._set_fields(pa.string(), _TYPES | dict.fromkeys(TOKEN_DETAILS, pa.int64()))

    @classmethod
    def more_fields(cls, settings: ModeSettings) -> list[str]:
        source = ["source"] if settings.has_cascade else []
        return ["probabilities", "confidence", *source, *(TOKEN_DETAILS if settings.token_details else ())]

    @classmethod
    def tokens_per_sample(cls, requests: RequestSettings) -> int:
        return 1

    def read(self, payload: bytes) -> tuple[Any, ...]:
        answer = orjson.loads(payload)
        probabilities, mass = answer["probabilities"], answer.get("mass")
        answer["confidence"] = max(probabilities) if probabilities else None
        if answer.setdefault("source", MAIN) == MAIN:
            counts = self.observed.counts
            counts["answers"] += 1
            counts["without probabilities"] += probabilities is None
            counts["little mass"] += mass is not None and mass < _LITTLE_MASS
        return answer["label"], *map(answer.get, self._more)

    def token_details(self, payload: bytes) -> dict[str, Any]:
        return orjson.loads(payload)

    def answer_warnings(self) -> list[str]:
        column, warnings = self.settings.output_column, []
        counts = self.observed.counts
        if without := counts["without probabilities"]:
            warnings.append(
                f"The server gave no log probabilities for {count(without, 'row')}, whose labels "
                f"come from constrained decoding and whose {column}_confidence is null."
            )
        if (little := counts["little mass"]) > _SHARE_WORTH_A_WARNING * counts["answers"]:
            warnings.append(
                f"In {little:,} of {count(counts['answers'], 'row')} of {column}, the labels hold under "
                f"{_LITTLE_MASS:.0%} of the model's probability: it would rather start otherwise, as by thinking, so "
                "they may be poor. List the labels in the prompt, ask for one alone, and turn its thinking off."
            )
        return warnings

    @property
    def summarised_columns(self) -> list[str]:
        return [self.settings.output_column, f"{self.settings.output_column}_confidence"]

    def openai_response(self, answer: dict[str, Any]) -> Any:
        return self._chat_completion([{"content": answer["output"]}], answer)
