"""Datasets in and out: any input becomes a Table, and any Table can be exported."""

from rowmill.data.export import Exported, export, output_format
from rowmill.data.ingest import ingest
from rowmill.data.input_files import input_folder, is_single_file, stem, would_read
from rowmill.data.names import match_column
from rowmill.data.partition import Partition, Status
from rowmill.data.schema import JSON
from rowmill.data.table import Table
from rowmill.data.table_writer import from_records

__all__ = [
    "JSON",
    "Exported",
    "Partition",
    "Status",
    "Table",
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
