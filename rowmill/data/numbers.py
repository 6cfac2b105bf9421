"""Numbers and booleans as people spell them. Each parser raises ValueError for what it cannot be sure of.

Babel's parse_decimal, tried under six locales, either reads 4.0 as 40 or, when strict, refuses `1 234`. Both ways it
refuses `(6)`, `7-` and a Unicode minus sign, and takes `1_0` for ten.
"""

import math
import re
from decimal import Decimal, InvalidOperation
from unicodedata import normalize

_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0", "falsch", "faux", "falso"), False),
}
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)")


def _number_pattern(mark: str, groupers: str) -> re.Pattern[str]:
    # Groups of two before the last are the Indian way: 12,34,567.
    grouped = "|".join(rf"[1-9]\d{{0,2}}(?:[{g}]\d{{3}})+|[1-9]\d?(?:[{g}]\d\d)+[{g}]\d{{3}}" for g in groupers)
    return re.compile(rf"([+-]?)(\d*|{grouped})(?:[{mark}](\d*))?(e[+-]?\d{{1,4}})?", re.ASCII)


_PATTERNS = {".": _number_pattern(".", ", '’"), ",": _number_pattern(",", ". '’")}


def readings(text: str) -> dict[str, Decimal]:
    """What the text means under each decimal mark that fits it."""
    # Normalising would turn 2² into 22.
    if any(sign in text for sign in "⁰¹²³⁴⁵⁶⁷⁸⁹") or len(text) > 400:
        return {}
    text = normalize("NFKC", text).strip().lower().replace("\u2212", "-")
    if _NOT_FINITE.fullmatch(text):
        return dict.fromkeys(_PATTERNS, Decimal(text))
    # Accountants' negatives: (12) and 12-.
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    found = {}
    for mark, pattern in _PATTERNS.items():
        if parts := pattern.fullmatch(text):
            sign, whole, fraction, exponent = parts.groups("")
            try:
                found[mark] = Decimal(f"{sign}{re.sub(r'[^0-9]', '', whole)}.{fraction}{exponent}")
            except InvalidOperation:
                continue
    return found


def to_int(number: Decimal | float | int) -> int:
    if not math.isfinite(float(Decimal(number))) or number != int(number):
        raise ValueError("is not a whole number")
    if not -(2**63) <= number < 2**63:
        raise ValueError("does not fit in 64 bits")
    if isinstance(number, float) and abs(number) > 2**53:
        raise ValueError("has lost digits as a float")
    # Spreadsheets save long ids as 1.23457E+15.
    if isinstance(number, Decimal) and number.adjusted() >= 11:
        _, digits, exponent = number.as_tuple()
        if len(digits) > 1 and int(exponent) > 0:
            raise ValueError("may have lost digits to its exponent")
    return int(number)


def to_float(number: Decimal | float | int) -> float:
    if isinstance(number, float):
        return number
    exact = Decimal(number)
    if exact.is_finite() and math.isinf(float(exact)):
        raise ValueError("is too large for a float")
    return float(exact)


def to_bool(value: object) -> bool:
    if (meaning := _BOOLEANS.get(str(value).strip().lower())) is None:
        raise ValueError("is not true or false")
    return meaning
