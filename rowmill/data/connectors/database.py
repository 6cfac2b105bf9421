"""Which database an input or an output names."""

import os
from collections.abc import Mapping
from typing import Any

from rowmill._util.files import Location, options_for
from rowmill._util.urls import POSTGRESQL, SQLITE
from rowmill.data.connectors.postgresql import PostgreSql
from rowmill.data.connectors.sql import SqlTable
from rowmill.data.connectors.sqlite import Sqlite
from rowmill.errors import BadJob

_SQLITE_EXTENSIONS = (".db", ".db3", ".sqlite", ".sqlite3")


def database_at(
    path: str, table: str | None, storage_options: Mapping[str, Any], *, query: str | None = None, field: str = "input"
) -> SqlTable | None:
    """None if the path is no database's. Connects to nothing."""
    if POSTGRESQL.match(path):
        return PostgreSql(
            POSTGRESQL.sub("postgresql://", path), options_for("postgresql", storage_options), table, query
        )
    if path.startswith(SQLITE) or ("://" not in path and _is_sqlite_file(path)):
        return Sqlite(Location.of(path.removeprefix(SQLITE)), table, query)
    if table or query:
        raise BadJob(
            f"{field}_options.{'table' if table else 'query'}: it needs a database, which this {field} is not. "
            f"Name one as postgresql://host/database, as a local .db or .sqlite file, or as {SQLITE}path."
        )
    return None


def _is_sqlite_file(path: str) -> bool:
    """Hive names its folders so too."""
    return path.lower().endswith(_SQLITE_EXTENSIONS) and not os.path.isdir(os.path.expanduser(path))
