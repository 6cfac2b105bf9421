"""What every kind of input is refused for, or has a row failed for."""

from collections.abc import Callable, Collection
from dataclasses import replace

import pyarrow as pa

from rowmill.data.names import loose
from rowmill.data.readers.base import MOST_COLUMNS, RowGroup
from rowmill.data.schema import Columns
from rowmill.data.table_writer import TableWriter
from rowmill.errors import BadJob, InputRefused
from rowmill.job.settings import InputSettings

# These say how input_schema reads text, wherever the text came from.
_FOR_ANY_INPUT = {"decimal_mark", "date_order"}


def refuse_other_options(settings: InputSettings, used: Collection[str], kind: str) -> None:
    """`kind` follows "the input is"."""
    if given := sorted(settings.options.model_dump(exclude_defaults=True).keys() - _FOR_ANY_INPUT - set(used)):
        raise BadJob(f"input_options.{given[0]}: it has no effect, since the input is {kind}. Leave it out.")


def allow_no_rows(writer: TableWriter, settings: InputSettings, columns: list[str], refusal: str) -> None:
    """An input that does not say which columns it has is taken to have these, of no type."""
    if not settings.allow_empty:
        raise InputRefused(f"{refusal} To publish an empty output instead, set allow_empty to true.")
    if columns:
        names = {loose(name): name for name in reversed(columns)}
        writer.columns.see_table(pa.table({name: pa.nulls(0) for name in reversed(names.values())}))


def refuse_too_wide(columns: Columns, name: str) -> None:
    if len(columns) > MOST_COLUMNS:
        remedy = "Put keys that vary from row to row inside one field."
        raise InputRefused(f"{name}: there are more than {MOST_COLUMNS:,} columns. {remedy}")


def refuse_broken(row_group: RowGroup, place: Callable[[int], str]) -> None:
    if row_group.broken:
        first = min(row_group.broken)
        raise InputRefused(row_group.broken[first].refusal(place(row_group.lines[first])))


def with_failures(row_group: RowGroup, place: Callable[[int], str]) -> RowGroup:
    """Makes a failed row of each broken record."""
    failures = {index: broken.failure(place(row_group.lines[index])) for index, broken in row_group.broken.items()}
    return replace(row_group, failures=failures)
