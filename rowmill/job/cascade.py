"""`cascade`, and the job of its cheap model."""

from typing import TYPE_CHECKING, Any, Literal, Self

import jinja2
from pydantic import Field, ValidationError, field_serializer, model_validator

from rowmill._util.secrets import redact_settings
from rowmill.job.problems import describe_problems
from rowmill.job.section import Section

if TYPE_CHECKING:
    from rowmill.job.job import Job

_OF_THE_RUN = (
    *("input", "input_options", "input_schema", "storage_options", "scratch", "checks", "output_column"),
    *("request_timeout", "max_attempts", "outage_timeout", "flush_every", "chunk_rows", "payload_log"),
)
_KEYS = ("api_key_env", "api_key_block")
_OF_THE_SERVER = ("concurrency", "requests_per_minute", "tokens_per_minute", "headers", "batch")
_OF_A_PROMPT = ("prompt", "messages", "input_column", "system", "continue_final_message")
_WHAT_ANSWERS = ("model", "mode", "revision", "url", "engine_options")
_OF_IMAGES = ("image_column", "image_access")


class Cascade(Section):
    """With choices: a cheap model labels the rows that it is sure of, and the job's model the rest."""

    model: str | None = None
    """The cheap model: a Hugging Face name, a local folder, or the name that cascade.url knows. Default: no cascade."""
    mode: Literal["generate", "classify", "embed"] = "generate"
    """generate asks a smaller LLM. With classify or embed, a classifier is trained on the cheap model's output."""
    agreement: float = Field(default=0.95, ge=0.5, le=0.999)
    """The least share of rows whose label is the one that the job's model would give."""
    confidence: float = Field(default=0.95, ge=0.5, le=0.9999)
    """The probability that the agreement is met."""
    prompt: str | None = None
    """What the cheap model is sent. Default: the job's prompt; for classify and embed, only the part that varies."""
    chat: bool | None = None
    """As the job's chat, for the cheap model."""
    truncate: bool | None = None
    """For classify and embed: cut a text to the cheap model's length. Default: true, unless there is a cascade.url."""
    engine: Literal["auto", "vllm", "transformers", "openai", "anthropic"] = "auto"
    """auto picks a server if there is a cascade.url, else the job's own local engine, else vllm or transformers."""
    engine_options: dict[str, Any] = Field(default_factory=dict)
    """Passed to the cheap model's engine, which gets none of the job's."""
    revision: str | None = None
    """As the job's revision, for the cheap model."""
    url: str | list[str] | None = None
    """The server of the cheap model. If it is the job's url, the job's key, headers, batch and limits apply."""
    api_key_env: str | None = None
    """The name of the environment variable that holds that server's key. Default: OPENAI_API_KEY, if it is set."""
    api_key_block: str | None = None
    """The name of the Prefect Secret block that holds that server's key."""
    headers: dict[str, Any] = Field(default_factory=dict)
    """More HTTP headers for that server."""
    input_price: float | None = Field(default=None, ge=0)
    """The cheap model's price of a million prompt tokens."""
    output_price: float | None = Field(default=None, ge=0)
    """The cheap model's price of a million generated tokens."""

    @model_validator(mode="before")
    @classmethod
    def _take_yaml_and_form_spellings(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {k: v for k, v in values.items() if k not in cls.model_fields or v not in (None, "")}
        return given | {name: str(given[name]) for name in ("model", "revision") if name in given}

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        if not self.model and self._given_fields():
            raise ValueError("there is no cheap model. Set cascade.model, or remove cascade.")
        return self

    def _given_fields(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        defaults = type(self).model_construct()
        return {name: value for name, value in self if value != getattr(defaults, name)}

    @field_serializer("url", "headers", "engine_options", when_used="json")
    def _hide_credentials(self, value: Any) -> Any:
        return redact_settings(value)


def cheap_job(job: "Job") -> "Job | None":
    """What the cascade's cheap model is asked, as a job of its own. Raises ValueError."""
    cascade = job.cascade
    if not cascade.model:
        return None
    own = {name: value for name, value in cascade._given_fields().items() if name not in ("agreement", "confidence")}
    same = all(getattr(cascade, field) == getattr(job, field) for field in _WHAT_ANSWERS)
    if same and not cascade.prompt:
        raise ValueError("cascade.model is the job's own model, so it would save nothing. Name a cheaper one.")
    inherited = list(_OF_THE_RUN)
    is_local = not cascade.url and cascade.engine != "anthropic"
    if is_local:
        inherited += ["cluster", *(["engine"] if job.engine in ("vllm", "transformers") else [])]
    elif cascade.url == job.url and (job.url or job.engine == "anthropic"):
        inherited += [*_OF_THE_SERVER, *(() if cascade.api_key_env or cascade.api_key_block else _KEYS)]
        inherited += ["engine"] if job.engine == "anthropic" else []
    if cascade.mode == "generate":
        inherited += ["choices", *_OF_IMAGES, *(() if cascade.prompt else _OF_A_PROMPT)]
        inherited += [] if is_local and job.sampling.max_tokens is None else ["sampling"]
    else:
        own = {"truncate": not cascade.url} | ({} if cascade.prompt else _text_of_a_row(job)) | own
    try:
        return type(job).model_validate({field: job._given(field) for field in inherited} | own)
    except ValidationError as error:
        raise ValueError(f"cascade: {' '.join(describe_problems(error, type(job)))}") from None


def _text_of_a_row(job: "Job") -> dict[str, Any]:
    """Instructions are the same in every row, so they only blur an embedding, or crowd the row's text out of it."""
    prompt = job._given("prompt")
    if callable(prompt) or job.input_column or not (prompt or job.messages or job.image_column):
        return {"prompt": prompt, "input_column": job.input_column}
    templates = [prompt] if prompt else [turn.content for turn in job.messages]
    varying = "\n".join(filter(None, map(_without_fixed_ends, templates)))
    if not varying and job.image_column:
        raise ValueError(
            f"cascade: mode {job.cascade.mode} takes text, and this job sends only images. "
            "Set cascade.prompt, or use a smaller vision model in mode generate."
        )
    return {"prompt": varying or prompt}


def _without_fixed_ends(template: str) -> str:
    try:
        tokens = list(jinja2.Environment().lex(template))
    except jinja2.TemplateSyntaxError:  # The job's own prompt is refused for it, with the place.
        return template
    tags = [position for position, (_, kind, _) in enumerate(tokens) if kind != "data"]
    return "".join(text for _, _, text in tokens[tags[0] : tags[-1] + 1]) if tags else ""
