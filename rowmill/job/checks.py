from typing import Any, Literal

from pydantic import Field

from rowmill.job.section import Section


class Checks(Section):
    """What the input must satisfy before a model loads, and the output before it is published."""

    input: list[dict[str, Any] | str] | str = Field(default_factory=list)
    """Great Expectations expectations as {type, kwargs}, names of ready suites, or paths of saved suites."""
    output: list[dict[str, Any] | str] | str = Field(default_factory=list)
    """The same, for the input's columns together with the added ones."""
    max_failed_fraction: float = Field(0.01, ge=0, le=1)
    """The output is not published when more than this share of its rows failed."""
    on_invalid: Literal["refuse", "mark"] = "refuse"
    """Whether a broken record, or a row that breaks an input check, refuses the input or becomes a failed row."""
