"""Which encoding a text file has. Where its bytes leave that open, the user is asked."""

import codecs
import logging
import re
from itertools import pairwise

from rowmill.data.readers.base import excerpt
from rowmill.data.readers.source import Source
from rowmill.errors import InputRefused

log = logging.getLogger(__name__)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CANDIDATES = [
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "gb18030", "cp949", "cp950", "euc_jp", "koi8_r", "cp866", "mac_roman", "cp850"),
]
# A word as each Western language spells it. Text in another code page, read as cp1252, soon breaks all of them.
_WESTERN_WORD = re.compile(
    "|".join(
        [
            "(?:[a-zàâçéëîïôûü]|ê(?!$)|è(?![aeiou])|ù$|œ(?=[uidcn])|æ)+",  # French
            "[a-zäöüßé]+",  # German, Finnish
            "[a-záéíóúñü]+[ºª]?",  # Spanish
            "(?:[a-záâàçéíóôú]|(?<!i)ê|ê(?=n)|ã(?=[oes]|$)|õ(?=e))+",  # Portuguese
            "[a-z]*[àèéìòù]",  # Italian
            "[a-zàçèéíïòóúü]+",  # Catalan
            "[a-zåæøé]+|[a-zåäöé]+",  # Danish, Norwegian, Swedish
            "µ[a-z]{0,3}|[a-z]{0,2}[²³]|[ºª¼½¾][a-z]?",
        ]
    )
)
_USUAL_UTF8 = re.compile(rb"[\xc2-\xc5\xd0\xd1][\x80-\xbf]|[\xe2-\xf0][\x80-\xbf]{2}")
_KANA = re.compile("[\u3041-\u30ff]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_WORD = re.compile(r"[^\W\d_]+")
_SYMBOL_IN_A_WORD = re.compile(r"[^\W\d_][^\x00-\x7f\w’‘´–—…\xa0\xad·®™°×•][^\W\d_]|[a-z][‚„¡¿¤¦¨¬¯¸ˆ˜‡‰‹]|\ufffd")


def by_mark(source: Source) -> str | None:
    """From a byte order mark, or from the zero bytes that UTF-16 gives to digits, delimiters and line ends."""
    head = source.head()
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    named = source.options.encoding and codecs.lookup(source.options.encoding).name
    if named in (None, "utf-16") and max(even, odd) > max(len(head) // 50, 4 * min(even, odd), 1):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        if b"\n" not in head or "\n" in head.decode(encoding, "replace"):
            return encoding
    return {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(named or "")


def by_content(data: bytes, name: str) -> str:
    """For bytes that are not all ASCII. Raises InputRefused when more than one reading is likely."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(data, final=len(data) < 2**20)
    bad = text.count("\ufffd") - data.count("\ufffd".encode())
    if not bad or len(text) - len(text.encode("ascii", "ignore")) - bad >= bad:
        return "utf-8"
    lines = [line for line in data.splitlines() if not line.isascii()]
    # A file joined from UTF-8 and something else: reading it all as the other would garble the UTF-8 unnoticed.
    if sum(map(_is_utf8, lines)) > len(lines) // 20:
        return "utf-8"
    sample = b"\n".join(lines[:2000])[: 2**18]
    encoding = "cp1252" if _is_western(sample.decode("cp1252", "replace")) else _clear_winner(sample, name)
    log.warning("%s is not UTF-8: read as %s. If that is wrong, set input_options.encoding.", name, encoding)
    return encoding


def refuse_utf8_within(data: bytes, name: str) -> None:
    """For a file taken to be cp1252, which would garble any line of UTF-8 in it."""
    if _USUAL_UTF8.search(data):
        for line in data.splitlines():
            if _USUAL_UTF8.search(line) and _is_utf8(line):
                cause = f"it mixes a legacy encoding with UTF-8, as in: {excerpt(line.decode())}"
                raise InputRefused(f"{name}: {cause}. Save it all as UTF-8, or set input_options.encoding.")


def _is_utf8(line: bytes) -> bool:
    return "\ufffd" not in line.decode(errors="replace")


def _is_western(text: str) -> bool:
    words = [word for word in _WORD.findall(text) if not word.isascii()]
    odd = len(_SYMBOL_IN_A_WORD.findall(text))
    for word in words:
        accents = len(word) - len(word.encode("ascii", "ignore"))
        mixed_case = any(a.islower() and b.isupper() and not b.isascii() for a, b in pairwise(word))
        odd += mixed_case or accents == len(word) > 1 or accents > 4 or not _WESTERN_WORD.fullmatch(word.lower())
    return odd <= len(words) // 30


def _clear_winner(sample: bytes, name: str) -> str:
    from charset_normalizer import from_bytes

    japanese = sample.decode("cp932", "replace")
    if "\ufffd" not in japanese[:-1] and len(_KANA.findall(japanese)) > max(10, len(_NOT_ASCII.findall(japanese)) / 3):
        return "cp932"
    matches = list(from_bytes(sample, cp_isolation=_CANDIDATES, preemptive_behaviour=False))
    evidence = len(sample) - len(sample.decode("ascii", "ignore"))
    if matches and evidence >= 100:
        best, rivals = matches[0], matches[1:]
        # Latin code pages share most letters, so that statistics cannot tell them apart.
        is_latin = evidence < len(re.findall(rb"[a-zA-Z][\x80-\xff]|[\x80-\xff][a-zA-Z]", sample)) * 1.5
        leads = all(best.coherence - rival.coherence > 0.2 or rival.chaos - best.chaos > 0.1 for rival in rivals)
        if leads and best.chaos < 0.05 and not is_latin and best.encoding != "cp1252":
            return best.encoding
    first = sample.split(b"\n")[0]
    start = max(0, next(index for index, byte in enumerate(first) if byte > 127) - 15)
    readings = {
        excerpt(first[start:].decode(encoding, "replace"), 40): encoding
        for encoding in reversed([*(match.encoding for match in matches[:3]), "cp1252"])
    }
    shown = "; ".join(f"{encoding} gives {reading}" for reading, encoding in reversed(readings.items()))
    raise InputRefused(
        f"{name}: it is not UTF-8, and its encoding is ambiguous: {shown}. "
        "Set input_options.encoding, or save the file as UTF-8."
    )
