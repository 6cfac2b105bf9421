"""CSV and TSV, as RFC 4180 has them, in UTF-8."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from rowmill.data.cells import as_texts
from rowmill.data.partition import Partition
from rowmill.job.formats import OutputOptions

_FORMULA = r"^(?:[\t\r]|[\s\x{a0}\x{feff}]*[=+\-@＝＋－＠])"
# A signed number or a lone sign computes nothing, and an apostrophe would spoil it for every other reader.
_HARMLESS = r"^ *[+-]?(?:[0-9.,]+(?:[eE][+-]?[0-9]+)?%?|Infinity)? *$"


def write(
    partitions: Iterable[Partition], schema: pa.Schema, path: Path, options: OutputOptions, *, delimiter: str
) -> int:
    neutralised = 0
    with path.open("wb") as file:

        def write_rows(columns: list[pa.Array]) -> None:
            nonlocal neutralised
            if options.neutralise_formulas:
                for index, cells in enumerate(columns):
                    columns[index], count = _neutralised(cells)
                    neutralised += count
            # Spreadsheets split on any of these, whatever the extension says.
            special = '[",;\t\r\n]' if len(columns) > 1 else r'[",;|\t\r\n]|^\s*$'
            rows = pc.binary_join_element_wise(*(_quoted(cells, special) for cells in columns), delimiter)
            as_one_list = pa.ListArray.from_arrays([0, len(rows)], rows)
            [text] = pc.binary_join(as_one_list, "\r\n")
            file.write(text.as_buffer())
            file.write(b"\r\n")

        if schema.names:
            write_rows([pa.array([name]) for name in schema.names])
            for partition in partitions:
                write_rows([_texts(partition, name).fill_null("") for name in schema.names])
    return neutralised


def _texts(partition: Partition, name: str) -> pa.Array:
    cells = partition.cells.get(name)
    if cells is not None and (cells.type in (pa.string(), pa.large_string()) or pa.types.is_integer(cells.type)):
        return cells.cast(pa.string()).combine_chunks()
    return as_texts(partition.values(name))


def _neutralised(cells: pa.Array) -> tuple[pa.Array, int]:
    risky = pc.match_substring_regex(cells, _FORMULA)
    if risky.true_count:
        risky = pc.and_not(risky, pc.match_substring_regex(cells, _HARMLESS))
        cells = pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)
    return cells, risky.true_count


def _quoted(cells: pa.Array, special: str) -> pa.Array:
    needed = pc.match_substring_regex(cells, special)
    if not needed.true_count:
        return cells
    escaped = pc.replace_substring(cells, '"', '""')
    return pc.if_else(needed, pc.binary_join_element_wise('"', escaped, '"', ""), cells)
