"""A document's text: plain text and Markdown as they are, HTML as a browser lays it out, and a PDF's text layer."""

import logging
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from rowmill.data.readers.html import declared_encoding, page_text
from rowmill.data.readers.source import Source
from rowmill.data.readers.text import Text, is_decoded
from rowmill.errors import InputRefused, require

log = logging.getLogger(__name__)

_HTML = (".html", ".htm", ".xhtml")
# PDFium is not thread-safe, and runs may share a process.
_PDFIUM = threading.Lock()
# It has characters of its own for a hyphen at a line's end.
_LINE_END_HYPHEN = re.compile(r"(.?)[\x02\ufffe](?=(.?))")


def read_text(source: Source, extension: str) -> str:
    """With line feeds for line ends. Raises InputRefused, with the file's name first, if the file has none to give."""
    head = source.head()
    if extension == ".pdf" or head.startswith(b"%PDF-"):
        text = _from_pdf(source)
    elif extension in _HTML:
        text = page_text(_decoded(source, declared_encoding(head)), source)
    else:
        text = _decoded(source)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decoded(source: Source, declared: str | None = None) -> str:
    text = Text(source, declared=declared)
    while not text.ended:
        text.read_more()
        _refuse_too_long(len(text.pending), source)
    if "\0" in text.pending:
        raise InputRefused(f"{source.name}: it is not text. Convert it to text, Markdown, HTML or PDF.")
    if not is_decoded(text.pending):
        broken = text.undecodable("")
        raise InputRefused(f"{source.name}: {broken.cause}. {broken.remedy}")
    return text.pending


def _from_pdf(source: Source) -> str:
    require(f"Reading {source.name}", "documents", "pypdfium2")
    import pypdfium2

    texts, scans, length = [], [], 0
    try:
        with _PDFIUM, closing(pypdfium2.PdfDocument(source.seekable())) as pdf:
            for number, (text, is_picture) in enumerate(_pages(pdf), 1):
                texts += [text] if text else []
                scans += [number] if is_picture else []
                length += len(text)
                _refuse_too_long(length, source)
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise InputRefused(f"{source.name}: it needs a password. Save a copy without one.") from error
        raise source.damaged("PDF", error) from error
    if not texts:
        raise InputRefused(f"{source.name}: it has no text layer, as a scan has none. Run OCR on it first.")
    if scans:
        shown = ", ".join(map(str, scans[:10])) + (", ..." if len(scans) > 10 else "")
        log.warning("%s has pages with a picture and no text: %s. If they are scans, run OCR.", source.name, shown)
    return "\n\n".join(texts)


def _pages(pdf: Iterable[Any]) -> Iterator[tuple[str, bool]]:
    """Each page's text, and whether it has only a picture instead."""
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    for page in pdf:
        with closing(page):
            text = _LINE_END_HYPHEN.sub(_joined, page.get_textpage().get_text_bounded()).replace("\0", "").strip()
            yield text, not text and any(True for _ in page.get_objects([FPDF_PAGEOBJ_IMAGE]))


def _joined(hyphen: re.Match[str]) -> str:
    """Between small letters it mostly breaks a word. Elsewhere it is the word's own, as in non-US and COVID-19."""
    before, after = hyphen.groups()
    return before if before.islower() and after.islower() else f"{before}-"


def _refuse_too_long(characters: int, source: Source) -> None:
    if characters > source.record_limit:
        cause = f"its text is larger than {source.options.max_record_mb} MiB"
        raise InputRefused(f"{source.name}: {cause}. If it is meant, raise input_options.max_record_mb.")
