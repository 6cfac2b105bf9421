"""Reads rows in memory as row groups that are ready to be written."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from rowmill.data.memory.base import Reading
from rowmill.data.memory.kinds import kind_of
from rowmill.data.readers.base import RowGroup
from rowmill.data.schema import with_leaves
from rowmill.errors import BadJob, InputRefused
from rowmill.job.formats import InputOptions
from rowmill.job.settings import InputSettings

# These say how input_schema reads text, wherever the text came from.
_OPTIONS_FOR_ANY_INPUT = {"decimal_mark", "date_order"}
# By id, because an extension type cannot be a dict's key.
_WITHOUT_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_FEW_CATEGORIES = 256


def read_in_memory(
    value: object, settings: InputSettings, limit: int | None, columns: Sequence[str]
) -> Iterator[RowGroup]:
    """Rows are numbered from 0, as Python numbers them."""
    kind = kind_of(value)
    _refuse_file_options(settings.options, settings.name)
    rows = 0
    for whole in kind.read(value, Reading(settings.name, limit, columns, settings.any_column_may_be_used)):
        if isinstance(whole.rows, pa.Table) and not whole.rows.num_columns:
            raise InputRefused(f"{settings.name}: there are no columns. Check that it is the right input.")
        for piece in whole.batches(None if limit is None else limit - rows):
            if isinstance(piece.rows, pa.Table):
                piece.rows = _self_contained(piece.rows)
            # Cut again: the size of a view or a nested dictionary counts only once it is decoded.
            yield from piece.batches()
            rows += len(piece)


def _refuse_file_options(options: InputOptions, name: str) -> None:
    if given := sorted(options.model_dump(exclude_defaults=True).keys() - _OPTIONS_FOR_ANY_INPUT):
        raise BadJob(f"input_options.{given[0]}: it says how to read a file, but the input is {name}. Leave it out.")


def _self_contained(rows: pa.Table) -> pa.Table:
    """A slice shares a dictionary and a view's buffers with its whole table. Each partition would store them again."""
    columns = []
    for cells in rows.columns:
        if pa.types.is_dictionary(cells.type) and cells.type.value_type.id not in _WITHOUT_VIEWS:
            columns.append(pa.chunked_array(map(_with_small_dictionary, cells.chunks), cells.type))
        else:
            columns.append(_decoded(cells))
    fields = [field.with_type(cells.type) for field, cells in zip(rows.schema, columns, strict=True)]
    return pa.table(columns, schema=pa.schema(fields, rows.schema.metadata))


def _with_small_dictionary(cells: pa.DictionaryArray) -> pa.DictionaryArray:
    # A dictionary of a few categories stays whole, so that the output has all of them in their order.
    if len(cells.dictionary) <= max(len(cells), _FEW_CATEGORIES):
        return cells
    used = pc.unique(cells.indices).drop_null().sort()
    indices = pc.index_in(cells.indices, used).cast(cells.indices.type)
    return pa.DictionaryArray.from_arrays(indices, cells.dictionary.take(used), ordered=cells.type.ordered)


def _decoded(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without views and dictionaries, at any depth."""

    def without_view(leaf: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(leaf):
            return pa.dictionary(leaf.index_type, without_view(leaf.value_type), leaf.ordered)
        return _WITHOUT_VIEWS.get(leaf.id, leaf)

    # In two steps, because Arrow cannot decode a dictionary of views.
    cells = cells.cast(with_leaves(cells.type, without_view))
    return cells.cast(with_leaves(cells.type, lambda leaf: leaf.value_type if pa.types.is_dictionary(leaf) else leaf))
