"""The kinds of object that can be a job's input."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from rowmill.data.memory import arrow, dicts, hugging_face, pandas_frames, polars_frames
from rowmill.data.memory.base import Original, Reading, is_instance
from rowmill.data.readers.base import RowGroup
from rowmill.errors import BadJob


@dataclass(frozen=True)
class Kind:
    matches: Callable[[Any], bool]
    read: Callable[[Any, Reading], Iterator[RowGroup]]
    """Gives the rows in order, numbered from 0. It may give more than the limit."""
    remember: Callable[[Any], Original] | None = None
    """None where the table holds all that there is to give back."""


def _of(library: str, *classes: str) -> Callable[[Any], bool]:
    return lambda value: is_instance(value, library, *classes)


# The first that matches is taken: a frame is also a stream, and iterable.
KINDS = (
    Kind(_of("pandas", "DataFrame"), pandas_frames.read, pandas_frames.OriginalFrame),
    Kind(_of("polars", "DataFrame"), polars_frames.read, polars_frames.OriginalFrame),
    Kind(_of("polars", "LazyFrame"), polars_frames.read_lazy, polars_frames.OriginalQuery),
    Kind(_of("datasets", "Dataset", "IterableDataset"), hugging_face.read, hugging_face.OriginalDataset),
    Kind(_of("pyarrow", "Table", "RecordBatch"), arrow.read_stream, arrow.OriginalTable),
    Kind(lambda value: hasattr(value, "__arrow_c_stream__"), arrow.read_stream),
    Kind(lambda value: isinstance(value, Sequence), dicts.read, dicts.OriginalList),
    Kind(lambda value: isinstance(value, Iterable), dicts.read),
)

_ANY_KIND = (
    "Pass a path, a pandas or Polars frame, an Arrow table or stream, a Hugging Face dataset or a list of dicts."
)


def kind_of(value: object) -> Kind:
    """Reads none of its rows. Raises BadJob."""
    if mistake := _mistake(value):
        raise BadJob(f"input: {mistake}")
    for kind in KINDS:
        if kind.matches(value):
            return kind
    raise BadJob(f"input: Rowmill cannot read rows from a value of type {type(value).__name__}. {_ANY_KIND}")


def check_in_memory_kind(value: object) -> None:
    """Raises BadJob unless Rowmill can read rows from this kind of object. Reads none of them."""
    kind_of(value)


def remember(value: object | None) -> Original:
    """What is needed to give these rows back, safe from the caller's later changes. None stands for a file."""
    if value is None:
        return Original()
    kind = kind_of(value)
    return kind.remember(value) if kind.remember else Original()


def _mistake(value: Any) -> str | None:
    """The cause and the remedy, for the objects that can be iterated but do not give rows."""
    name = type(value).__name__
    if is_instance(value, "pandas", "Series", "Index") or is_instance(value, "polars", "Series"):
        return f'this {name} is one column, not a table. Pass its frame, or call .to_frame(name="text") on it.'
    if is_instance(value, "pyarrow", "Array", "ChunkedArray"):
        return f'this {name} is one column, not a table. Pass pyarrow.table({{"text": array}}).'
    if is_instance(value, "numpy", "ndarray"):
        return "a numpy array has no named columns. Pass pandas.DataFrame(array, columns=[...])."
    if is_instance(value, "datasets", "DatasetDict", "IterableDatasetDict"):
        splits, example = ", ".join(map(str, value)), next(iter(value), "train")
        return f'this {name} holds the splits {splits}. Pass one of them, as in dataset["{example}"].'
    if isinstance(value, Mapping):
        return "a dict is not a list of rows. Pass pandas.DataFrame(columns) for a dict of columns, or [row] for a row."
    if isinstance(value, io.IOBase):
        return "Rowmill does not read an open file. Pass its path."
    if isinstance(value, str | bytes | bytearray | Set):
        return f"Rowmill cannot read rows from a value of type {name}. {_ANY_KIND}"
    if isinstance(value, list | tuple | range) and value and not isinstance(value[0], Mapping):
        cause = f"this {name} holds items of type {type(value[0]).__name__}, not dicts"
        return f'{cause}. Give a dict for each row, as in [{{"text": text}} for text in texts].'
    return None
