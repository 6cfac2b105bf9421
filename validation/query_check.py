"""UnexpectedRowsExpectation, whose SQL Great Expectations runs only in a database. Here the database is DuckDB."""

from pathlib import Path

import pyarrow.parquet as pq

from rowmill._util import sql
from rowmill.validation.findings import Finding
from rowmill.validation.frames import Frames
from rowmill.validation.results import shown
from rowmill.validation.spill import literal_path

NAME = "unexpected_rows_expectation"


def unexpected_rows(frames: Frames, folder: Path) -> Finding:
    schema, file = frames.table.schema, folder / "batch.parquet"
    with pq.ParquetWriter(file, schema) as writer:
        for piece, _ in frames.table.pieces(schema.names):
            writer.write_table(piece)
    count, first = 0, ""
    with sql.connect(folder) as database:
        database.read_parquet(literal_path(file)).create_view("batch")
        # A suite may come from someone else: its query gets the table and no other file.
        database.execute("SET allowed_paths = ?", [[str(file), literal_path(file)]])
        database.execute("SET enable_external_access = false")
        query = frames.check.get("unexpected_rows_query").replace("{batch}", "batch")
        for rows in database.sql(query).to_arrow_reader(2_000):
            first = first or "".join(f", such as {shown(row)}" for row in rows.slice(0, 1).to_pylist())
            count += len(rows)
    return Finding(count == 0, f"the query returned {count:,} row{'' if count == 1 else 's'}{first}")
