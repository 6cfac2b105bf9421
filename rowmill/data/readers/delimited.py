"""CSV and TSV. Every cell is text, and a row that does not fit the header is never repaired by guessing."""

import csv
from collections.abc import Generator
from dataclasses import replace
from itertools import islice

import pyarrow as pa

from rowmill.data.readers.base import Broken, RowGroup
from rowmill.data.readers.dialect import BLANK, NO_DELIMITER, Layout, find_layout, split_lines, unlimited_cells
from rowmill.data.readers.quoting import settle_quoting
from rowmill.data.readers.regular import parse_regular
from rowmill.data.readers.source import Source
from rowmill.data.readers.text import Text, is_decoded
from rowmill.errors import InputRefused

_QUOTE_REMEDY = "Close the quote and double any inside it, or set input_options.quoting to backslash or none."
_WIDTH_REMEDY = "Quote cells that hold the delimiter or a line break, or set input_options.delimiter or header_line."
_BACKSLASH_REMEDY = "If the backslash is an escape, set input_options.quoting: backslash. If not, correct the row."


def read(source: Source, *, usual: str) -> Generator[RowGroup, None, None]:
    """`usual` is the delimiter that the file's name suggests."""
    text = Text(source)
    if (layout := _read_header(text, source, usual)) is None:
        return
    source.has_header, source.schema = True, pa.schema(dict.fromkeys(layout.names.values(), pa.string()))
    line = layout.skip + 1
    while True:
        block = text.whole_lines()
        text.pending = text.pending[len(block) :]
        if layout.dialect.quoting is None and '"' in block:
            layout = _with_quoting(layout, split_lines(block), source, line, ended=text.ended, usual=usual)
        in_quotes = False
        is_large = len(block) > source.record_limit
        if not is_large and (table := parse_regular(block, layout)) is not None:
            yield RowGroup(table, range(line, line + len(table)))
            line += len(table)
        else:
            lines = split_lines(block)
            rows = _Rows(layout, text, source, first_line=line)
            rows.parse(lines, careful=is_large or not is_decoded(block) or len(layout.names) < layout.width)
            if rows.lines:
                yield rows.row_group()
            text.pending = "".join(lines[rows.done :]) + text.pending
            line += rows.done
            in_quotes = rows.done < len(lines) and layout.dialect.quoting == "standard"
        if text.ended:
            return
        _read_on(text, source, line, in_quotes=in_quotes)


def _read_on(text: Text, source: Source, line: int, *, in_quotes: bool) -> None:
    """Within a quoted cell, reads until something could close it: parsing any sooner would be wasted."""
    searched = len(text.whole_lines())
    while True:
        if len(text.pending) > source.record_limit:
            raise source.too_large(line, "A quote that is never closed does this. ")
        text.read_more()
        if text.ended or not in_quotes or '"' in text.pending[searched:].replace('""', ""):
            return


def _read_header(text: Text, source: Source, usual: str) -> Layout | None:
    text.read_more()
    while not text.ended and len(text.pending) <= source.record_limit and _too_few_lines(text.pending):
        text.read_more()
    lines = split_lines(text.whole_lines())
    layout = find_layout(lines, source, usual)
    if layout is None:
        if not text.ended:
            raise source.too_large(len(lines) + 1)
        return None
    header = "".join(layout.names.values())
    if not is_decoded(header) or "\0" in header:
        remedy = "Set input_options.format if it is not CSV, or else input_options.encoding."
        raise InputRefused(f"{source.place(layout.skip)}: the header is not {text.encoding or 'plain'} text. {remedy}")
    text.pending = text.pending[sum(map(len, lines[: layout.skip])) :]
    return layout


def _too_few_lines(text: str) -> bool:
    return text.count("\n") + text.count("\r") < 3


