"""Datasets in and out: any input becomes a Table, and any Table can be exported or given back in memory."""

from rowmill.data.export import Exported, export, output_format
from rowmill.data.file_names import stem
from rowmill.data.ingest import ingest
from rowmill.data.input_place import input_folder, single_file, would_read
from rowmill.data.memory.arrow import to_arrow
from rowmill.data.memory.base import Original
from rowmill.data.memory.dicts import to_list
from rowmill.data.memory.hugging_face import to_dataset
from rowmill.data.memory.kinds import check_in_memory_kind, remember
from rowmill.data.memory.pandas_frames import to_pandas
from rowmill.data.memory.polars_frames import to_polars
from rowmill.data.names import match_column
from rowmill.data.partition import Partition, Status
from rowmill.data.schema import JSON
from rowmill.data.table import Table
from rowmill.data.table_writer import from_records
from rowmill.data.taken import TakenTable, Taker, ancestor_ids, first_rows

__all__ = [
    "JSON",
    "Exported",
    "Original",
    "Partition",
    "Status",
    "Table",
    "TakenTable",
    "Taker",
    "ancestor_ids",
    "check_in_memory_kind",
    "export",
    "first_rows",
    "from_records",
    "ingest",
    "input_folder",
    "match_column",
    "output_format",
    "remember",
    "single_file",
    "stem",
    "to_arrow",
    "to_dataset",
    "to_list",
    "to_pandas",
    "to_polars",
    "would_read",
]
