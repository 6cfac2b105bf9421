"""Mode predict on the python engine: columns in, and whatever the function returns out."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from rowmill._util import jsontext
from rowmill.data import JSON
from rowmill.data.nan import is_nan
from rowmill.data.schema import Columns
from rowmill.engines.python.frames import to_body
from rowmill.errors import BadJob
from rowmill.job.settings import ModeSettings
from rowmill.modes.base import Mode, RenderedRequest
from rowmill.modes.prompt import find_column, is_blank
from rowmill.modes.structured import Structure
from rowmill.types import Model


class Function(Mode):
    """Without an output_schema, its column has no type until the answers are there."""

    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        if settings.input_column and settings.tensors.columns:
            raise BadJob("input_column and tensors.columns both say what the function takes. Keep one.")
        field = "input_column is" if settings.input_column else "tensors.columns has"
        # The frame spells them as the job does, which is what the function knows.
        self._sources = {
            name: find_column(settings.input.name, schema, name, f"{field} {name}")
            for name in self.wanted_columns(settings) or schema.names
        }
        self.columns = list(self._sources.values())
        self.key_settings = {}
        output_schema = settings.requests.output_schema
        self._structure = Structure(output_schema) if output_schema is not None else None
        self.fields = [pa.field(settings.output_column, self._structure.type if self._structure else pa.null())]

    @classmethod
    def wanted_columns(cls, settings: ModeSettings) -> list[str]:
        return [settings.input_column] if settings.input_column else settings.tensors.columns

    @classmethod
    def reads_only_wanted_columns(cls, settings: ModeSettings) -> bool:
        return bool(cls.wanted_columns(settings))

    def render(self, row: dict[str, Any]) -> RenderedRequest | None:
        values = {name: None if is_nan(value := row.get(column)) else value for name, column in self._sources.items()}
        if all(map(is_blank, values.values())):
            return None
        body = to_body(values)
        # Longest first: neighbours need little padding, and a batch that is too large shows at the start.
        return RenderedRequest(body, rank=-len(body))

    def settle_types(self, payloads: Iterable[list[bytes]]) -> None:
        if self._structure is None:
            seen, name = Columns(), self.settings.output_column
            seen.see_records([{name: None}], surrogates=False)
            for some in payloads:
                seen.see_records([{name: jsontext.loads(payload)} for payload in some], surrogates=True)
            self.fields = list(seen.schema())

    def read(self, payload: bytes) -> tuple[Any, ...]:
        if payload == b"null":
            return (None,)
        if self._structure:
            return (self._structure.parse(payload.decode()),)
        value = jsontext.loads(payload)
        return (jsontext.dumps(value) if self.fields[0].type == JSON else value,)
