"""One input format a file. A reader turns a Source into RowGroups."""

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


def reader_for(source: Source, extension: str) -> Reader:
    """By input_options.format, else by what the first bytes prove, else by the extension."""
    head = source.head()
    proven = next((name for signature, name in _SIGNATURES.items() if head.startswith(signature)), None)
    name = source.options.format or proven or EXTENSIONS.get(extension)
    if name is None or (extension == ".txt" and not source.options.format and not proven):
        name = (
            "json" if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b'{"', b"{\n", b"[{", b"[\n")) else name
        )
    if name is None:
        remedy = f"Set input_options.format to one of {', '.join(FORMATS)}."
        raise InputRefused(f"{source.name}: its name does not say what format it has. {remedy}")
    return FORMATS[name][0]
