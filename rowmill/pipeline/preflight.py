"""What only the later stages use is tried before a model loads, so that a typo there costs no GPU time."""

import pyarrow as pa

from rowmill.job.settings import CheckSettings, OutputSettings
from rowmill.output.formatters import load_formatter
from rowmill.steps import ModelStep
from rowmill.validation import validate_checks


def preflight(schema: pa.Schema, step: ModelStep, checks: CheckSettings, output: OutputSettings) -> None:
    """Raises BadJob or InputRefused."""
    load_formatter(output, step.mode(schema))
    validate_checks(checks, step.output_schema(schema))
