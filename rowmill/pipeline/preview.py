"""A run without a model: each step's plan, as far as the stored answers of those before it allow."""

from dataclasses import replace
from itertools import islice

from rowmill._util.humanize import count
from rowmill.data import Table
from rowmill.engines.tokens import TokenCounter
from rowmill.executors import Assignment
from rowmill.job.job import Job
from rowmill.modes import Mode
from rowmill.pipeline import events, stages
from rowmill.pipeline.cascading import run_cascade
from rowmill.pipeline.manifest import StepInfo
from rowmill.pipeline.options import RunOptions
from rowmill.pipeline.reporting import refuse_unwritable_output
from rowmill.pipeline.run import open_run
from rowmill.plan import Plan
from rowmill.plan.estimate import estimate
from rowmill.plan.render import render_row
from rowmill.report.preview import Preview, ShownRequest, StepPreview, TokenEstimate
from rowmill.steps import ModelStep, TableStep
from rowmill.steps.cascade import CascadeStep
from rowmill.types import EMPTY, Failure


def preview(job: Job, options: RunOptions, show: int) -> Preview:
    """Writes nothing, and raises what the run would raise."""
    with open_run(job, replace(options, read_only=True)) as run, events.listening(run.recorder.record):
        targets = run.destination.targets
        if targets and targets.output.is_local:  # Trying a bucket would write to it.
            refuse_unwritable_output(targets)
        table = stages.ingest(run.input, run.wanted_columns, run.limit, run.scratch, run.where)
        table = stages.check_input(table, run.input.name, run.steps, run.assembly, run.checks, run.destination)
        manifest, rows = run.recorder.manifest, table.rows
        steps = [_table_step(run.where, manifest.steps[0])] if run.where else []
        for step in run.steps:
            if isinstance(step, ModelStep):
                if isinstance(step, CascadeStep):
                    plan, shown = _cascade(table, step, show)
                else:
                    plan = stages.plan(table, step)
                    shown = [_model_step(step, plan, show)]
                steps += shown
                if step is not run.steps[-1]:
                    table = stages.merge(table, plan, step)
            else:
                table = stages.transform(table, step)
                steps.append(_table_step(step, manifest.steps[-1]))
        only = None if run.has_steps else steps[-1]
        return Preview(
            rows=rows,
            requests=sum(step.requests for step in steps),
            stored=sum(step.stored for step in steps),
            to_ask=sum(step.to_ask for step in steps),
            empty=sum(step.empty for step in steps),
            invalid=max(step.invalid for step in steps),
            prompts=[request for step in steps for request in step.prompts],
            checks=list(manifest.checks["input"]),
            tokens=only.tokens if only else None,
            advice=only.advice if only else None,
            output=str(targets) if targets else None,
            steps=steps,
        )


def _table_step(step: TableStep, info: StepInfo) -> StepPreview:
    waiting = f" Waiting for an earlier step: {info.unanswered:,}." if info.unanswered else ""
    outcome = f"{count(info.rows_in, 'row')} in, {info.rows_out:,} out"
    outcome += f", {info.failed:,} failed.{waiting}" if info.failed else f".{waiting}"
    return StepPreview(
        step.name, info.rows_in, step.describe(), invalid=info.failed, waiting=info.unanswered, _outcome=outcome
    )


