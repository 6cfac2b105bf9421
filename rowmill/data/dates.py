"""Dates and times as people spell them.

dateutil and pandas guess where this module must refuse: told that the day is first, they read 2024-02-01 as 2 January
and still accept 2/13/2024, and they complete `10:30` with today's date. fromisoformat reads only ISO 8601.
"""

import datetime as dt
import re
from contextlib import suppress
from unicodedata import normalize

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 4, 9)}
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_TIME = re.compile(
    r"(?:t|,? | at )(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d{1,6})0*)?)? ?([ap]m)?"
    r" ?(z|utc|gmt|(?:utc|gmt)?([+-])(\d\d)(?::?([0-5]\d))?)?$",
    re.ASCII,
)
_COMPACT = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)", re.ASCII)
_NUMERIC = re.compile(r"(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})", re.ASCII)
_DAY_FIRST = re.compile(r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?[- ]?(?P<m>[a-z]+)\.?,?[- ]?(?P<y>\d{4}|\d\d)", re.ASCII)
_MONTH_FIRST = re.compile(r"(?P<m>[a-z]+)\.? (?P<d>\d\d?)(?:st|nd|rd|th)?,? (?P<y>\d{4})", re.ASCII)
ORDERS = ("dmy", "mdy", "ymd")


def readings(text: str) -> dict[str, dt.datetime]:
    """What the text means under each order of day, month and year that fits it."""
    if len(text) > 100:
        return {}
    text = _WEEKDAY.sub("", " ".join(normalize("NFKC", text).lower().split()))
    time = dt.time()
    if clock := _TIME.search(text):
        text = text[: clock.start()]
        try:
            time = _time(clock)
        except ValueError:
            return {}
    found = {}
    for order, (year, month, day) in _dates(text).items():
        with suppress(ValueError):
            found[order] = dt.datetime.combine(dt.date(_year(year), int(month), int(day)), time)
    return found


def _dates(text: str) -> dict[str, tuple[str, str, str]]:
    """The year, month and day under each order. A spelling with one meaning has it under every order."""
    if compact := _COMPACT.fullmatch(text):
        return dict.fromkeys(ORDERS, (compact[1], compact[2], compact[3]))
    if named := _DAY_FIRST.fullmatch(text) or _MONTH_FIRST.fullmatch(text):
        return dict.fromkeys(ORDERS, (named["y"], str(_MONTHS.get(named["m"], 0)), named["d"]))
    if not (numeric := _NUMERIC.fullmatch(text)):
        return {}
    first, _, middle, last = numeric.groups()
    if len(first) == 4:
        return dict.fromkeys(ORDERS, (first, middle, last))
    return {"dmy": (last, middle, first), "mdy": (last, first, middle), "ymd": (first, middle, last)}


def _year(text: str) -> int:
    if len(text) == 2:
        return int(text) + (2000 if int(text) < 69 else 1900)
    if len(text) != 4:
        raise ValueError(text)
    return int(text)


def _time(clock: re.Match[str]) -> dt.time:
    hours, minutes, seconds, fraction, half, zone, sign, zone_hours, zone_minutes = clock.groups("")
    hour = int(hours)
    if half:
        if not 1 <= hour <= 12:
            raise ValueError(hours)
        hour = hour % 12 + (12 if half == "pm" else 0)
    offset = dt.timedelta(hours=int(zone_hours or 0), minutes=int(zone_minutes or 0))
    tzinfo = dt.timezone(-offset if sign == "-" else offset) if zone else None
    return dt.time(hour, int(minutes), int(seconds or 0), microsecond=int(fraction.ljust(6, "0")), tzinfo=tzinfo)
