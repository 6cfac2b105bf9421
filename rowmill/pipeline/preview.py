"""A run up to its plan, without a model, told as lines for people."""

from collections.abc import Iterator
from typing import Any

from rowmill import data as datasets
from rowmill._util import jsontext
from rowmill._util.humanize import count
from rowmill._util.scratch import scratch_folder
from rowmill.data import Table
from rowmill.engines.tokens import Counter, text_of
from rowmill.errors import RowError
from rowmill.executors.ray import check_job
from rowmill.job import Job
from rowmill.job.split import input_settings
from rowmill.modes import Mode
from rowmill.modes.advice import prefix_advice
from rowmill.modes.prompt import Prompt, wanted_columns
from rowmill.pipeline.preflight import judge_input, refuse_unless_passed
from rowmill.pipeline.run import Run
from rowmill.plan import Plan, make_plan
from rowmill.plan.estimate import estimate

_SHOWN_CHARACTERS = 600
# Row text must not be able to steer the terminal.
_CONTROL = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def preview(job: Job, *, limit: int | None, show: int) -> Iterator[str]:
    """Raises what the run would raise."""
    with scratch_folder(job.scratch) as scratch:
        run = Run.prepare(job, scratch, limit=limit, read_only=True)
        check_job(run)
        yield run.describe()
        snapshot = datasets.ingest(
            input_settings(run.job), run.folder("input"), limit=limit, columns=wanted_columns(job)
        )
        verdict, snapshot = judge_input(run, snapshot)
        refuse_unless_passed(run, verdict)
        plan, mode = make_plan(run, snapshot), run.mode(snapshot.schema)
        yield from (line.translate(_CONTROL) for line in _first_requests(snapshot, mode, show))
        yield ""
        if verdict.results:
            yield f"Input checks: {sum(result.passed for result in verdict.results)} of {len(verdict.results)} passed."
        if not all(result.passed for result in verdict.results):
            yield verdict.describe()
        yield plan.describe()
        yield f"{count(plan.requests, 'distinct request')}, {count(plan.requests - plan.missing, 'stored answer')}."
        if plan.missing:
            yield from _tokens(run, snapshot, plan)
        if job.prompt and job.mode == "generate":
            columns = Prompt(job, snapshot.schema).columns
            rows = [[row.get(name) for name in columns] for row in next(snapshot.partitions(columns)).records()]
            if advice := prefix_advice(job.prompt, rows):
                yield advice
        yield f"Ready to run. The output goes to {run.targets.output}."


def _first_requests(snapshot: Table, mode: Mode, show: int) -> Iterator[str]:
    batch = next(snapshot.partitions(mode.columns))
    for number, row in enumerate(batch.records()[:show]):
        yield f"\n{snapshot.place(number)}"
        try:
            if number in batch.failures:
                raise RowError(*batch.failures[number])
            draft = mode.draft(row)
            parts = _parts(draft.body, mode) if draft else [("not sent", "the row has nothing to ask")]
        except RowError as error:
            parts = [("not sent", str(error))]
        for label, text in parts:
            half = _SHOWN_CHARACTERS // 2
            short = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
            yield f"  {label}: {short}".replace("\n", "\n    ")


def _parts(body: bytes, mode: Mode) -> list[tuple[str, str]]:
    if mode.job.mode in ("raw", "predict"):
        return [("body", body.decode())]
    request: dict[str, Any] = jsontext.loads(body)
    if "messages" in request:
        return [(message["role"], text_of(message)) for message in request["messages"]]
    return [(name, str(value)) for name, value in request.items()]


def _tokens(run: Run, snapshot: Table, plan: Plan) -> Iterator[str]:
    job, counter = run.job, Counter.find(run.job, run.model)
    priced = job.input_price is not None or job.output_price is not None
    if counter is None:
        yield f"Tokens{' and cost' * priced}: not estimated, since there is no tokenizer for this job."
        return
    reserved = job.sampling.max_tokens if job.mode == "generate" else 0
    room = counter.context - reserved if counter.context else None
    found = estimate(run, plan, counter, room)
    cut = found.too_long * (room or 0) if job.truncate else 0
    most_out = (plan.missing - found.too_long) * reserved * job.sampling.n
    out = f", at most {most_out:,} out" if reserved else ""
    yield f"Tokens: about {found.prompt_tokens + cut:,} in (the longest prompt has {found.longest:,}){out}."
    if priced:
        cost_in = (found.prompt_tokens + cut) * (job.input_price or 0) / 1e6
        cost_out = most_out * (job.output_price or 0) / 1e6
        yield f"Cost: at most {cost_in + cost_out:,.4f} ({cost_in:,.4f} in, up to {cost_out:,.4f} out)."
    if found.too_long:
        beside = f" beside max_tokens ({reserved:,})" if reserved else ""
        fate = "be cut" if job.truncate else "fail"
        yield f"{count(found.too_long, 'request')} will not fit the context of {counter.context:,}{beside}, and {fate}:"
        yield from (f"  {snapshot.place(row)}: {tokens:,} tokens" for row, tokens in found.first_too_long)
