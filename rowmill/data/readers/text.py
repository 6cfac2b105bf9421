"""A text file as blocks of characters. Bytes that its encoding lacks come through as lone surrogates."""

import codecs
import re
from collections.abc import Iterator

from rowmill.data.readers.base import Broken
from rowmill.data.readers.encoding import detect_encoding, first_utf8_line, refuse_utf8_lines, warn_of_guess
from rowmill.data.readers.source import Source
from rowmill.errors import InputRefused

UNDECODED = re.compile("[\ud800-\udfff]")
_ERRORS = "rowmill.keep"


def _keep_as_surrogates(error: UnicodeError) -> tuple[str, int]:
    # surrogateescape gives up on a bad byte under 0x80, which UTF-16 and Asian encodings can have.
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_ERRORS, _keep_as_surrogates)


class Text:
    """A reader takes characters from the start of `pending`, and calls `read_more` until the file has `ended`."""

    def __init__(self, source: Source, *, code_pages: bool = True, declared: str | None = None) -> None:
        """`code_pages` says whether one may be guessed. One that the file has `declared` replaces the guess."""
        self._declared = declared
        self._source = source
        self._may_guess = code_pages and source.options.encoding is None
        # Text in ISO 2022 is all ASCII bytes, so there would be no guess to replace.
        self.encoding = source.options.encoding or (declared if (declared or "").startswith("iso2022") else None)
        self._blocks = self._decode()
        self.pending = ""
        """What has been read and not yet taken."""
        self.ended = False

    def read_more(self) -> None:
        """Adds a block to `pending`, or doubles it up to the record limit, so that long records take linear time."""
        wanted = min(len(self.pending), self._source.record_limit - len(self.pending))
        pieces = [self.pending]
        for block in self._blocks:
            pieces.append(block)
            wanted -= len(block)
            if wanted < 0:
                break
        else:
            self.ended = True
        self.pending = "".join(pieces)

    def whole_lines(self) -> str:
        """The start of `pending`, up to its last line end that is sure to be complete."""
        if self.ended:
            return self.pending
        return self.pending[: max(self.pending.rfind("\n"), self.pending.rfind("\r", 0, -1)) + 1]

    def undecodable(self, record: str) -> Broken:
        shown = UNDECODED.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", record[:2000])
        remedy = "Set input_options.encoding, or save the file as UTF-8."
        return Broken(f"it has bytes that are not {self.encoding}", remedy, shown)

    def _decode(self) -> Iterator[str]:
        data = self._source.read()
        at_start = True
        # ASCII reads the same in every encoding but UTF-16 and UTF-32, so the choice waits for other bytes.
        while self.encoding is None and data.isascii() and not (at_start and b"\0" in data[:4]):
            if not data:
                return
            yield data.decode("ascii")
            data, at_start = self._source.read(), False

        data += self._source.read()  # The first other byte may be the last of its block.
        self.encoding = detect_encoding(data, code_pages=self._may_guess) or self.encoding or "utf-8"
        is_guess = self._may_guess and not self.encoding.startswith("utf-")
        if is_guess and first_utf8_line(data, self.encoding):
            # For chardet one bad byte rules out UTF-8. It should break its own record, and not garble all the others.
            self.encoding, is_guess = "utf-8", False
        if is_guess and self._declared:
            self.encoding = self._declared
        elif is_guess:
            warn_of_guess(data, self.encoding, self._source.name)

        decoder = codecs.getincrementaldecoder(self.encoding)(_ERRORS)
        while data:
            try:
                block = decoder.decode(data)
            except UnicodeError as error:  # The codecs utf-16 and utf-32 insist on a byte order mark.
                raise InputRefused(f"{self._source.name}: {error}. Correct input_options.encoding.") from None
            yield block.lstrip("\ufeff") if at_start else block
            data, at_start = self._source.read(), False
            if is_guess:
                refuse_utf8_lines(data, self.encoding, self._source.name)
        if cut_short := decoder.decode(b"", final=True):
            yield cut_short


def is_decoded(text: str) -> bool:
    """Whether the text is free of lone surrogates."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
