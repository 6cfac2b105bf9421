"""From the last step's table to the one that is checked and published."""

from collections.abc import Sequence
from pathlib import Path

from rowmill.data import Table, match_column
from rowmill.job.settings import OutputSettings
from rowmill.modes import Mode
from rowmill.output.selection import selected
from rowmill.report.survey import Survey, survey
from rowmill.steps import ModelStep, Step
from rowmill.steps.counts import Counts
from rowmill.steps.failures import is_of_a_step
from rowmill.steps.metrics import Metrics
from rowmill.steps.row_errors import with_row_errors


class Assembly:
    def __init__(self, steps: Sequence[Step], output: OutputSettings, input_name: str, scratch: Path) -> None:
        self._steps = steps
        self._has_steps = steps[0].name is not None
        self._select = output.select
        self._input_name = input_name
        self._scratch = scratch
        self.metrics = Metrics(output.metrics, input_name, scratch)

    def whole(self, table: Table) -> Table:
        """With every column, and each failure as its row's. The checks and the metrics see this."""
        if self._has_steps or self._select:
            table = with_row_errors(table, self._scratch)
        return table.with_all_failures()

    def published(self, whole: Table) -> Table:
        if not self._select:
            return whole
        errors = [f"{step.added_names[0]}_error" for step in self._steps if step.added_names]
        return selected(whole, self._select, errors, self._input_name)

    def mode_to_format(self) -> Mode | None:
        """That of the last model step, unless its answers have been collected since."""
        for step in reversed(self._steps):
            if isinstance(step, ModelStep):
                return step.last_mode
            if step.kind == "collect":
                break
        return None

    def failures(self, whole: Table) -> Counts | None:
        """See `events.Assembled`."""
        if not self._has_steps:
            return None
        counts = Counts()
        for row, failure in whole.failures():
            counts.add_failure(whole, row, failure, is_carried=is_of_a_step(failure))
        return counts

    def survey(self, whole: Table) -> Survey:
        names = whole.schema.names
        added = {name for step in self._steps for name in step.added_names}
        answers = [step.added_names[0] for step in self._steps if step.added_names]
        mode = self.mode_to_format()
        if mode and not self._has_steps:
            return survey(whole, mode.columns or mode.schema.names, answers, f"{answers[0]}_error", answers[0])
        wanted = (match_column(name, names) for step in self._steps for name in step.wanted_columns)
        inputs = [name for name in dict.fromkeys(wanted) if name and name not in added]
        return survey(whole, inputs or [name for name in names[:-1] if name not in added], answers, names[-1], None)
