"""The HTML page. It holds no script and loads nothing."""

import json
from collections.abc import Iterator
from dataclasses import replace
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
        *(replace(plot, title=f"{step}: {plot.title}") if step else plot for step, plot in _throughput(data)),
        *(plots.token_lengths(side, histogram) for side, histogram in data.survey.lengths.items()),
    ]
    job = json.dumps(data.manifest["job"], indent=2, ensure_ascii=False)
    return template("page.html").render(run=data, plots=drawn, scores=plots.scores, job=job).encode(errors="replace")


def _throughput(data: ReportData) -> Iterator[tuple[str | None, plots.Plot]]:
    """Of several steps, each gets one plot."""
    for step, timeline in data.timelines.items():
        yield from ((step, plot) for plot in list(plots.throughput(timeline))[-1 if step else 0 :])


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
