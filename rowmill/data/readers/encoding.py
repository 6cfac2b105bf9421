"""Which encoding a text file has: the job's, or the one that chardet names."""

import logging
import re

from rowmill.data.readers.base import excerpt
from rowmill.errors import InputRefused

log = logging.getLogger(__name__)

# A file in one of these says so itself, by a byte order mark or by zero bytes.
_SELF_EVIDENT = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")

# UTF-8 that text in a code page does not form by chance. In a multi-byte code page, that takes several characters.
_MULTI_BYTE = ("cp932", "shift_jis_2004", "euc_jis_2004", "gb18030", "cp949", "cp950")
_UTF8_AMONG_MULTI_BYTE = re.compile(rb"[\x80-\xbf](?: ?[\xc2-\xf0][\x80-\xbf]{1,3}){5}")
_UTF8_AMONG_SINGLE_BYTE = re.compile(
    rb"[\xc2-\xc5\xd0\xd1][\x80-\xbf]|[\xe0-\xf0][\x80-\xbf]{2}|(?:[\xc6-\xdf][\x80-\xbf]){3}"
)


def detect_encoding(data: bytes, *, code_pages: bool) -> str | None:
    """Without `code_pages`, only an encoding that the bytes state. None if there is no such, or for binary data."""
    # Imported late, so that an ASCII file does not wait for it.
    import chardet

    encoding = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        # With the DOS and Mac code pages too, it misreads many more English files.
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        include_encodings=None if code_pages else _SELF_EVIDENT,
        prefer_superset=True,
        compat_names=False,
        no_match_encoding=None,
        empty_input_encoding=None,
    )["encoding"]
    # chardet reports cp950 under its Hong Kong relative, which reads some punctuation differently.
    return "cp950" if encoding == "big5hkscs" else encoding


def warn_of_guess(data: bytes, encoding: str, name: str) -> None:
    log.warning(
        "%s is not UTF-8: read as %s, which gives: %s. If that is wrong, set input_options.encoding.",
        name,
        encoding,
        _first_accent(data.decode(encoding, "replace")),
    )


def first_utf8_line(data: bytes, code_page: str) -> str | None:
    """A line that the code page would garble, since it is UTF-8."""
    sign = _UTF8_AMONG_MULTI_BYTE if code_page in _MULTI_BYTE else _UTF8_AMONG_SINGLE_BYTE
    if sign.search(data):
        for line in filter(sign.search, data.splitlines()):
            if (text := line.decode(errors="replace")).encode() == line:
                return text
    return None


def refuse_utf8_lines(data: bytes, code_page: str, name: str) -> None:
    if line := first_utf8_line(data, code_page):
        cause = f"it mixes a legacy encoding with UTF-8, as in: {_first_accent(line)}"
        raise InputRefused(f"{name}: {cause}. Save it all as UTF-8, or set input_options.encoding.")


def _first_accent(text: str) -> str:
    """The first character that is not ASCII, with the text around it."""
    position = found.start() if (found := re.search(r"[^\x00-\x7f]", text)) else 0
    start = max(text.rfind("\n", 0, position) + 1, position - 20)
    return excerpt(text[start : position + 100].partition("\n")[0], 50)
