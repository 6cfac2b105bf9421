"""What one check saw, and the rows that broke it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rowmill.validation.expectation import Check
from rowmill.validation.results import FIRST_ROWS, share, shortened, shown

_READ_BYTES = 1 << 16
_CELL_CHARACTERS = 60


@dataclass(frozen=True)
class Finding:
    passed: bool
    seen: str
    unexpected: "UnexpectedRows | None" = None
    """None for a check that blames no rows."""
    ran: bool = True


class UnexpectedRows:
    """The rows that broke a check, added in order. Their ids go to a file, since every row may break it."""

    def __init__(self, check: Check, folder: Path) -> None:
        self.checked = 0
        """How many rows or list items the check looked at."""
        self.count = 0
        self.examples: dict[int, str] = {}
        """The values of the first few, by row id."""
        self._check = check
        self._file = folder / "unexpected"
        self._file.touch()

    def add(self, frame: pd.DataFrame, positions: Sequence[int] | NDArray[np.intp]) -> None:
        if len(positions):
            rows = frame.iloc[positions]
            self.add_ids(rows.index.to_numpy())
            self.add_examples(rows)

    def add_ids(self, ids: NDArray[np.int64]) -> None:
        self.count += len(ids)
        with self._file.open("ab") as file:
            file.write(ids.astype(np.int64).tobytes())

    def add_examples(self, rows: pd.DataFrame) -> None:
        names = list(dict.fromkeys(self._check.columns))
        room = FIRST_ROWS - len(self.examples)
        rows = rows[~rows.index.duplicated()].head(room)
        for row, *cells in rows[names].itertuples(name=None):
            # Of a list, isna gives an array.
            texts = [shown(None if pd.isna(cell) is True else cell) for cell in cells]
            named = [f"{name}: {shortened(text, _CELL_CHARACTERS)}" for name, text in zip(names, texts, strict=True)]
            self.examples[int(row)] = texts[0] if len(names) == 1 else ", ".join(named)

    def ids(self) -> Iterator[int]:
        with self._file.open("rb") as file:
            while block := file.read(_READ_BYTES):
                yield from np.frombuffer(block, np.int64).tolist()

    def finding(self) -> Finding:
        if not self.checked:
            return Finding(passed=True, seen="there was no value to judge", unexpected=self)
        # Great Expectations' own arithmetic, so that the two agree at the edge.
        passed = (self.checked - self.count) / self.checked >= self._check.get("mostly")
        noun = "value" if len(self._check.columns) == 1 else "row"
        return Finding(passed, f"{share(self.count, self.checked, noun)} broke this", unexpected=self)
