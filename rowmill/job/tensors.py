from pydantic import Field

from rowmill.job.section import Section


class Tensors(Section):
    """For predict: how columns become the model's inputs, and which outputs to keep."""

    columns: list[str] = Field(default_factory=list)
    """The input columns, in the model's order."""
