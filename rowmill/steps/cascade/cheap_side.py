"""From the cheap model's answers to a probability for each of the choices."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rowmill.data import Table
from rowmill.steps.cascade.calibration import NO_LABEL, Guesses

Matrix = NDArray[np.float64]
"""A line for each row. That of a row without an answer is all NaN."""

_INVERSE_PENALTY = 3
_DOUBTS = pa.schema({"row": pa.int64(), "doubt": pa.float64()})


@dataclass(frozen=True)
class Vectors:
    """The cheap model's answers: a column of lists of numbers."""

    table: Table
    column: str

    def by_partition(self) -> Iterator[tuple[range, Matrix]]:
        """Where no row of a partition has one, its lines are one NaN long."""
        for partition in self.table.partitions([self.column]):
            cells = partition.cells[self.column]
            has_one, values = cells.is_valid().to_numpy(), pc.list_flatten(cells).to_numpy()
            matrix = np.full((len(cells), len(values) // has_one.sum() if len(values) else 1), np.nan)
            matrix[has_one] = values.reshape(-1, matrix.shape[1])
            yield partition.ids, matrix


@dataclass(frozen=True)
class CheapSide:
    vectors: Vectors
    choices: int
    predict: Callable[[Matrix], Matrix] = np.asarray
    """A language model with the same choices needs none: its vectors are the probabilities."""

    def guesses(self, rows: NDArray[np.int64]) -> Guesses:
        """Computed beside all other rows, since rounding depends on that and the limit may fall on a tie."""
        return Guesses.of(_lines_of(rows, self.of_all_rows()))

    def of_all_rows(self) -> Iterator[tuple[range, Matrix]]:
        """The probabilities, a partition at a time."""
        return ((ids, self._probabilities(matrix)) for ids, matrix in self.vectors.by_partition())

    def write_doubts(self, path: Path) -> Path:
        with pq.ParquetWriter(path, _DOUBTS) as writer:
            for ids, probabilities in self.of_all_rows():
                doubts = Guesses.of(probabilities).doubts
                writer.write_table(pa.table([np.arange(ids.start, ids.stop), doubts], schema=_DOUBTS))
        return path

    def _probabilities(self, matrix: Matrix) -> Matrix:
        result, answered = np.full((len(matrix), self.choices), np.nan), _is_answered(matrix)
        if answered.any():
            result[answered] = self.predict(matrix[answered])
        return result


def train(vectors: Vectors, choices: int, rows: NDArray[np.int64], labels: NDArray[np.int64]) -> CheapSide | None:
    """A logistic regression from embeddings, or a classifier's logits, to the main model's labels. It takes two."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    matrix = _lines_of(rows, vectors.by_partition())
    is_usable = _is_answered(matrix) & (labels != NO_LABEL)
    matrix, labels = matrix[is_usable], labels[is_usable]
    if len(set(labels)) < 2:
        return None
    # Models' vectors differ in centre and scale, which must not decide how strong the penalty is.
    centre, scale = matrix.mean(axis=0), float(np.sqrt(matrix.var(axis=0).sum())) or 1.0
    regression = LogisticRegression(C=_INVERSE_PENALTY, max_iter=1000)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # The calibration judges the fit.
        regression.fit((matrix - centre) / scale, labels)

    def predict(lines: Matrix) -> Matrix:
        result = np.zeros((len(lines), choices))
        result[:, regression.classes_] = regression.predict_proba((lines - centre) / scale)
        return result

    return CheapSide(vectors, choices, predict)


def _lines_of(rows: NDArray[np.int64], partitions: Iterator[tuple[range, Matrix]]) -> Matrix:
    found: list[tuple[NDArray[np.bool_], Matrix]] = []
    for ids, matrix in partitions:
        if (is_here := (rows >= ids.start) & (rows < ids.stop)).any():
            found.append((is_here, matrix[rows[is_here] - ids.start]))
    whole = np.empty((len(rows), max(lines.shape[1] for _, lines in found)))
    for is_here, lines in found:
        whole[is_here] = lines
    return whole


def _is_answered(matrix: Matrix) -> NDArray[np.bool_]:
    return np.isfinite(matrix.sum(axis=1))
