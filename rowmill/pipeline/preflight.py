"""The whole job is tried on a table with no rows before a model loads, so that a typo costs no GPU time."""

from collections.abc import Sequence

from rowmill.data import Table, first_rows
from rowmill.job.settings import CheckSettings
from rowmill.output.destination import Destination
from rowmill.output.formatters import load_formatter
from rowmill.pipeline.assembly import Assembly
from rowmill.steps import Step
from rowmill.steps.base import naming
from rowmill.validation import validate_checks


def preflight(
    table: Table, steps: Sequence[Step], assembly: Assembly, checks: CheckSettings, destination: Destination
) -> None:
    """Raises BadJob or InputRefused."""
    table = first_rows(table, 0, destination.scratch)
    for step in steps:
        with naming(step.name):
            table = step.rehearse(table)
    table = assembly.whole(table)
    assembly.metrics.compute(table)
    assembly.published(table)
    load_formatter(destination.settings, assembly.mode_to_format())
    validate_checks(checks, table.schema)
