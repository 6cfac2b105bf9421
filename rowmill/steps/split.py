"""The step that gives a row for each part of a text."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from rowmill.data import JSON
from rowmill.data.cells import to_python
from rowmill.errors import BadJob
from rowmill.job.table_steps import Split
from rowmill.steps.added_columns import storable
from rowmill.steps.base import StepContext
from rowmill.steps.parts import Parts, PartsStep
from rowmill.steps.text_parts import TokenStarts, estimated_starts, split_text, tokenizer_starts
from rowmill.types import INVALID_INPUT, Failure

# A column is JSON when some of its cells are not text, as a spreadsheet's numbers are not.
_MAY_HOLD_TEXT = (pa.string(), pa.large_string(), pa.string_view(), pa.null(), JSON)


class SplitStep(PartsStep):
    def __init__(self, name: str, settings: Split, context: StepContext) -> None:
        super().__init__(name, settings, context)
        self._size, self._overlap = settings.size, settings.overlap
        self._tokenizer = context.find_tokenizer(settings.tokenizer)

    def __getstate__(self) -> dict[str, object]:
        """With its tokenizer loaded, since another machine may not have the file."""
        return vars(self) | {"_token_starts": self._token_starts}

    def describe(self) -> str:
        how = f"of {self._tokenizer[0]}" if self._tokenizer else "by estimate (for exact counts, set tokenizer)"
        return f"split {self._source} into parts of at most {self._size:,} tokens {how}"

    def _part_type(self, kind: pa.DataType) -> pa.DataType:
        if storable(kind) not in _MAY_HOLD_TEXT:
            raise BadJob(f"split: {self._source} gives {kind}, not text. Name a text; for a list, use explode.")
        return pa.string()

    def _parts(self, values: pa.Array) -> Parts:
        parts: list[str] = []
        counts, failures = np.zeros(len(values), np.int64), {}
        for index, value in enumerate(to_python(pa.chunked_array([values]))):
            if isinstance(value, list | dict):
                failures[index] = Failure(INVALID_INPUT, f"{self._source} is not text")
            elif value is not None:
                text = str(value).encode(errors="replace").decode()  # No tokenizer takes half a surrogate pair.
                own = list(split_text(text, self._size, self._overlap, self._token_starts))
                counts[index] = len(own)
                parts += own
        return Parts(counts, pa.array(parts, pa.string()), failures)

    @cached_property
    def _token_starts(self) -> TokenStarts:
        return tokenizer_starts(self._tokenizer[1]) if self._tokenizer else estimated_starts
