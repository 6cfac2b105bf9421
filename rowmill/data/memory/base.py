"""What the files of all the libraries share."""

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rowmill.data.names import match_column
from rowmill.errors import RowmillError


@dataclass(frozen=True)
class Reading:
    """What a job wants from its rows."""

    name: str
    """For messages, as in `<pandas DataFrame>`."""
    limit: int | None
    columns: Sequence[str]
    """The columns that the job names, as it spells them."""
    any_column_may_be_used: bool

    def used(self, names: Sequence[str]) -> set[str]:
        """Those of the input's columns that the job may read."""
        if self.any_column_may_be_used:
            return set(names)
        return {name for column in self.columns if (name := match_column(column, names)) is not None}


class Original:
    """What a table does not hold of the caller's rows, such as an index, dtypes or Python objects.

    This one holds nothing, as for a file or a stream. A library's subclass holds a copy that the caller cannot change.
    """

    def index_names(self) -> list[str]:
        """The named parts of an index that no column repeats."""
        return []

    def objects(self, rows: int) -> dict[str, list[Any]]:
        """The caller's own cells in the first `rows` rows, for the columns that are held as Python objects."""
        return {}


def is_instance(value: object, library: str, *classes: str) -> bool:
    """Imports nothing: a value cannot come from a library that was never imported."""
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in classes)


def imported(library: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise RowmillError(f"{needed_by} needs {library}, which is not installed. Run: pip install {library}") from None


def column_name(label: object) -> str:
    """A table's columns are named by text, while a frame's labels and a dict's keys can be anything."""
    return str(label).encode(errors="backslashreplace").decode()
