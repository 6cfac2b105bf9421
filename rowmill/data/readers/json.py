"""JSON Lines and JSON arrays. Each record's text is kept, so that it can pass through as it was written.

The standard library's scanner finds the records of an array. ijson gives neither a record's text nor its line, refuses
NaN and hides a repeated key, and its C backend turns a lone surrogate into "?".
"""

import json
import re
from collections.abc import Generator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from rowmill.data.names import match_column
from rowmill.data.readers.base import JsonRows, RowGroup, excerpt
from rowmill.data.readers.json_records import TOO_DEEP, is_open, parse_records
from rowmill.data.readers.source import BLOCK, Source
from rowmill.data.readers.text import Text
from rowmill.errors import InputRefused

_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_COMMA = re.compile(r"[ \t\r\n]*,[ \t\r\n]*(?=\{)")
_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str)


def read_lines(source: Source) -> Generator[RowGroup, None, None]:
    return _read(source, named_lines=True)


def read_document(source: Source) -> Generator[RowGroup, None, None]:
    return _read(source, named_lines=False)


def _read(source: Source, *, named_lines: bool) -> Generator[RowGroup, None, None]:
    """Extensions are often wrong, so the first lines decide whether there is one record on each line."""
    text = Text(source, code_pages=False)
    text.read_more()
    start = text.pending.lstrip()
    first, _, rest = start.partition("\n")
    first = first.rstrip()
    if start.startswith("["):
        is_lines = named_lines and first.endswith("]") and bool(rest.strip())
    else:
        is_lines = first != "{" and (named_lines or first.endswith("}"))
    row_groups = _lines(text, source) if is_lines else _Document(text, source).row_groups()
    if not named_lines and start.startswith("{"):
        head = list(islice(row_groups, 2))
        if sum(map(len, head)) == 1 and isinstance(head[0].rows, JsonRows):
            _refuse_a_whole_table(head[0].rows.records[0], source)
        yield from head
    yield from row_groups


def _refuse_a_whole_table(record: dict[str, Any], source: Source) -> None:
    """A document of one object may be one row, but more often it wraps the rows, or holds them by column."""
    is_wrapper = not any(match_column(name, list(record)) for name in source.wanted) and any(
        isinstance(value, list) and value and isinstance(value[0], dict) for value in record.values()
    )
    if record and (is_wrapper or all(isinstance(value, list | dict) for value in record.values())):
        raise InputRefused(
            f"{source.name}: it is one JSON object, with the keys {excerpt(', '.join(record))}, not a list of rows. "
            'Save the rows alone (in pandas: orient="records"), or set input_options.format to jsonl if it is one row.'
        )


def _lines(text: Text, source: Source) -> Generator[RowGroup, None, None]:
    line = 1
    while True:
        block = text.whole_lines()
        text.pending = text.pending[len(block) :]
        texts = block.encode(errors="surrogatepass").splitlines()
        numbers: Sequence[int] = range(line, line + len(texts))
        line += len(texts)
        texts = list(map(bytes.strip, texts))
        if not all(texts):
            numbers = [number for number, record in zip(numbers, texts, strict=True) if record]
            texts = list(filter(None, texts))
        if texts:
            yield parse_records(texts, numbers, text, source)
        if text.ended:
            return
        if len(text.pending) > source.record_limit:
            raise source.too_large(line)
        text.read_more()


class _Document:
    """An array of records, or records one after another, over any number of lines."""

    def __init__(self, text: Text, source: Source) -> None:
        self._text, self._source = text, source
        self._at = 0
        """The position in `text.pending`."""
        self._line = 1
        self._texts: list[bytes] = []
        """The records taken since the last row group. One is given out whenever more text must be read."""
        self._lines: list[int] = []

    def row_groups(self) -> Generator[RowGroup, None, None]:
        while character := (yield from self._peek()):
            if character == "[":
                yield from self._take_array()
            else:
                yield from self._take_record()
        yield from self._flush()

    def _take_array(self) -> Generator[RowGroup, None, None]:
        self._at += 1
        character = yield from self._peek()
        while character != "]":
            self._take_whole_records()
            yield from self._take_record()
            character = yield from self._peek()
            if character == ",":
                self._at += 1
                character = yield from self._peek()
            elif character != "]":
                raise self._refusal("a comma is missing after a record" if character else "the array is never closed")
        self._at += 1

    def _peek(self) -> Generator[RowGroup, None, str]:
        """Skips white space, and returns the character after it, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text.pending, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._text.pending) or self._text.ended:
                return self._text.pending[self._at : self._at + 1]
            yield from self._read_more()

    def _take_whole_records(self) -> None:
        """The fast path: takes records for as long as another is seen to follow."""
        pending = self._text.pending
        with suppress(json.JSONDecodeError, RecursionError):
            while True:
                _, end = _SCANNER.raw_decode(pending, self._at)
                if not (comma := _COMMA.match(pending, end)):
                    return
                self._keep(end)
                self._advance(comma.end())

    def _take_record(self) -> Generator[RowGroup, None, None]:
        while True:
            pending = self._text.pending
            try:
                _, end = _SCANNER.raw_decode(pending, self._at)
                if end < len(pending) or self._text.ended:
                    break
            except RecursionError:
                raise self._refusal(TOO_DEEP.cause) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(pending) - 16
                if self._text.ended or not cut_short:
                    yield from self._flush()
                    self._advance(error.pos)
                    raise self._refusal(f"it is not valid JSON ({error.msg.removesuffix(' at').lower()})") from None
            yield from self._read_on()
        self._keep(end)
        self._advance(end)

    def _read_on(self) -> Generator[RowGroup, None, None]:
        """Reads until the record could be whole. Parsing a huge one at each step would fill memory."""
        while True:
            if len(self._text.pending) - self._at > self._source.record_limit:
                raise self._source.too_large(self._line)
            is_long = len(self._text.pending) - self._at > BLOCK
            yield from self._read_more()
            if self._text.ended or not (is_long and is_open(self._text.pending.encode(errors="replace"))):
                return

    def _keep(self, end: int) -> None:
        written = self._text.pending[self._at : end].encode(errors="surrogatepass")
        self._texts.append(b"".join(map(bytes.strip, written.splitlines())))
        self._lines.append(self._line)

    def _advance(self, end: int) -> None:
        self._line += self._text.pending.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> Generator[RowGroup, None, None]:
        yield from self._flush()
        self._text.pending, self._at = self._text.pending[self._at :], 0
        self._text.read_more()

    def _flush(self) -> Generator[RowGroup, None, None]:
        if self._texts:
            yield parse_records(self._texts, self._lines, self._text, self._source)
            self._texts, self._lines = [], []

    def _refusal(self, cause: str) -> InputRefused:
        # No record can be trusted to start after a fault in a document, so it cannot be marked and passed over.
        near = excerpt(self._text.pending[self._at : self._at + 60].partition("\n")[0])
        shown = f"{cause}: {near}" if near else cause
        return InputRefused(f"{self._source.place(self._line)}: {shown}. Correct the file.")
