"""The step that asks a model about each row."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from rowmill._util.secrets import redact
from rowmill.data import Table
from rowmill.engines import engine_class, warm
from rowmill.executors import Assignment, Executor, Progress, create_executor
from rowmill.job.settings import ModeSettings, PlanSettings
from rowmill.modes import Mode, mode_class
from rowmill.modes.columns import DETAILS, added_columns, refuse_hiding
from rowmill.plan import Plan, make_plan
from rowmill.plan.render import Rendered, render_table
from rowmill.steps.added_columns import ColumnWriter
from rowmill.steps.base import RENAME, Step
from rowmill.steps.batches import with_batches
from rowmill.steps.counts import Counts
from rowmill.steps.expression import Expression
from rowmill.steps.failures import failed_in, named, partitions_for_expression
from rowmill.steps.merge import Merger, distinct_payloads
from rowmill.steps.row_expression import bind_condition
from rowmill.steps.servers import Servers, find_servers
from rowmill.store import ModelCache
from rowmill.store.ledger import Ledger
from rowmill.store.servers import record_server
from rowmill.types import SKIPPED, Failure


class ModelStep(Step):
    """It gives its table in three phases, which the flow runs as tasks: `plan`, asking through `executor`, and `merge`.

    A row that lacks a value which the step needs is not asked, and goes out with that value's failure.
    """

    def __init__(
        self,
        mode: ModeSettings,
        planning: PlanSettings,
        assignment: Assignment,
        ledger: Ledger,
        when: Expression | None = None,
    ) -> None:
        self.name, self.kind = assignment.step, mode.requests.kind
        self.settings = mode
        self._mode_class = mode_class(mode.requests.kind, assignment.model.engine)
        self._planning = planning
        self._when = when
        self._scratch = assignment.scratch
        self.ledger = ledger
        self.assignment = assignment
        self.frees_its_model = True
        """False when a later step may use what its engine has loaded."""
        self.servers: Servers | None = None
        """Known once it has planned, if its engine speaks to a server."""
        self.earlier_cost = 0.0
        """Of the batches that earlier runs collected for it, since its job last finished."""
        self.last_mode: Mode
        """As it was when the step last gave a table."""
        self.planned: Table
        """The table that it last planned, with each row that it does not ask marked."""
        self.stand_ins: Path | None = None
        """Payloads for the rows that were not asked after all: see `Merger`."""

    @property
    def models(self) -> list["ModelStep"]:
        """Itself, and any that asks another model for it, in the order of asking."""
        return [self]

    @property
    def wanted_columns(self) -> list[str]:
        return [*self._mode_class.wanted_columns(self.settings), *(self._when.names if self._when else ())]

    @property
    def added_names(self) -> list[str]:
        column, more = self.settings.output_column, self._mode_class.more_fields(self.settings)
        return [column, *(f"{column}_{name}" for name in (*DETAILS.names, *more))]

    @property
    def reads_only_wanted_columns(self) -> bool:
        return self._mode_class.reads_only_wanted_columns(self.settings)

    def describe(self) -> str:
        model, urls = self.assignment.model, self.assignment.engine.server.urls
        engine = f"{model.engine} ({', '.join(map(redact, urls))})" if urls else model.engine
        name = model.name or "not named"
        if model.revision:
            name += f" at {model.revision[:12]}"
        if note := self._mode_class.describe_model(model):
            name += f", {note}"
        return f"Engine: {engine}. Model: {name}." + (f" Only when {self._when}." if self._when else "")

    def describe_plan(self, plan: Plan) -> str:
        return plan.describe(is_one_of_steps=self.settings.is_one_of_steps)

    def mode(self, schema: pa.Schema) -> Mode:
        """Raises BadJob or InputRefused when the step does not fit a table with these columns."""
        return self._mode_class(self.settings, self.assignment.model, schema, self._scratch / "mode")

    def rehearse(self, table: Table) -> Table:
        mode = self.last_mode = self.mode(table.schema)
        added, remedy = added_columns(mode), RENAME if self.name else "Set output_column to another name."
        refuse_hiding(table.schema, added.names, self.settings.input.name, remedy)
        if self._when:
            bind_condition(self._when, table.schema)
        if self.name:
            mode.refuse_unknown_keys()
        with ColumnWriter(self._scratch, added) as writer:
            return table.marked([], _value_columns(mode)).extended(writer.path)

    def rows_to_ask(self, table: Table) -> Table:
        """The same rows, where each that it does not ask is marked."""
        columns = self.mode(table.schema).columns
        return (table.marked(self._unwanted(table, self._when)) if self._when else table).needing(columns)

    def plan(self, table: Table) -> Plan:
        return self.plan_rows(self.rows_to_ask(table))

    def plan_rows(self, rows: Table, render: Callable[[Table, Mode, bytes, Path], Rendered] = render_table) -> Plan:
        """`rows` are those of `rows_to_ask`."""
        self.planned, mode, folder = rows, self.mode(rows.schema), self._scratch / "plan"
        plan = make_plan(rows, mode, self.assignment.index, self.ledger, self._planning, folder, render=render)
        self.servers = find_servers(self.assignment, plan, will_ask=self.ledger.writes)
        self.ledger.planned(plan.digest, folder / "keys.parquet", plan.tag)
        if self.servers and plan.missing and self.ledger.writes:
            record_server(self.assignment.cache, self.servers.own)
        if self.servers:
            plan, self.earlier_cost = with_batches(self.assignment, plan)
        return plan

    def executor(self, plan: Plan, on_progress: Callable[[Progress], None]) -> Executor:
        self.assignment.budget.set_aside_for_other_steps(self.assignment.batches)
        cache = ModelCache(self.assignment.cache.folder, self.servers.own.id if self.servers else 0)
        return create_executor(replace(self.assignment, cache=cache, step=self.label(plan)), plan, on_progress)

    def label(self, plan: Plan) -> str | None:
        """What its progress on this plan is shown as."""
        return ", ".join(filter(None, (self.name, plan.part))) or None

    def merge(self, table: Table, plan: Plan) -> tuple[Table, Counts]:
        """In a run that only looks, the rows whose answers the store lacks are marked as unanswered."""
        if (hold := self.assignment.engine.held_for) and self.frees_its_model:
            warm.release_held(hold.run, hold.model)
        self.last_mode = self.settled_mode(table.schema, plan)
        merged, counts = self.merge_rows(table, self.planned, plan, self.last_mode)
        counts.warnings += self.last_mode.answer_warnings()
        self._remove_working_files()
        return merged, counts

    def settled_mode(self, schema: pa.Schema, plan: Plan) -> Mode:
        """With the types of the plan's answers, if they decide its columns'."""
        mode = self.mode(schema)
        mode.settle_types(distinct_payloads(plan, self.assignment.index))
        return mode

    def merge_rows(self, table: Table, planned: Table, plan: Plan, mode: Mode) -> tuple[Table, Counts]:
        """These may be one shard of the table that was planned, with the plan's keys for that shard."""
        path = self._scratch / "added.arrow"
        merger = Merger(mode, plan, self.assignment, path, may_lack=not self.ledger.writes, stand_ins=self.stand_ins)
        merged = table.marked(merger.failures(planned), _value_columns(mode) if self.name else None)
        return merged.extended(path), merger.counts

    def close(self, error: BaseException | None) -> None:
        """The run has ended."""
        if hold := self.assignment.engine.held_for:
            warm.release_held(hold.run)
        engine_class(self.assignment.model.engine).after_run(self.assignment.engine, self.assignment.model)
        self.ledger.close(error)

    def _unwanted(self, table: Table, when: Expression) -> Iterator[tuple[int, Failure]]:
        """The rows for which the condition does not hold, or cannot be told."""
        condition = bind_condition(when, table.schema)
        for partition in partitions_for_expression(table, condition.columns):
            holds, own = condition.holds(partition)
            unwanted = dict.fromkeys(np.flatnonzero(~holds).tolist(), SKIPPED)
            unwanted |= {index: named(self.name, failure) for index, failure in own.items()} | failed_in(partition)
            yield from ((partition.ids[index], unwanted[index]) for index in sorted(unwanted))

    def _remove_working_files(self) -> None:
        """The table may be kept for long, as by a notebook, and needs only its columns."""
        for path in self._scratch.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)


def _value_columns(mode: Mode) -> list[str]:
    """All but the error column, which a later step may read to learn of a failure."""
    return [name for name in added_columns(mode).names if name != f"{mode.settings.output_column}_error"]
