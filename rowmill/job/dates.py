"""A run's date in its paths and SQL: `{date}`, `{date-1}` for the day before, `{date:%Y/%m/%d}` for another form."""

import re
from datetime import datetime, timedelta
from operator import attrgetter

from rowmill._util.urls import SQLITE, cannot_hold_a_store
from rowmill.errors import BadJob
from rowmill.job.job import Job

_PLACEHOLDER = re.compile(r"\{date(?P<days>[+-]\d{1,4})?(?::(?P<form>[^{}]+))?\}")
_NEAR_MISS = re.compile(r"\{\{\s*date\b[^{}]*\}\}|\{\s*date\b[^{}]*\}")
_DATED_FIELDS = ("input", "output", "input_options.table", "input_options.query", "output_options.table")


def has_date(job: Job) -> bool:
    return any(_NEAR_MISS.search(text) for text in (*_may_be_dated(job).values(), job.store or ""))


def _may_be_dated(job: Job) -> dict[str, str]:
    return {name: text for name in _DATED_FIELDS if (text := attrgetter(name)(job))}


def with_steady_store(job: Job) -> Job:
    """The default store goes above the first dated folder: one that moved with the date would pay again each day."""
    if _NEAR_MISS.search(job.store or ""):
        raise BadJob("store: with a date in it, each day would pay again for every row. Take the date out.")
    path = (job.output or job.input).removeprefix(SQLITE)
    first = _PLACEHOLDER.search(path)
    if job.store or first is None or cannot_hold_a_store(path):
        return job
    folder, slash, _ = path[: first.start()].rpartition("/")
    if folder.endswith(":/"):
        raise BadJob("store: a bucket with a date in its name has no lasting place for the answers. Set store.")
    return job.model_copy(update={"store": f"{folder}{slash}.rowmill"})


def dated(job: Job, when: datetime | None = None) -> Job:
    """The job with the date filled in, by default this machine's today. Raises BadJob."""
    moment = when or datetime.now().astimezone()

    def fill(match: re.Match[str]) -> str:
        return (moment + timedelta(days=int(match["days"] or 0))).strftime(match["form"] or "%Y-%m-%d")

    result = with_steady_store(job)
    for name, text in _may_be_dated(job).items():
        for written in _NEAR_MISS.findall(text):
            if not _PLACEHOLDER.fullmatch(written):
                raise BadJob(f"{name}: {written} is not a date. Write {{date}}, {{date-1}} or {{date:%Y/%m/%d}}.")
        field, _, option = name.partition(".")
        filled = _PLACEHOLDER.sub(fill, text)
        value = getattr(result, field).model_copy(update={option: filled}) if option else filled
        result = result.model_copy(update={field: value})
    return result
