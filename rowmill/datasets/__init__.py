"""Datasets in and out: any input becomes a Snapshot, and any Snapshot can be exported."""

from rowmill.datasets.batch import Batch
from rowmill.datasets.export import Exported, export, output_format
from rowmill.datasets.ingest import ingest
from rowmill.datasets.names import match_column
from rowmill.datasets.recorder import from_records
from rowmill.datasets.schema import JSON
from rowmill.datasets.snapshot import Snapshot
from rowmill.datasets.sources import input_folder, is_single_file, stem, would_read

__all__ = [
    "JSON",
    "Batch",
    "Exported",
    "Snapshot",
    "export",
    "from_records",
    "ingest",
    "input_folder",
    "is_single_file",
    "match_column",
    "output_format",
    "stem",
    "would_read",
]
