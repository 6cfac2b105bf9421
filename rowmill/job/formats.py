from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from rowmill.job.section import Section

InputFormat = Literal[
    "csv", "tsv", "jsonl", "json", "parquet", "arrow", "excel", "delta", "documents", "images", "audio"
]
_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "bar": "|", "pipe": "|"}


class InputOptions(Section):
    """Settles what an input file leaves open. Ordinary files need none of these."""

    format: InputFormat | None = None
    """The format of every input file. documents, images and audio give a row for each file. Default: detected."""
    encoding: str | None = None
    """The encoding of text files, such as cp1251 or shift_jis. Default: detected."""
    delimiter: str | None = None
    """The character between CSV cells, or comma, semicolon, tab or bar. Default: detected."""
    quoting: Literal["standard", "backslash", "none"] | None = None
    """How a quote is written inside a CSV cell: doubled (standard), after a backslash, or as plain text (none)."""
    header_line: int | None = Field(default=None, ge=0)
    """The line that names the columns, from 1. 0 means none: they are column_1, column_2, ... Default: detected."""
    sheet: str | int | None = None
    """The worksheet to read, by name or by number from 1. Default: the only one that fits the job."""
    decimal_mark: Literal[".", ","] | None = None
    """The decimal mark in the number columns of input_schema. With a point, 1,234 is 1234; with a comma, 1.234."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """Whether 01/02/2024 in a declared date column is in February (dmy) or in January (mdy)."""
    max_record_mb: int = Field(default=64, ge=1, le=1024)
    """The size of the largest record in a text file, or of a document's text, in MiB."""
    source_column: str | None = None
    """Adds a column of this name, with the file that each row came from."""
    table: str | None = None
    """The database table or view to read, as name or schema.name."""
    query: str | None = None
    """Instead of a table: a SQL query, which the database runs."""
    config: str | None = None
    """The config of a dataset on the Hugging Face Hub. Default: its default one."""
    split: str | None = None
    """The split of a Hugging Face dataset. Default: its only one."""
    version: str | int | None = None
    """A Delta table's version, or a Hub dataset's commit, tag or branch. Default: the latest."""

    @field_validator("source_column", "table", "query", "config", "split", "version")
    @classmethod
    def _take_an_emptied_field_as_unset(cls, value: str | int | None) -> str | int | None:
        return None if value == "" else value

    @model_validator(mode="after")
    def _refuse_two_sources(self) -> Self:
        if self.table and self.query:
            raise ValueError("table and query both say what to read. Keep one.")
        return self

    @field_validator("delimiter")
    @classmethod
    def _take_one_character(cls, value: str | None) -> str | None:
        value = _DELIMITERS.get(value.lower(), value) if value else None
        if value is not None and (len(value) != 1 or value in '"\r\n'):
            raise ValueError("give one character other than a quote, or comma, semicolon, tab or bar.")
        return value

    @field_validator("encoding")
    @classmethod
    def _take_a_known_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError(f"there is no encoding {value}. Use a name such as utf-8, cp1252 or shift_jis.") from None
        return value or None


class OutputOptions(Section):
    """How the output is written."""

    format: Literal["jsonl", "parquet", "csv", "tsv", "delta"] = "jsonl"
    """The format of a folder's parts, or delta for a Delta table. A file's format follows its extension."""
    table: str | None = None
    """The table to replace when the output is a database, as name or schema.name."""
    part_rows: int = Field(default=100_000, ge=1)
    """Rows in each part when the output is a folder."""
    neutralise_formulas: bool = True
    """In CSV and TSV, put an apostrophe before a cell that a spreadsheet would run as a formula."""
