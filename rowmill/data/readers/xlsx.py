"""What calamine does not say about an .xlsx file: its size before loading, and the cells that it reads as empty."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO
from xml.etree import ElementTree

from rowmill.data.readers.source import BLOCK
from rowmill.errors import InputRefused

MOST_BYTES = 2**30
MOST_CELLS = 20_000_000

_REMEDY = "Save it as CSV, which has no such limit."
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\s[^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>(?!</)')
_ERROR_CELL = re.compile(
    rb'<(?:\w+:)?c\s(?=[^>]*\bt="e")[^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*>(?:<(?:\w+:)?f[^<]*(?:</(?:\w+:)?f>)?)?<(?:\w+:)?v>([^<]*)'
)
_UNCOMPUTED_CELL = re.compile(
    rb'<c\s(?![^>]*\bt="str")[^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*><f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>'
)


@dataclass
class Gaps:
    """The cells that calamine reads as empty, by row and column from 0."""

    errors: dict[tuple[int, int], str] = field(default_factory=dict)
    uncomputed: set[tuple[int, int]] = field(default_factory=set)


class Archive:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._zip, self._name = zipfile.ZipFile(file), name
        if "xl/workbook.xml" not in self._zip.namelist():
            raise InputRefused(f"{name}: it is a zip archive, not an .xlsx workbook. Unpack it, or save it as .xlsx.")
        if sum(member.file_size for member in self._zip.infolist() if member.filename.endswith(".xml")) > MOST_BYTES:
            raise InputRefused(f"{name}: the workbook unpacks to more than {MOST_BYTES >> 30} GiB. {_REMEDY}")

    def inspect(self, sheet: str) -> Gaps:
        """Refuses a sheet that is too large: calamine would allocate its whole rectangle, however empty."""
        gaps, height, width = Gaps(), 0, 0
        for xml in self._rows_of(sheet):
            if cells := _FILLED_CELL.findall(xml):
                columns, rows = zip(*cells, strict=True)
                height = max(height, *map(int, set(rows)))
                width = max(width, *(_column(letters) + 1 for letters in set(columns)))
            if height * width > MOST_CELLS:
                cause = f"sheet {sheet} spans {height:,} rows and {width:,} columns, more than {MOST_CELLS:,} cells"
                raise InputRefused(f"{self._name}: {cause}. Delete any stray cell far from the table. Or: {_REMEDY}")
            if b't="e"' in xml:
                gaps.errors |= {(int(row) - 1, _column(c)): text.decode() for c, row, text in _ERROR_CELL.findall(xml)}
            if b"<f" in xml:
                gaps.uncomputed |= {(int(row) - 1, _column(column)) for column, row in _UNCOMPUTED_CELL.findall(xml)}
        return gaps

    def _rows_of(self, sheet: str) -> Iterator[bytes]:
        """The sheet's XML in pieces that each end with a cell."""
        with self._zip.open(self._path(sheet)) as member:
            pieces: list[bytes] = []
            while block := member.read(BLOCK):
                head, end, tail = block.rpartition(b"c>")
                if end:
                    yield b"".join([*pieces, head, end])
                    pieces = []
                pieces.append(tail)
            yield b"".join(pieces)

    def _path(self, sheet: str) -> str:
        book = ElementTree.parse(self._zip.open("xl/workbook.xml"))
        links = ElementTree.parse(self._zip.open("xl/_rels/workbook.xml.rels"))
        entries = {entry.get("name"): entry.attrib for entry in book.iterfind(".//{*}sheet")}
        link_id = next(value for key, value in entries[sheet].items() if key.endswith("}id"))
        targets = {link.get("Id"): link.attrib["Target"] for link in links.getroot()}
        return posixpath.normpath(posixpath.join("/xl", targets[link_id])).lstrip("/")


def _column(letters: bytes) -> int:
    """The index of a column such as AB, from 0."""
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters))) - 1
