"""A text file as blocks of characters. Bytes that its encoding lacks come through as lone surrogates."""

import codecs
import re
from collections.abc import Iterator

from rowmill.data.readers.base import Broken
from rowmill.data.readers.encoding import encoding_at_start, encoding_of_text, refuse_utf8_lines
from rowmill.data.readers.source import Source

UNDECODED = re.compile("[\ud800-\udfff]")
_ERRORS = "rowmill.keep"


def _keep_as_surrogates(error: UnicodeError) -> tuple[str, int]:
    # surrogateescape gives up on a bad byte under 0x80, which UTF-16 and Asian encodings can have.
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_ERRORS, _keep_as_surrogates)


class Text:
    """A reader takes characters from the start of `pending`, and calls `read_more` until the file has `ended`."""

    def __init__(self, source: Source, assumed: str | None = None) -> None:
        """`assumed` is the encoding of a file that neither the job nor its first bytes give one."""
        self._source = source
        self.encoding = encoding_at_start(source) or assumed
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
        # ASCII reads the same in every encoding that is still possible, so the choice waits for other bytes.
        while self.encoding is None and data.isascii():
            if not data:
                return
            yield data.decode("ascii")
            data, at_start = self._source.read(), False

        is_guess = self.encoding is None
        if self.encoding is None:
            # The first other byte may be the last of its block.
            data += self._source.read()
            self.encoding = encoding_of_text(data, self._source.name)

        decoder = codecs.getincrementaldecoder(self.encoding)(_ERRORS)
        while data:
            if is_guess and self.encoding != "utf-8":
                refuse_utf8_lines(data, self.encoding, self._source.name)
            block = decoder.decode(data)
            yield block.lstrip("\ufeff") if at_start else block
            data, at_start = self._source.read(), False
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
