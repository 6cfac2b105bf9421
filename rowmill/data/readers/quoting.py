"""Some TSV files quote their cells and others never do, and neither kind says which it is."""

import csv
import re

from rowmill.data.readers.dialect import Layout, unlimited_cells
from rowmill.data.readers.source import Source
from rowmill.errors import InputRefused

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_REASON_TO_QUOTE = re.compile(r'[",;|]|^\s|\s$|^$')


@unlimited_cells()
def settle_quoting(lines: list[str], layout: Layout, source: Source, line: int, *, ended: bool) -> str | None:
    """Whether tab-separated cells are quoted, as spreadsheets write them, or raw. None if the lines read alike."""
    lines = [text for text in lines if text.strip()]
    raw = [text.rstrip("\r\n").split(layout.dialect.delimiter) for text in lines]
    opening = [cell for row in raw for cell in row if cell.startswith('"')]
    if not opening:
        return None
    raw_faults = sum(len(row) != layout.width for row in raw)
    quoted: list[list[str]] = []
    try:
        # On an error, the rows before it stay in the list.
        quoted.extend(layout.dialect.reader(lines))
    except csv.Error as error:
        may_close_later = not ended and "end of data" in str(error) and raw_faults > 0
        if not may_close_later:
            # A quoted file with one fault in it is still a quoted file.
            enclosed = sum(bool(_QUOTED.fullmatch(cell)) for cell in opening)
            doubled = any('""' in cell.strip('"') for cell in opening)
            return "standard" if doubled and enclosed > len(opening) * 0.8 else "none"
    quoted_faults = sum(len(row) != layout.width for row in quoted)
    if raw_faults != quoted_faults:
        return "standard" if quoted_faults < raw_faults else "none"
    # A program that quotes leaves no quote in a bare cell, and quotes either for a reason or a whole column.
    if any('"' in cell and not cell.startswith('"') for row in raw for cell in row) and len(quoted) == len(raw):
        return "none"
    columns = zip(*raw, strict=False)
    whole_column = any(any(cells) and all(map(_QUOTED.fullmatch, filter(None, cells))) for cells in columns)
    if whole_column or any(_QUOTED.fullmatch(cell) and _REASON_TO_QUOTE.search(cell[1:-1]) for cell in opening):
        return "standard"
    raise InputRefused(
        f"{source.place(line)}: quotes may enclose cells here, or be part of the text. "
        "Set input_options.quoting to standard, or to none to keep them as text."
    )
