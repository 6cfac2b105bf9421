"""Reads rows in memory as row groups that are ready to be written."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from rowmill.data.memory.base import Reading
from rowmill.data.memory.kinds import kind_of
from rowmill.data.readers.base import RowGroup
from rowmill.data.refusals import refuse_other_options
from rowmill.errors import InputRefused
from rowmill.job.settings import InputSettings


def read_in_memory(
    value: object, settings: InputSettings, limit: int | None, columns: Sequence[str]
) -> Iterator[RowGroup]:
    """Rows are numbered from 0, as Python numbers them."""
    kind = kind_of(value)
    refuse_other_options(settings, (), settings.name)
    rows = 0
    for whole in kind.read(value, Reading(settings.name, limit, columns, settings.any_column_may_be_used)):
        if isinstance(whole.rows, pa.Table) and not whole.rows.num_columns:
            raise InputRefused(f"{settings.name}: there are no columns. Check that it is the right input.")
        for piece in whole.batches(None if limit is None else limit - rows):
            yield piece
            rows += len(piece)
