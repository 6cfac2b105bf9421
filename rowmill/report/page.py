"""The HTML page. It holds no script and loads nothing."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from rowmill._util.secrets import redact
from rowmill.report import plots
from rowmill.report.report_data import ReportData

REPORT = "report.html"
# The page beside a published output describes that output, whatever later runs come to.
UNPUBLISHED_REPORT = "unpublished.report.html"


def to_html(data: ReportData) -> bytes:
    drawn = [
        *plots.throughput(data.timeline),
        *(plots.token_lengths(side, histogram) for side, histogram in data.survey.lengths.items()),
    ]
    job = json.dumps(data.manifest["job"], indent=2, ensure_ascii=False)
    return template("page.html").render(run=data, plots=drawn, job=job).encode(errors="replace")


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_secrets,
    )
    environment.filters["number"] = "{:,}".format
    return environment.from_string(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _without_secrets(value: Any) -> Any:
    return redact(value) if type(value) is str else value