def _cascade(table: Table, step: CascadeStep, show: int) -> tuple[Plan, list[StepPreview]]:
    """Until the cheap model and the sample are answered, any row may go to the main model, and so all are counted."""
    asked: list[Plan] = []
    cheap: list[StepPreview] = []

    def look(part: Plan, model: ModelStep) -> None:
        asked.append(part)
        if model is step.cheap:  # Now, since its plan's files go when its answers are merged.
            cheap.append(_model_step(model, part, min(show, 1)))

    plan = run_cascade(stages, look, table, step)
    if len(asked) == 1:
        main, note = _model_step(step, plan, show), f"The cascade is not used, as {step.outcome.unused}."
        return plan, [replace(main, _outcome=f"{ModelStep.describe_plan(step, plan)}\n{note}")]
    of_cheap, *samples, rest = asked
    note = f"Its samples are {count(sum(sample.requests for sample in samples), 'request')}."
    if any(part.missing for part in (of_cheap, *samples)):
        main = _model_step(step, plan, show)
        note += " How many more the main model gets is known once those are answered. Until then, all are counted."
    else:
        chunks = tuple(chunk for part in (*samples, rest) for chunk in part.chunks)
        main = _model_step(step, replace(plan, chunks=chunks, canary=None), show)
        note += f" {step.describe_part(rest)}"
    return plan, [*cheap, replace(main, _outcome=f"{step.describe_plan(plan)}\n{note}")]


def _model_step(step: ModelStep, plan: Plan, show: int) -> StepPreview:
    table = step.planned
    mode = step.mode(table.schema)
    tokens = _estimate_tokens(table, plan, step, mode) if plan.missing > plan.pending else None
    return StepPreview(
        step.name,
        plan.rows,
        step.describe(),
        requests=plan.requests,
        stored=plan.requests - plan.missing,
        to_ask=plan.missing - plan.pending,
        empty=plan.empty,
        invalid=plan.failed,
        waiting=plan.waiting,
        prompts=_first_requests(table, mode, show, only_asked=step.name is not None),
        tokens=tokens,
        advice=mode.advice(table) if plan.requests and not plan.waiting else None,
        _asks_later=plan.waiting > 0,
        _outcome=step.describe_plan(plan),
        _prices=step.assignment.settings.prices,
        _most_cost=None if tokens else _most_cost(plan, step.assignment),
    )


def _most_cost(plan: Plan, assignment: Assignment) -> float | None:
    """As `max_cost` reckons it, which takes no tokenizer."""
    prices, engine = assignment.settings.prices, assignment.engine
    if not prices or not (engine.most_completion_tokens or engine.requests.mode in ("embed", "rerank")):
        return None
    meter = assignment.create_meter()
    return sum(prices.of(*meter.most_tokens(request)) for request in plan.missing_requests())


def _first_requests(table: Table, mode: Mode, show: int, *, only_asked: bool) -> list[ShownRequest]:
    shown: list[ShownRequest] = []
    for partition in table.partitions(mode.columns):
        if len(shown) == show:
            break
        indexes = (index for index in range(len(partition)) if not (only_asked and index in partition.failures))
        for index in islice(indexes, show - len(shown)):
            [record] = mode.records(partition.slice(index, index + 1))
            request = partition.failures.get(index) or render_row(mode, record)
            if isinstance(request, Failure):
                parts = [("not sent", request.detail if request == EMPTY else str(request))]
            else:
                parts = mode.describe_request(request.body)
            shown.append(ShownRequest(table.place(partition.ids[index]), parts))
    return shown


def _estimate_tokens(table: Table, plan: Plan, step: ModelStep, mode: Mode) -> TokenEstimate | None:
    engine, requests = step.assignment.engine, mode.settings.requests
    counter = TokenCounter.find(engine, mode.model, mode.length_file) if mode.has_prompts else None
    if counter is None:
        return None
    reserved = mode.tokens_per_sample(requests)
    room = counter.context - reserved if counter.context else None
    found = estimate(plan, counter, room)
    truncated_tokens = found.too_long * (room or 0) if requests.truncate else 0
    return TokenEstimate(
        prompt=found.prompt_tokens + truncated_tokens,
        most_completion=(plan.missing - found.too_long) * reserved * requests.sampling.n,
        longest_prompt=found.longest,
        too_long=found.too_long,
        first_too_long=[(table.place(row), tokens) for row, tokens in found.first_too_long],
        _context=counter.context,
        _reserved=reserved,
        _truncates=requests.truncate,
    )
