"""What one check saw, and the count of failing rows that is kept across batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rowmill.validation.expectation import Check
from rowmill.validation.results import FIRST_ROWS, share, shortened, shown

_READ_BYTES = 1 << 16


@dataclass(frozen=True)
class Finding:
    passed: bool
    seen: str
    tally: "Tally | None" = None
    ran: bool = True


class Tally:
    """Rows must be added in order. Their numbers go to a file, since every row may fail."""

    def __init__(self, check: Check, folder: Path) -> None:
        self.check = check
        self.judged = 0
        self.unexpected = 0
        self.first: dict[int, str] = {}
        self._file = folder / "unexpected"
        self._file.touch()

    def add(self, rows: np.ndarray[Any, Any]) -> None:
        self.unexpected += len(rows)
        with self._file.open("ab") as file:
            file.write(rows.astype(np.int64).tobytes())

    def show(self, frame: pd.DataFrame) -> None:
        """Keeps the values of these failing rows, while there is room."""
        names = list(dict.fromkeys(self.check.columns))
        frame = frame[~frame.index.duplicated()].head(FIRST_ROWS - len(self.first))
        for row, *cells in frame[names].itertuples(name=None):
            texts = [shown(None if pd.isna(cell) is True else cell) for cell in cells]
            named = ", ".join(f"{name}: {shortened(text, 60)}" for name, text in zip(names, texts, strict=True))
            self.first[int(row)] = texts[0] if len(names) == 1 else named

    def rows(self) -> Iterator[int]:
        with self._file.open("rb") as file:
            while block := file.read(_READ_BYTES):
                yield from np.frombuffer(block, np.int64).tolist()

    def finding(self) -> Finding:
        if not self.judged:
            return Finding(True, "there was no value to judge", self)
        # Great Expectations' own arithmetic, so that the two agree at the edge.
        passed = (self.judged - self.unexpected) / self.judged >= self.check.get("mostly")
        noun = "value" if len(self.check.columns) == 1 else "row"
        return Finding(passed, f"{share(self.unexpected, self.judged, noun)} broke this", self)
