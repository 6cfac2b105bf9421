"""What a row says to the model: the job's template filled in, or one of its columns."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import orjson
import pyarrow as pa

from rowmill._util import jsontext
from rowmill._util.secrets import redact
from rowmill.data import Partition, match_column
from rowmill.errors import BadJob, InputRefused, RowError, did_you_mean
from rowmill.job import Job
from rowmill.modes.template import Template

DEFAULT_COLUMN = "input"
_NUMBERS = (int, float)
_SURROGATES = re.compile("[\ud800-\udfff]")


def wanted_columns(job: Job) -> list[str]:
    """The columns that the job names, as it spells them."""
    if job.prompt:
        names = Template(job.prompt).names
    else:
        names = [job.input_column or DEFAULT_COLUMN] if job.mode not in ("raw", "predict") else []
    return [*names, *(name for name in (job.image_column, job.body_column) if name)]


def find_column(job: Job, schema: pa.Schema, name: str, use: str, remedy: str = "") -> str:
    """The input's own spelling of a column. `use` says where the job names it."""
    found = match_column(name, schema.names)
    if found is None:
        hint = did_you_mean(name, schema.names) or f" {remedy or 'Name one of them.'}"
        raise InputRefused(f"{redact(job.input)}: {use}, but the columns are {', '.join(schema.names)}.{hint}")
    return found


def encode(body: Any) -> bytes:
    """Compact JSON. Half a surrogate pair, which no tokenizer takes, becomes U+FFFD."""
    try:
        return orjson.dumps(body)
    except TypeError:
        return jsontext.dumps(_without_surrogates(body))


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_surrogates(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_surrogates(inner) for inner in value]
    return _SURROGATES.sub("\ufffd", value) if isinstance(value, str) else value


class Prompt:
    def __init__(self, job: Job, schema: pa.Schema) -> None:
        self._template = Template(job.prompt) if job.prompt else None
        if self._template:
            self.columns = [find_column(job, schema, n, f"the prompt uses {{{{ {n} }}}}") for n in self._template.names]
            if not self.columns and not job.image_column:
                example = f"{{{{ {schema.names[-1]} }}}}"
                raise BadJob(f"prompt: it uses no column, so every row would ask the same. Put in one, as {example}.")
        else:
            name = job.input_column or DEFAULT_COLUMN
            use = f"input_column is {name}" if job.input_column else f"with no prompt, the column {name} is sent"
            self.columns = [find_column(job, schema, name, use, "Set input_column to one of them, or write a prompt.")]

    @property
    def fixed_start(self) -> str:
        """Text that every row's prompt starts with."""
        return self._template.fixed_start if self._template else ""

    def render(self, row: dict[str, Any]) -> str | list[Any] | None:
        """Text, or an input column's list as it is. None when all of its columns are empty."""
        values = [*map(row.get, self.columns)]
        for value in values:
            if (value and not value.isspace()) if type(value) is str else (value is not None and value != []):
                break
        else:
            if values:
                return None
        if self._template:
            return self._template.render(values)
        if isinstance(value, dict | bytes):
            raise RowError("invalid input", f"{self.columns[0]} is not text, a list of messages or a list of token ids")
        return value if isinstance(value, str | list) else str(value)

    def render_plain(self, batch: Partition) -> tuple[Sequence[int], Iterable[str]]:
        """The positions of unmarked rows whose columns all hold text or a number, and what `render` gives them."""
        fill = self._template.fill if self._template else str
        if fill is None or not self.columns:
            return (), ()
        if any(pa.types.is_nested(batch.schema.field(name).type) for name in self.columns):
            return (), ()  # Messages and token ids are left to `render`, and are costly to convert twice.
        columns = [batch.values(name) for name in self.columns]
        positions = [at for at in range(len(batch)) if at not in batch.failures]
        for column in columns:
            positions = [
                at
                for at in positions
                if ((value and not value.isspace()) if type(value := column[at]) is str else type(value) in _NUMBERS)
            ]
        return positions, map(fill, *([column[at] for at in positions] for column in columns))

    def render_blank(self) -> str:
        """What is left of the prompt when its columns are empty."""
        return self._template.render([None] * len(self.columns)) if self._template else ""
