"""The step that gives a row for each item of a list."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.data import JSON
from rowmill.data.cells import to_arrow, to_python
from rowmill.data.schema import is_list
from rowmill.errors import BadJob
from rowmill.steps.added_columns import storable
from rowmill.steps.parts import Parts, PartsStep
from rowmill.types import INVALID_INPUT, Failure


class ExplodeStep(PartsStep):
    def describe(self) -> str:
        return f"a row for each item of {self._source}"

    def _part_type(self, kind: pa.DataType) -> pa.DataType:
        if kind in (JSON, pa.null()):
            return kind
        if not is_list(kind):
            raise BadJob(
                f"explode: {self._source} gives {kind}, not a list. Name a list, or make one, as with "
                "string_split(text, chr(10)). For JSON in a text column, declare it as json in input_schema."
            )
        return storable(kind.value_type)

    def _parts(self, values: pa.Array) -> Parts:
        if is_list(values.type):
            items, kind = values.flatten(), self._part_type(values.type)
            counts = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
            return Parts(counts, items if items.type == kind else items.cast(kind), {})
        cells = to_python(pa.chunked_array([values]))
        lists = [cell if isinstance(cell, list) else [] for cell in cells]
        failure = Failure(INVALID_INPUT, f"{self._source} is not a list")
        failures = {index: failure for index, cell in enumerate(cells) if not isinstance(cell, list | None)}
        items = to_arrow([item for one in lists for item in one], values.type)
        return Parts(np.array(list(map(len, lists)), np.int64), items, failures)
