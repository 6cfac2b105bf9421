"""The input formats, each in a module of its own. A reader turns a Source into RowGroups."""

import codecs
from collections.abc import Callable, Generator
from functools import partial

from rowmill.data.readers import arrow, delimited, excel, json, parquet
from rowmill.data.readers.base import RowGroup
from rowmill.data.readers.source import Source
from rowmill.errors import InputRefused

Reader = Callable[[Source], Generator[RowGroup, None, None]]

# Each format's reader and extensions.
FORMATS: dict[str, tuple[Reader, str]] = {
    "csv": (partial(delimited.read, usual=","), ".csv .psv"),
    "tsv": (partial(delimited.read, usual="\t"), ".tsv .tab .txt"),
    "jsonl": (json.read_lines, ".jsonl .ndjson .jsonlines"),
    "json": (json.read_document, ".json"),
    "parquet": (parquet.read, ".parquet .parq .pq"),
    "arrow": (arrow.read, ".arrow .arrows .feather .ipc"),
    "excel": (excel.read, ".xlsx .xlsm .xls"),
}
EXTENSIONS = {extension: name for name, (_, extensions) in FORMATS.items() for extension in extensions.split()}

_SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"PK\x03\x04": "excel",
    b"\xd0\xcf\x11\xe0": "excel",
}
_JSON_STARTS = (b'{"', b"{\n", b"[{", b"[\n")


def reader_for(source: Source, extension: str) -> Reader:
    """By input_options.format, else by what the first bytes prove, else by the extension."""
    head = source.head()
    name = source.options.format or _format_by_signature(head)
    if name is None and (extension == ".txt" or extension not in EXTENSIONS) and _looks_like_json(head):
        name = "json"
    name = name or EXTENSIONS.get(extension)
    if name is None:
        remedy = f"Set input_options.format to one of {', '.join(FORMATS)}."
        raise InputRefused(f"{source.name}: its name does not say what format it has. {remedy}")
    reader, _ = FORMATS[name]
    return reader


def _format_by_signature(head: bytes) -> str | None:
    return next((name for signature, name in _SIGNATURES.items() if head.startswith(signature)), None)


def _looks_like_json(head: bytes) -> bool:
    return head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(_JSON_STARTS)
