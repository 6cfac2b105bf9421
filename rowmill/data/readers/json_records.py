"""Parses the text of JSON records, and finds the broken ones."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import orjson

from rowmill._util import jsontext
from rowmill.data.readers.base import DEEPEST_NESTING, Broken, JsonRows, RowGroup, excerpt
from rowmill.data.readers.source import Source
from rowmill.data.readers.text import Text, is_decoded

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
TOO_DEEP = Broken(f"it is nested more than {DEEPEST_NESTING} levels deep", "Flatten it.")


def parse_records(texts: list[bytes], lines: Sequence[int], text: Text, source: Source) -> RowGroup:
    if max(map(len, texts)) > source.record_limit:
        index = next(index for index, written in enumerate(texts) if len(written) > source.record_limit)
        raise source.too_large(lines[index])
    records = _parse_ordinary(texts)
    if records is not None:
        return RowGroup(JsonRows(texts, records, surrogates=False), lines)
    records, broken = [], {}
    for index, written in enumerate(texts):
        # Files that were joined keep their byte order marks.
        written = written.removeprefix(b"\xef\xbb\xbf")
        ordinary = _parse_ordinary([written])
        record = ordinary[0] if ordinary else _parse_carefully(written, text)
        if isinstance(record, Broken):
            broken[index] = record
            record = {}
        records.append(record)
        texts[index] = written if record else b"{}"
    return RowGroup(JsonRows(texts, records, surrogates=True), lines, broken)


def _parse_ordinary(texts: list[bytes]) -> list[dict[str, Any]] | None:
    """The records, if orjson can be trusted with every one of them."""
    joined = b"\n".join(texts)
    if jsontext.has_huge_integer(joined) or any(_is_too_deep(t) for t in texts if len(t) > 2 * DEEPEST_NESTING):
        return None
    try:
        records = list(map(orjson.loads, texts))
    except orjson.JSONDecodeError:
        return None
    if set(map(type, records)) != {dict} or not all(records):
        return None
    # orjson keeps the last of a repeated key, which then is missing from the records when they are written again.
    is_flat = _most_keys(joined) == sum(map(len, records))
    return records if is_flat or _count_keys(orjson.dumps(records)) == _count_keys(joined) else None


def _most_keys(data: bytes) -> int:
    """A quick upper bound: the colons that follow a quote or white space."""
    codes = np.frombuffer(data, np.uint8)
    return int(np.count_nonzero(codes[np.flatnonzero(codes == ord(":")) - 1] <= ord('"')))


def _count_keys(data: bytes) -> int:
    return data.translate(None, b" \t").count(b'":')


def _is_too_deep(written: bytes) -> bool:
    if written.count(b"[") + written.count(b"{") <= DEEPEST_NESTING:
        return False
    return bool(_depths(written).max(initial=0) > DEEPEST_NESTING)


def is_open(written: bytes) -> bool:
    """Whether the text ends before its first bracket is closed."""
    return bool(_depths(written).min(initial=1) > 0)


def _depths(written: bytes) -> npt.NDArray[np.int32]:
    """The depth of nesting after each bracket that is outside a string."""
    steps = _STRING.sub(b"", written).translate(_STEPS, _NOT_BRACKETS)
    return np.frombuffer(steps, np.int8).cumsum(dtype=np.int32)


def _parse_carefully(written: bytes, text: Text) -> dict[str, Any] | Broken:
    """The slow path, which reads what orjson cannot and says what is wrong with the rest."""
    line = written.decode(errors="surrogatepass")
    if not is_decoded(line):
        return text.undecodable(line)
    if _is_too_deep(written):
        return TOO_DEEP
    try:
        record = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at').lower()} at character {error.pos + 1}"
        return Broken(f"it is not valid JSON ({cause})", "Correct or remove the line.", line)
    except KeyError as error:
        return Broken(f"it has the key {excerpt(error.args[0])} twice", "Keep one.", line)
    except ValueError:
        return Broken("it has an integer of more than 4,300 digits", "Put it in quotes.", line)
    if not isinstance(record, dict):
        return Broken("it is not a JSON object", 'Give each value a name, as in {"input": ...}.', line)
    if not all(map(is_decoded, record)):
        return Broken("a key has a lone surrogate", "Rename it.", line)
    return record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise KeyError(key)
    return record
