"""Which row of a table names its columns. Shared by delimited text and workbooks."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rowmill.datasets.names import loose
from rowmill.datasets.readers.base import refuse_repeated

log = logging.getLogger(__name__)

DEEPEST_HEADER = 50
_NUMBER_OR_DATE = re.compile(r"[-+\d.,/: ]+")


@dataclass(frozen=True)
class Header:
    index: int
    """Its place among the rows."""
    matches: int
    """How many of the job's columns it names."""


def find_header(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> Header | None:
    """The first row, unless what stands above a later one can only be a title. None when all rows are blank."""
    filled = [sum(1 for cell in row if cell.strip()) for row in rows]
    used = [index for index, count in enumerate(filled) if count]
    if not used:
        return None
    names = set(map(loose, wanted))

    def is_under_a_title(index: int) -> bool:
        above = [other for other in used if other < index]
        narrower = all(filled[other] < filled[index] or rows[other][0].startswith("#") for other in above)
        return narrower or not filled[index - 1]

    def matches(index: int) -> int:
        return len(names.intersection(loose(cell) for cell in rows[index] if len(cell) < 500))

    best = max((index for index in used[:DEEPEST_HEADER] if is_under_a_title(index)), key=matches)
    if matches(best) and (filled[best] > 1 or len(rows[best]) == 1):
        return Header(best, matches(best))
    if matches(best):
        # A title can be a column's name too.
        wider = [i for i in used[:DEEPEST_HEADER] if filled[i] > 1 and is_under_a_title(i) and matches(i)]
        return Header(wider[0] if wider else best, matches(best))
    usual = Counter(filled[index] for index in used).most_common(1)[0][0]
    for index in used[:DEEPEST_HEADER]:
        if filled[index] > 1 and (filled[index] >= usual or all(filled[index + 1 : index + 4])):
            # pandas leaves the index's name empty, and a header has no bare numbers where data has.
            is_header = not any(_NUMBER_OR_DATE.fullmatch(cell) for cell in rows[index])
            titled = is_under_a_title(index) and bool(rows[used[0]][0].strip() or not filled[index - 1])
            if is_header and titled and (filled[used[0]] == 1 or not filled[index - 1]):
                return Header(index, 0)
            if filled[index] >= usual:
                break
    return Header(used[0], 0)


def column_names(header: Sequence[str], rows: Sequence[Sequence[str]], place: str) -> dict[int, str]:
    """Names by position. A column without a name is called after its position, or left out if `rows` leave it empty."""
    names = {
        index: name if name.strip() else f"column_{index + 1}"
        for index, name in enumerate(header)
        if name.strip() or any(len(row) == len(header) and row[index].strip() for row in rows)
    }
    refuse_repeated(list(names.values()), place)
    return names


def report_title(place: str) -> None:
    log.warning("%s is taken as the header. If that is wrong, set input_options.header_line.", place)
