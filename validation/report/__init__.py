"""What a run did, for people: one self-contained HTML page, and the same in Markdown."""

from rowmill.validation.report.account import Account
from rowmill.validation.report.markdown import to_markdown
from rowmill.validation.report.page import REPORT, UNPUBLISHED_REPORT, to_html
from rowmill.validation.report.survey import survey

__all__ = ["REPORT", "UNPUBLISHED_REPORT", "Account", "survey", "to_html", "to_markdown"]
