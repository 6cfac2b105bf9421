"""Cuts a job into the settings that each part takes."""

import re

from rowmill._util.secrets import credentials_in, references
from rowmill.job.cascade import cheap_job
from rowmill.job.job import MAY_HOLD_CREDENTIALS, Job
from rowmill.job.settings import (
    CascadeSettings,
    CheckSettings,
    EngineSettings,
    ExecutorSettings,
    ImageSettings,
    InputSettings,
    ModeSettings,
    OutputSettings,
    PlanSettings,
    Prices,
    RequestSettings,
    ServerSettings,
)
from rowmill.job.steps import model_jobs

_JINJA_TAG = re.compile(r"\{[{%#]")


def input_settings(job: Job) -> InputSettings:
    return InputSettings(
        path=job.input,
        in_memory=job._python_object("input"),
        options=job.input_options,
        schema=job.input_schema,
        mark_invalid=job.checks.on_invalid == "mark",
        allow_empty=job.allow_empty,
        storage_options=job.storage_options,
    )


def check_settings(job: Job) -> CheckSettings:
    columns = tuple(step["name"] for step in job.steps if "name" in step)
    return CheckSettings(job.checks, job.output_column, job.scratch, job.storage_options, step_columns=columns)


def mode_settings(job: Job) -> ModeSettings:
    return ModeSettings(
        input=input_settings(job),
        requests=_request_settings(job),
        model=job.model,
        output_column=job.output_column,
        prompt=job._given("prompt"),
        query=job.query,
        messages=tuple(job.messages),
        input_column=job.input_column,
        system=job.system,
        image_column=job.image_column,
        audio_column=job.audio_column,
        images=ImageSettings(job.image_access, job.storage_options),
        tensors=job.tensors,
        body_column=job.body_column,
        ignore_fields=tuple(job.ignore_fields),
        urls=tuple(job.urls),
        reasoning=job.reasoning,
        token_details=job.token_details,
        has_cascade=bool(job.cascade.model),
    )


def cascade_settings(job: Job) -> CascadeSettings:
    return CascadeSettings(job.cascade.agreement, job.cascade.confidence)


def engine_settings(job: Job, *, keep_warm: bool = False) -> EngineSettings:
    server = ServerSettings(
        urls=tuple(job.urls),
        api_key_env=job.api_key_env,
        api_key_block=job.api_key_block,
        headers=job.headers,
        request_timeout=job.request_timeout,
        outage_timeout=job.outage_timeout,
        max_attempts=job.max_attempts,
    )
    return EngineSettings(
        engine=job.engine,
        model=job.model,
        requests=_request_settings(job),
        revision=job.revision,
        chat=job.chat,
        options=job.engine_options,
        server=server,
        images=ImageSettings(job.image_access, job.storage_options),
        tensors=job.tensors,
        function=job._python_object("model"),
        keep_warm=keep_warm,
    )


def plan_settings(job: Job, *, retry_invalid: bool = False) -> PlanSettings:
    return PlanSettings(
        chunk_rows=job.chunk_rows,
        on_cluster=bool(job.cluster.address),
        max_failed_fraction=job.checks.max_failed_fraction,
        retry_invalid=retry_invalid,
    )


def executor_settings(job: Job, *, wait: bool = True) -> ExecutorSettings:
    return ExecutorSettings(
        concurrency=job.concurrency,
        requests_per_minute=job.requests_per_minute,
        tokens_per_minute=job.tokens_per_minute,
        flush_every=job.flush_every,
        payload_log=job.payload_log,
        cluster=job.cluster,
        scratch=job.scratch,
        prices=Prices(job.input_price, job.output_price),
        batch=job.batch,
        wait=wait,
    )


def output_settings(job: Job) -> OutputSettings:
    return OutputSettings(
        path=job.output,
        store=job.store,
        options=job.output_options,
        select=tuple(job.select),
        metrics=job.metrics,
        formatter=job._given("formatter") or ("table" if job.steps or job.select else None),
        formatter_options=job.formatter_options,
        storage_options=job.storage_options,
    )


def credentials(job: Job) -> set[str]:
    """Those that stand in the job as plain text."""
    return credentials_in([{name: getattr(one, name) for name in MAY_HOLD_CREDENTIALS} for one in _with_steps(job)])


def secret_blocks(job: Job) -> set[str]:
    """The names of the Prefect Secret blocks that the job needs."""
    jobs = _with_steps(job)
    in_options = references([[one.storage_options, one.engine_options, one.headers] for one in jobs], "block")
    return in_options | {one.api_key_block for one in jobs if one.api_key_block}


def _with_steps(job: Job) -> list[Job]:
    models = list(model_jobs(job))
    return [job, *models, *filter(None, map(cheap_job, models))]


def _request_settings(job: Job) -> RequestSettings:
    return RequestSettings(
        job.mode,
        job.sampling,
        job.output_schema,
        job.truncate,
        has_images=bool(job.image_column),
        language=job.language,
        continue_final_message=job.continue_final_message,
        choices=tuple(job.choices),
        tools=tuple(job.tools),
        tool_choice=job.tool_choice,
        shared_start=_shared_start(job),
    )


def _shared_start(job: Job) -> tuple[str, ...]:
    texts = [job.system] if job.system else []
    prompt = job._given("prompt")
    for template in [prompt] if isinstance(prompt, str) else [turn.content for turn in job.messages]:
        if tag := _JINJA_TAG.search(template):
            # Up to a line's end, so that a server which keeps the two parts apart cuts no word or sentence.
            return (*texts, template[: tag.start()].rpartition("\n")[0].rstrip())
        texts.append(template.rstrip())
    return tuple(texts)
