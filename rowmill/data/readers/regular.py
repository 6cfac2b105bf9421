"""The fast path for CSV and TSV: Arrow's parser, on blocks where each line is one well-formed record.

Arrow's CSV parser is lenient about quotes and silent when it repairs them, so it sees only lines proved regular.
"""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rowmill.data.readers.dialect import BLANK, Layout


def parse_regular(block: str, layout: Layout) -> pa.Table | None:
    """The rows, if each line is one well-quoted record of the right width, and none is blank."""
    dialect = layout.dialect
    if dialect.padded or dialect.quoting == "backslash" or not dialect.delimiter.isascii() or block[:1] == "\ufeff":
        return None
    try:
        data = block.encode()
        quoted = dialect.quoting != "none" and b'"' in data
        if len(layout.names) < layout.width or (quoted and not _is_well_quoted(data, dialect.delimiter)):
            return None
        quote = '"' if quoted else False
        names = list(layout.names.values())
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, quote_char=quote, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except (UnicodeEncodeError, pa.ArrowInvalid):
        return None
    return None if _has_blank_row(table) else table


def _is_well_quoted(data: bytes, delimiter: str) -> bool:
    between = f"\\x{ord(delimiter):02x}"
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{between}\r\n][^{between}\r\n]*|)'
    return bool(pc.match_substring_regex(pa.array([data]), rf"\A{cell}(?:[{between}\r\n]{cell})*\z")[0].as_py())


def _has_blank_row(table: pa.Table) -> bool:
    blank = pa.scalar(True)
    for cells in table.columns:
        blank = pc.and_(blank, pc.equal(pc.utf8_trim(cells, BLANK), ""))
        if not pc.any(blank).as_py():
            return False
    return True
