"""Checks on the input and the output."""

from rowmill.validation.checks import check_input, check_output, preload, validate_checks
from rowmill.validation.results import CheckResult, FailingRow, Verdict

__all__ = ["CheckResult", "FailingRow", "Verdict", "check_input", "check_output", "preload", "validate_checks"]
