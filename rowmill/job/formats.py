from typing import Literal

from pydantic import Field

from rowmill.job.section import Section


class InputOptions(Section):
    """Settles what an input file leaves open. Ordinary files need none of these."""

    format: str | None = None
    """csv, tsv, jsonl, json, parquet, arrow or excel. Default: by the file's extension."""


class OutputOptions(Section):
    """How the output is written."""

    format: Literal["jsonl", "parquet", "csv", "tsv"] = "jsonl"
    """The format of the parts when the output is a folder. A file's format follows its extension."""
    part_rows: int = Field(100_000, ge=1)
    """Rows in each part when the output is a folder."""
    neutralise_formulas: bool = True
    """In CSV and TSV, put an apostrophe before a cell that a spreadsheet would run as a formula."""
