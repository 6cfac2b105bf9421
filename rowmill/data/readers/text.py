"""A text file as blocks of characters. Bytes that its encoding lacks come through as lone surrogates."""

import codecs
import re
from collections.abc import Iterator

from rowmill.data.readers.base import Broken
from rowmill.data.readers.encoding import by_content, by_mark, refuse_utf8_within
from rowmill.data.readers.source import Source

UNDECODED = re.compile("[\ud800-\udfff]")
_ERRORS = "rowmill.keep"


def _keep(error: UnicodeError) -> tuple[str, int]:
    # surrogateescape gives up on a bad byte under 0x80, which UTF-16 and Asian encodings can have.
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_ERRORS, _keep)


class Text:
    def __init__(self, source: Source, assumed: str | None = None) -> None:
        """`assumed` is the encoding of a file that neither the job nor its first bytes give one."""
        self._source = source
        self.encoding = by_mark(source) or source.options.encoding or assumed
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
        decoder, first = None, True
        while True:
            data = self._source.read()
            # ASCII reads the same in every encoding that is still possible, so the choice waits for other bytes.
            if self.encoding is None and not data.isascii():
                data += self._source.read()
                self.encoding = by_content(data, self._source.name)
            if self.encoding == "cp1252" and not self._source.options.encoding:
                refuse_utf8_within(data, self._source.name)
            if decoder is None and self.encoding:
                decoder = codecs.getincrementaldecoder(self.encoding)(_ERRORS)
            block = decoder.decode(data, final=not data) if decoder else data.decode()
            if block:
                yield block.lstrip("\ufeff") if first else block
            if not data:
                return
            first = False


def is_decoded(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
