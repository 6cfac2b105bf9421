"""A web page's text, laid out by inscriptis."""

import codecs
import re
from contextlib import suppress
from typing import Any

from rowmill.data.readers.source import Source
from rowmill.errors import InputRefused, require

_CHARSET = re.compile(rb"""<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
# A browser shows what follows these, and libxml2 drops it. Nor does it take a declaration in text that is decoded.
_IGNORED_TAGS = re.compile(r"</(?:html|body)\s*>|<\?xml[^>]*>", re.IGNORECASE)
# Those that inscriptis would run together, or show.
_BLOCKS = ("section", "dl", "dt", "dd", "details", "summary", "center", "hr", "form", "fieldset", "legend", "option")
_HIDDEN = "//template | //noscript | //*[@hidden and @hidden != 'until-found']"


def declared_encoding(head: bytes) -> str | None:
    """The code page that a page names for itself, if Python has it."""
    try:
        name = codecs.lookup(found[1].decode()).name if (found := _CHARSET.search(head)) else "utf-8"
        b"a".decode(name, "ignore")  # Some codecs, such as hex, are not for text.
    except LookupError:
        return None
    if name.startswith("utf"):
        return None
    return "cp1252" if name in ("ascii", "iso8859-1") else name  # As browsers read them.


def page_text(page: str, source: Source) -> str:
    require(f"Reading {source.name}", "documents", "inscriptis")
    from inscriptis.html_engine import Inscriptis
    from lxml import etree, html

    # Without huge_tree, it stops at an embedded picture of 10 MB or at 255 unclosed tags.
    parser = html.HTMLParser(huge_tree=True)
    tree = etree.fromstring(_IGNORED_TAGS.sub("", page) or " ", parser)
    if tree is None:
        return ""
    for element in tree.xpath(_HIDDEN):
        element.clear(keep_tail=True)
    if not parser.error_log.filter_from_fatals():
        with suppress(RecursionError):
            return str(Inscriptis(tree, _layout()).get_text()).strip()
    raise InputRefused(f"{source.name}: its HTML is nested too deeply to read. Close its tags, or save it as text.")


def _layout() -> Any:
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_properties import Display
    from inscriptis.model.config import ParserConfig
    from inscriptis.model.html_element import HtmlElement

    blocks = {tag: HtmlElement(display=Display.block) for tag in _BLOCKS}
    return ParserConfig(css=CSS_PROFILES["strict"] | blocks | {"sup": HtmlElement(prefix="^")})
