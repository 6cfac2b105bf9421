from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rowmill.job.section import Section

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64", "BYTES"
]
_Shape = list[Annotated[int, Field(ge=-1)]]


class InputTensor(Section):
    """One of the model's inputs."""

    name: str = Field(min_length=1)
    """The model's name for it."""
    columns: list[str] = Field(default_factory=list)
    """The columns that fill it, in the model's order. Default: the column of its name."""
    datatype: Datatype | None = None
    """Default: the metadata's, else tensors.datatype, else by its columns' types."""
    shape: _Shape | None = None
    """The shape of one row, with -1 for any length. Default: the metadata's, else that of the cells."""
    content_type: str | None = None
    """How MLServer decodes this input: np, str, base64, datetime. Default: str for text."""


class OutputTensor(Section):
    """One of the model's outputs."""

    name: str = Field(min_length=1)
    """The model's name for it."""
    datatype: Datatype | None = None
    """Gives its column a type. Default: the metadata's; without either, the column holds JSON."""
    shape: _Shape | None = None
    """The shape of one row, with -1 for any length. Default: the metadata's, else a single value."""


class Tensors(Section):
    """For predict: how columns become the model's inputs, and which outputs to keep."""

    columns: list[str] = Field(default_factory=list)
    """The input columns, in the model's order. Default: those that its metadata names, else all."""
    layout: Literal["auto", "matrix", "columns"] = "auto"
    """One matrix of all the columns, or one input for each. auto goes by the metadata and the columns' types."""
    datatype: Datatype | None = None
    """The datatype of the inputs, such as FP32. Default: the metadata's, else by the columns' types."""
    content_type: Literal["np", "pd", "str"] | None = None
    """What MLServer hands to the model: an array, a DataFrame or a list of texts. Default: what fits the inputs."""
    inputs: list[InputTensor] = Field(default_factory=list)
    """Instead of columns and layout, each input in full: {name, columns, datatype, shape, content_type}."""
    outputs: list[OutputTensor] = Field(default_factory=list)
    """The outputs to ask for, each a name, such as predict_proba, or {name, datatype, shape}. Default: the model's."""
    version: str | None = None
    """The model's version. Default: the one that the server chooses."""
    use_metadata: bool = True
    """Ask the server what the model takes and gives, and check the job against that."""

    @field_validator("columns", "inputs", "outputs", mode="before")
    @classmethod
    def _take_one_or_many(cls, given: Any, info: Any) -> Any:
        entries = given if isinstance(given, list | tuple) else [] if given in (None, "") else [given]
        if info.field_name == "columns":
            return [str(entry) if type(entry) is int else entry for entry in entries]
        return [{"name": entry} if isinstance(entry, str) else entry for entry in entries]

    @field_validator("version", mode="before")
    @classmethod
    def _take_a_number(cls, given: Any) -> Any:
        return str(given) if type(given) is int else given or None

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.inputs and (self.columns or self.layout != "auto"):
            raise ValueError("inputs says in full what columns and layout say in short. Keep one of the two.")
        listed = {
            "columns": self.columns,
            "inputs": [tensor.name for tensor in self.inputs],
            "outputs": [tensor.name for tensor in self.outputs],
        }
        for field, names in listed.items():
            if repeated := [name for position, name in enumerate(names) if name in names[:position]]:
                raise ValueError(f"{field} has {repeated[0]} twice. Keep one.")
        if self.content_type == "pd" and self.layout == "matrix":
            raise ValueError("content_type pd makes a column of each input, so it cannot take a matrix. Remove layout.")
        return self
