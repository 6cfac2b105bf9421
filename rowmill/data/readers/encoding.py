"""Which encoding a text file has.

chardet names it. Alone, it would garble two common kinds of file, English in cp1252 with a few symbols and UTF-8 with
a stray byte, so those are settled here. A file that no single encoding reads right is refused.
"""

import codecs
import logging
import re
from collections.abc import Sequence
from itertools import islice

from rowmill.data.readers.base import excerpt
from rowmill.data.readers.source import Source
from rowmill.errors import InputRefused

log = logging.getLogger(__name__)

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_WIDE = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257", "iso8859-2", "mac-roman", "cp850")
_OTHER_SCRIPTS = (
    *("cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jis_2004", "gb18030", "cp949", "cp950"),
)
# A few accents or a £ in English text fit many code pages almost equally well. cp1252 is by far the commonest.
_BONUS: dict[str | None, float] = {"cp1252": 0.05}
_SAMPLE_LINES = 50

# UTF-8 that text in a code page does not form by chance. Outside Latin scripts, that takes several characters.
_UTF8_AMONG_LATIN = re.compile(rb"[\xc2-\xc5\xd0\xd1][\x80-\xbf]|[\xe2-\xf0][\x80-\xbf]{2}")
_UTF8_AMONG_OTHER_SCRIPTS = re.compile(rb"[\x80-\xbf](?: ?[\xc2-\xf0][\x80-\xbf]{1,3}){5}")


def encoding_at_start(source: Source) -> str | None:
    """The encoding, if a byte order mark, input_options.encoding or the zero bytes of UTF-16 and UTF-32 give it."""
    head = source.head()
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if source.options.encoding is None:
        return _detect(head, _WIDE) if b"\0" in head else None
    named = codecs.lookup(source.options.encoding).name
    if named in ("utf-16", "utf-32"):
        # These names leave the byte order open.
        return _detect(head, [f"{named}-le", f"{named}-be"]) or f"{named}-le"
    return source.options.encoding


def encoding_of_text(data: bytes, name: str) -> str:
    """The encoding of a file, from its first bytes that are not all ASCII. Warns unless it is UTF-8."""
    if _is_mostly_utf8(data):
        return "utf-8"
    # ASCII lines would drown the evidence.
    lines = (line for line in data.splitlines(keepends=True) if not line.isascii())
    sample = b"".join(islice(lines, _SAMPLE_LINES))
    # Binary data has no encoding. Read as UTF-8, it is refused at its first line.
    encoding = _detect(sample, [*_LATIN, *_OTHER_SCRIPTS], no_match="cp1252") or "utf-8"
    if encoding != "utf-8":
        log.warning(
            "%s is not UTF-8: read as %s, which gives: %s. If that is wrong, set input_options.encoding.",
            name,
            encoding,
            _first_accent(sample.decode(encoding, "replace")),
        )
    return encoding


def refuse_utf8_lines(data: bytes, encoding: str, name: str) -> None:
    """Refuses lines of UTF-8 in a file that was detected as a code page, which would garble them."""
    sign = _UTF8_AMONG_LATIN if encoding in _LATIN else _UTF8_AMONG_OTHER_SCRIPTS
    if not sign.search(data):
        return
    for line in filter(sign.search, data.splitlines()):
        text = line.decode(errors="replace")
        if text.encode() == line:
            cause = f"it mixes a legacy encoding with UTF-8, as in: {_first_accent(text)}"
            raise InputRefused(f"{name}: {cause}. Save it all as UTF-8, or set input_options.encoding.")


def _detect(sample: bytes, candidates: Sequence[str], no_match: str | None = None) -> str | None:
    # Imported late, so that an ASCII file does not wait for it.
    import chardet

    ranking = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=len(sample) + 1,
        include_encodings=candidates,
        compat_names=False,
        no_match_encoding=no_match,
        empty_input_encoding=None,
    )
    best = max(ranking, key=lambda result: result["confidence"] + _BONUS.get(result["encoding"], 0))["encoding"]
    # chardet reports cp950 under its Hong Kong relative, which reads some punctuation differently.
    return "cp950" if best == "big5hkscs" else best


def _is_mostly_utf8(data: bytes) -> bool:
    """For chardet, one bad byte rules out UTF-8. A code page would then garble all the good characters."""
    text = data.decode(errors="ignore")
    good_characters = len(text) - len(text.encode("ascii", "ignore"))
    bad_bytes = len(data) - len(text.encode())
    return good_characters >= bad_bytes


def _first_accent(text: str) -> str:
    """The first character that is not ASCII, with the text around it."""
    position = next((index for index, character in enumerate(text) if not character.isascii()), 0)
    start = max(text.rfind("\n", 0, position) + 1, position - 20)
    return excerpt(text[start : position + 100].partition("\n")[0], 50)
