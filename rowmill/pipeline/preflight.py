"""The whole job is tried on a table with no rows before a model loads, so that a typo costs no GPU time."""

from collections.abc import Sequence

import pyarrow as pa

from rowmill.data import JSON, Table, first_rows
from rowmill.data.schema import with_leaves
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
    published = assembly.published(table)
    has_formatter = load_formatter(destination.settings, assembly.mode_to_format()) is not None
    destination.rehearse(None if has_formatter else published.schema.names)
    added = {name for step in steps for name in step.added_names}
    validate_checks(checks, pa.schema([_open(field) if field.name in added else field for field in table.schema]))


def _open(field: pa.Field) -> pa.Field:
    """A function's values have no type yet. Like JSON, they may turn out to have any field."""
    return field.with_type(with_leaves(field.type, lambda leaf: JSON if leaf == pa.null() else leaf))
