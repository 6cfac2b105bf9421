"""One output format a file. A writer fills one file and returns how many cells it neutralised."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import pyarrow as pa

from rowmill.data.partition import Partition
from rowmill.data.writers import delimited, jsonl, parquet
from rowmill.job.formats import OutputOptions

Writer = Callable[[Iterable[Partition], pa.Schema, Path, OutputOptions], int]

WRITERS: dict[str, Writer] = {
    "jsonl": jsonl.write,
    "parquet": parquet.write,
    "csv": partial(delimited.write, delimiter=","),
    "tsv": partial(delimited.write, delimiter="\t"),
}
EXTENSIONS = {f".{format}": format for format in WRITERS} | {".ndjson": "jsonl"}