def _with_quoting(layout: Layout, lines: list[str], source: Source, line: int, *, ended: bool, usual: str) -> Layout:
    """Settles how quotes are used, at the first block that has one. Only TSV leaves that open."""
    quoting: str | None = "standard"
    delimiter = usual if layout.dialect.delimiter == NO_DELIMITER else layout.dialect.delimiter
    if delimiter == "\t":
        first = line + next(index for index, text in enumerate(lines) if '"' in text)
        quoting = settle_quoting(lines, layout, source, first, ended=ended)
    return replace(layout, dialect=replace(layout.dialect, quoting=quoting))


class _Rows:
    """The records of one block of lines."""

    def __init__(self, layout: Layout, text: Text, source: Source, first_line: int) -> None:
        self._layout, self._text, self._source, self._first_line = layout, text, source, first_line
        self._unnamed = [index for index in range(layout.width) if index not in layout.names]
        self._rows: list[list[str] | list[None]] = []
        self._broken: dict[int, Broken] = {}
        self.lines: list[int] = []
        self.done = 0
        """How many of the lines are taken. The rest start a record that the block cuts short."""

    @unlimited_cells()
    def parse(self, lines: list[str], *, careful: bool) -> None:
        """`careful` checks every row in full, even one of the right width."""
        while self.done < len(lines):
            try:
                self._parse_from(lines, careful=careful)
            except csv.Error as error:
                unclosed = "end of data" in str(error)
                if unclosed and not self._text.ended:
                    return
                cause = "a quote is never closed" if unclosed else "a quote is not closed where its cell ends"
                self._add(Broken(cause, _QUOTE_REMEDY, lines[self.done]))
                self.done += 1

    def row_group(self) -> RowGroup:
        names = self._layout.names
        columns = list(zip(*self._rows, strict=True))
        table = pa.table({name: pa.array(columns[index], pa.string()) for index, name in names.items()})
        return RowGroup(table, self.lines, self._broken)

    def _parse_from(self, lines: list[str], *, careful: bool) -> None:
        start = self.done
        reader = self._layout.dialect.reader(islice(lines, start, None))
        width = self._layout.width
        for row in reader:
            if not careful and len(row) == width and (row[0].strip(BLANK) or "".join(row).strip(BLANK)):
                self._rows.append(row)
                self.lines.append(self._first_line + self.done)
            else:
                written = "".join(lines[self.done : start + reader.line_num])
                before = lines[self.done - 1] if self.done else ""
                if (checked := self._check(row, written, before)) is not None:
                    self._add(checked)
            self.done = start + reader.line_num

    def _check(self, row: list[str], written: str, before: str) -> list[str] | Broken | None:
        """The row, or why it is broken, or None if it is blank. `before` is the line above it."""
        width = self._layout.width
        if len(written.rstrip("\r\n")) > self._source.record_limit:
            raise self._source.too_large(self._first_line + self.done)
        # A lone quoted cell is how a program writes an empty value in a table of one column.
        if not "".join(row).strip(BLANK) and not (width == len(row) == 1 and '"' in written):
            return None
        if not is_decoded(written):
            return self._text.undecodable(written)
        if len(row) != width:
            remedy = _BACKSLASH_REMEDY if self._may_be_escaped(row, before) else _WIDTH_REMEDY
            cells = "1 cell" if len(row) == 1 else f"{len(row)} cells"
            return Broken(f"it has {cells}, but the header has {width}", remedy, written)
        for index in self._unnamed:
            if row[index].strip():
                return Broken(f"cell {index + 1} has a value, but no name", "Name it in the header.", written)
        return row

    def _may_be_escaped(self, row: list[str], before: str) -> bool:
        """Whether the row, its header or the line above was cut just after a backslash."""
        pieces = [*row, *self._layout.names.values(), before.rstrip("\r\n")]
        return self._layout.dialect.quoting != "backslash" and any(piece.endswith("\\") for piece in pieces)

    def _add(self, row: list[str] | Broken) -> None:
        if isinstance(row, Broken):
            self._broken[len(self._rows)] = row
            self._rows.append([None] * self._layout.width)
        else:
            self._rows.append(row)
        self.lines.append(self._first_line + self.done)
