"""DuckDB for the sorts and joins that must not grow memory with the dataset."""

import glob
from pathlib import Path

import duckdb

_MEMORY_LIMIT = "768MB"
# Each thread needs its own buffers, so many of them would not fit under the limit.
_MOST_THREADS = 4

PLAIN_PARQUET = {"compression": "none", "use_dictionary": False, "write_statistics": False}
"""For pyarrow, when it writes a scratch file that DuckDB reads once."""
PARQUET_TO_SORT = PLAIN_PARQUET | {"write_statistics": True}
"""The same, for rows that it sorts or joins: it holds integers in fewer bytes when it knows their range."""


def connect(scratch: Path) -> duckdb.DuckDBPyConnection:
    """An in-memory database that spills into `scratch`. Pass paths and values as parameters, never in the text."""
    database = duckdb.connect(
        config={
            "memory_limit": _MEMORY_LIMIT,
            "temp_directory": str(scratch / "spill"),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
    )
    database.execute(f"SET threads = least(current_setting('threads'), {_MOST_THREADS})")
    # In Jupyter without ipywidgets the bar is off already, and DuckDB refuses even to be told so.
    if database.execute("SELECT current_setting('enable_progress_bar')").fetchall() == [(True,)]:
        database.execute("SET enable_progress_bar = false")
    return database


def connect_without_files(scratch: Path, but: Path | None = None) -> duckdb.DuckDBPyConnection:
    """For SQL that users wrote. With one thread, rows keep their order, and sums of floats their last digits."""
    database = connect(scratch)
    database.execute("SET allowed_paths = ?", [[str(but), literal_path(but)] if but else []])
    database.execute(
        "SET threads = 1; SET preserve_insertion_order = true; SET python_enable_replacements = false;"
        "SET enable_external_access = false"
    )
    return database


def literal_path(path: Path) -> str:
    """DuckDB reads every path as a glob."""
    return glob.escape(str(path))
