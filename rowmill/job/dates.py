"""A run's date in its paths: `{date}`, `{date-1}` for the day before, `{date:%Y/%m/%d}` for another form."""

import re
from datetime import datetime, timedelta

from rowmill.errors import BadJob
from rowmill.job.job import Job

_PLACEHOLDER = re.compile(r"\{date(?P<days>[+-]\d{1,4})?(?::(?P<form>[^{}]+))?\}")
_NEAR_MISS = re.compile(r"\{\{\s*date\b[^{}]*\}\}|\{\s*date\b[^{}]*\}")


def has_date(job: Job) -> bool:
    return any(_NEAR_MISS.search(path or "") for path in (job.input, job.output, job.store))


def with_steady_store(job: Job) -> Job:
    """The default store goes above the first dated folder: one that moved with the date would pay again each day."""
    if _NEAR_MISS.search(job.store or ""):
        raise BadJob("store: with a date in it, each day would pay again for every row. Take the date out.")
    path = job.output or job.input
    first = _PLACEHOLDER.search(path)
    if job.store or first is None:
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

    paths = {name: path for name in ("input", "output") if (path := getattr(job, name))}
    for name, path in paths.items():
        for written in _NEAR_MISS.findall(path):
            if not _PLACEHOLDER.fullmatch(written):
                raise BadJob(f"{name}: {written} is not a date. Write {{date}}, {{date-1}} or {{date:%Y/%m/%d}}.")
    filled = {name: _PLACEHOLDER.sub(fill, path) for name, path in paths.items()}
    return with_steady_store(job).model_copy(update=filled)
