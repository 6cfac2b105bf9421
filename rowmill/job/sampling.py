from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from rowmill.job.section import Section

ONLY_WHEN_SAMPLING = ("n", "top_p", "top_k", "min_p")
LEFT_OUT_BY_NULL = ("max_tokens", "temperature", "seed")
"""Rowmill sends a server these unasked, so for them null is not the same as the default."""


class Sampling(Section):
    """How text is generated. The defaults are the same on every engine, whatever the model's own are."""

    max_tokens: int | None = Field(default=256, ge=1)
    """The most tokens in an answer: 256 unless set. null leaves it to the server."""
    temperature: float | None = Field(default=0.0, ge=0, allow_inf_nan=False)
    """0, the default, always takes the likeliest token; higher is more varied. null leaves it to the server."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Sample only from the likeliest tokens that add up to this probability."""
    top_k: int | None = Field(default=None, ge=1)
    """Sample only from this many of the likeliest tokens."""
    min_p: float | None = Field(default=None, ge=0, le=1)
    """Sample only from tokens that are at least this share as likely as the likeliest."""
    repetition_penalty: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Above 1, tokens that are already in the prompt or the answer are less likely."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Taken off the logit of each token that is already in the answer."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Taken off a token's logit once for each time that it appears in the answer."""
    n: int = Field(default=1, ge=1)
    """Answers for each row. Above 1, the output column is a list."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """An answer ends before the first of these texts."""
    seed: int | None = None
    """Each sampled request gets its own seed, derived from this one. With null, a server is sent no seed."""
    min_tokens: int = Field(default=0, ge=0)
    """An answer cannot end before this many tokens."""
    ignore_eos: bool = False
    """Go on past the model's end-of-text token."""
    logprobs: int | None = Field(default=None, ge=0, le=20)
    """Adds a column of each token's log probability, with this many of the likeliest tokens in its place."""

    @property
    def token_limit(self) -> int:
        """`max_tokens`, or 0 where that is left to the server."""
        return self.max_tokens or 0

    @property
    def asks_for_greedy(self) -> bool:
        """Whether the job itself sets temperature 0, which is also the default."""
        return self.is_given("temperature") and self.temperature == 0

    def is_given(self, name: str) -> bool:
        """Whether the job has the field, be it at its default."""
        return name in self.model_fields_set

    def as_given(self) -> dict[str, Any]:
        """The fields that make an equal Sampling, also in what a server may be spared."""
        return self.model_dump(exclude_defaults=True) | self.model_dump(include={*LEFT_OUT_BY_NULL}, exclude_unset=True)

    def asked_for(self) -> dict[str, Any]:
        """Those of `as_given` that a server is sent."""
        return {name: value for name, value in self.as_given().items() if value is not None}

    @field_validator(*LEFT_OUT_BY_NULL, mode="before")
    @classmethod
    def _take_null_from_a_flag(cls, value: Any) -> Any:
        return None if value == "null" else value

    @field_validator("logprobs", mode="before")
    @classmethod
    def _take_a_switch(cls, value: Any) -> Any:
        return {"true": 0, "false": None}.get(str(value).lower(), value)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or []

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}). Change one.")
        for name in ONLY_WHEN_SAMPLING:
            if self.temperature == 0 and getattr(self, name) not in (None, 0, 1):
                raise ValueError(
                    f"{name} is for sampling, but temperature 0 always takes the likeliest token. "
                    f"Raise temperature, or remove {name}."
                )
        return self
