"""The column that `image_column` or `audio_column` names."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from rowmill.data.nan import nan_as_null
from rowmill.errors import RowError
from rowmill.job.settings import ModeSettings
from rowmill.media.resolver import File, Resolver
from rowmill.modes.prompt import find_column
from rowmill.types import INVALID_INPUT


class MediaColumn:
    def __init__(
        self, name: str, resolver: type[Resolver], settings: ModeSettings, schema: pa.Schema, scratch: Path
    ) -> None:
        self.name = find_column(settings.input.name, schema, name, f"{resolver.medium.name}_column is {name}")
        self._resolver = resolver(settings.images, settings.input, scratch)
        self._mode = settings.requests.mode

    def read_ahead(self, rows: list[dict[str, Any]]) -> None:
        self._resolver.read_ahead(map(self._cell, rows))

    def files(self, row: dict[str, Any]) -> list[File]:
        """Raises RowError."""
        return self._resolver.files(self._cell(row))

    def only_file(self, row: dict[str, Any]) -> File | None:
        """Raises RowError."""
        files = self.files(row)
        if len(files) > 1:
            raise RowError(
                INVALID_INPUT,
                f"{self.name} holds {len(files)} files, and mode {self._mode} takes one. "
                "Give each a row, as with an explode step.",
            )
        return files[0] if files else None

    def _cell(self, row: dict[str, Any]) -> Any:
        return nan_as_null(row.get(self.name))


def describe_file(digest: str) -> str:
    return f"the file whose SHA-256 starts with {digest[:12]}"
