"""The steps that ask no model. Each is known by its one field of the same name."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from rowmill.job.section import Section


def _as_text(value: Any) -> Any:
    """YAML reads the expressions `1` and `true` as a number and a boolean."""
    return str(value) if isinstance(value, int | float) else value


Expression = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(_as_text)]


class TableStepFields(Section):
    kind: ClassVar[str]


class Compute(TableStepFields):
    """Adds a column."""

    kind = "compute"
    name: str = Field(min_length=1)
    """The column."""
    compute: Expression
    """Its value, as an expression."""


class Filter(TableStepFields):
    """Drops rows."""

    kind = "filter"
    filter: Expression
    """The condition for a row to stay."""
    name: str | None = None
    """What summaries call the step. Default: filter."""


class Split(TableStepFields):
    """Gives a row for each part of a text."""

    kind = "split"
    name: str = Field(min_length=1)
    """The parts' column."""
    split: Expression
    """A column of text, or an expression that gives text."""
    size: int = Field(ge=1)
    """The most tokens in a part."""
    overlap: int = Field(default=0, ge=0)
    """The most tokens that a part repeats from the end of the one before."""
    tokenizer: str | None = None
    """A Hugging Face name or a folder. Default: that of the next step's model, or for a server an estimate."""

    @model_validator(mode="after")
    def _refuse_standing_still(self) -> Self:
        if self.overlap >= self.size:
            raise ValueError(f"overlap ({self.overlap}) must be less than size ({self.size}). Lower it.")
        return self


class Explode(TableStepFields):
    """Gives a row for each item of a list."""

    kind = "explode"
    name: str = Field(min_length=1)
    """The items' column."""
    explode: Expression
    """A column of lists, or an expression that gives a list."""


class Collect(TableStepFields):
    """Goes back to the rows that were split or exploded, with the columns added since as lists."""

    kind = "collect"
    collect: str = Field(min_length=1)
    """The name of that split or explode step."""
    name: str | None = None
    """What summaries call the step. Default: collect, and that name."""


TABLE_STEPS: dict[str, type[TableStepFields]] = {step.kind: step for step in (Compute, Filter, Split, Explode, Collect)}
