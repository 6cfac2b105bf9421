"""What a run did, for people: one self-contained HTML page, and the same in Markdown."""

from rowmill.report.markdown import to_markdown
from rowmill.report.page import REPORT, UNPUBLISHED_REPORT, to_html
from rowmill.report.report_data import ReportData
from rowmill.report.survey import survey

__all__ = ["REPORT", "UNPUBLISHED_REPORT", "ReportData", "survey", "to_html", "to_markdown"]
