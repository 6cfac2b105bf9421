import os
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    field_serializer,
    field_validator,
    model_validator,
)

from rowmill._util.secrets import redact_settings
from rowmill._util.urls import is_malformed_postgresql
from rowmill.job.cascade import Cascade, cheap_job
from rowmill.job.checks import Checks
from rowmill.job.choices import as_labels
from rowmill.job.cluster import Cluster
from rowmill.job.formats import InputOptions, OutputOptions
from rowmill.job.headers import as_headers
from rowmill.job.images import ImageAccess
from rowmill.job.max_cost import refuse_unknown_costs
from rowmill.job.messages import Message
from rowmill.job.pydantic_schema import json_schema_of
from rowmill.job.python_objects import PythonObject, label_of, python_objects
from rowmill.job.sampling import Sampling
from rowmill.job.section import Section
from rowmill.job.steps import NOT_WITH_CHOICES, OF_TEXT, ONLY_IN_A_STEP, model_jobs, never_in_a_batch, steps_of
from rowmill.job.table_steps import Expression
from rowmill.job.tensors import Tensors
from rowmill.job.tools import as_functions, refuse_unknown_tool
from rowmill.job.written_out import as_mappings

MAY_HOLD_CREDENTIALS = ("input", "output", "store", "url", "headers", "storage_options", "engine_options")
_ANTHROPIC = "https://api.anthropic.com/v1"
_TEXT_MODES = ("generate", "classify", "embed", "rerank")
_ONLY_IN_MODES = {
    "prompt": _TEXT_MODES,
    "input_column": _TEXT_MODES,
    "query": ("rerank",),
    "system": ("generate",),
    "messages": ("generate",),
    "chat": ("generate",),
    "continue_final_message": ("generate",),
    "sampling": ("generate",),
    "output_schema": ("generate",),
    "choices": ("generate",),
    "cascade": ("generate",),
    "reasoning": ("generate",),
    "tools": ("generate",),
    "tool_choice": ("generate",),
    "token_details": ("generate",),
    "image_column": ("generate", "classify", "embed"),
    "audio_column": ("transcribe",),
    "language": ("transcribe",),
    "truncate": ("classify", "embed", "rerank"),
    "tensors": ("predict",),
    "ignore_fields": ("raw",),
    "body_column": ("raw",),
}
_ALSO_ON_PYTHON = ("input_column", "output_schema")


class Job(Section):
    """Run a model over every row of a dataset."""

    input: str = Field(min_length=1)
    """A file, folder or glob, local or any fsspec URL; a Delta table; a Hugging Face dataset; or a database's URL."""
    output: str | None = None
    """A .parquet, .jsonl, .csv or .tsv file, a folder or a database. Default for one file: <stem>_output.jsonl."""
    model: str | None = None
    """A Hugging Face name, a local folder, or the name that a server knows. On engine python: module:function."""
    prompt: str | None = None
    """A Jinja template: {{ text }} stands for the row's column named text."""
    query: str | None = None
    """For rerank: a template for the question that the prompt's text is scored against."""
    system: str | None = None
    """A system prompt, the same for every row."""
    messages: list[Message] = Field(default_factory=list)
    """Instead of a prompt: the turns of a chat, as {role, content}. Each content is a template."""
    input_column: str | None = None
    """Instead of a prompt: a column of text, messages or token ids. Default: input."""
    output_column: str = Field(default="output", min_length=1)
    """The name of the answer's column. The other added columns start with it."""
    mode: Literal["generate", "classify", "embed", "rerank", "transcribe", "predict", "raw"] = "generate"
    """What to ask of the model."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How text is generated."""
    output_schema: dict[str, Any] | None = None
    """A JSON Schema that constrains decoding and gives the output column its type."""
    choices: list[str] = Field(default_factory=list)
    """Labels for the model to choose from. Also adds each label's probability, and the highest as the confidence."""
    cascade: Cascade = Field(default_factory=Cascade)
    """With choices: a cheap model labels the rows that it is sure of, and the job's model the rest."""
    checks: Checks = Field(default_factory=Checks)
    """What the input and the output must satisfy."""

    steps: list[dict[str, Any]] = Field(default_factory=list)
    """Instead of one prompt: model steps, compute, filter, split, explode and collect, run in this order."""
    where: str | None = None
    """A SQL condition. Only the input rows that meet it are run."""
    select: list[str] = Field(default_factory=list)
    """The columns to publish, in this order. Default: all."""
    metrics: dict[str, Expression] = Field(default_factory=dict)
    """SQL aggregates over the output, by name, such as {accuracy: "avg((output = label)::int)"}."""
    allow_empty: bool = False
    """Write an empty output for an input with no rows, instead of refusing it."""

    engine: Literal["auto", "vllm", "transformers", "openai", "anthropic", "kserve", "python"] = "auto"
    """What runs the model. auto picks a server if there is a url, else vllm if it is installed, else transformers."""
    engine_options: dict[str, Any] = Field(default_factory=dict)
    """Passed to the engine: dtype, max_model_len, tensor_parallel_size, ..."""
    revision: str | None = None
    """The model's branch, tag or commit. For a server it is any text: change it when the weights change."""
    url: str | list[str] | None = None
    """A server to ask, such as http://127.0.0.1:8000/v1, or several to share the load. Engine anthropic needs none."""
    api_key_env: str | None = None
    """The name of the environment variable with the server's key. Default: OPENAI_API_KEY or ANTHROPIC_API_KEY."""
    api_key_block: str | None = None
    """The name of the Prefect Secret block that holds the server's key."""
    headers: dict[str, str] = Field(default_factory=dict)
    """More HTTP headers for the server. Name a secret as env:VARIABLE or block:NAME."""
    batch: bool = False
    """Ask through the provider's Batch API, which usually costs half and may take a day."""
    chat: bool | None = None
    """Send text as a user's message, or as it is. Default: as a message unless the model has no chat template."""
    continue_final_message: bool = False
    """When a row's messages end with the assistant's, go on with that text instead of starting a new turn."""
    reasoning: bool = False
    """Put the model's reasoning into a column of its own, and take it out of the answer."""
    tools: list[dict[str, Any]] = Field(default_factory=list)
    """Functions that the model may call, as {name, description, parameters}. Its calls go into a column."""
    tool_choice: str = "auto"
    """auto lets the model decide, required makes it call some tool, and a tool's name makes it call that tool."""
    token_details: bool = False
    """Add columns of each row's cached prompt tokens and reasoning tokens."""

    image_column: str | None = None
    """A column of images: paths, URLs, data URLs or bytes. Mode generate takes several a row."""
    audio_column: str | None = None
    """For transcribe: a column of recordings, as paths, URLs, data URLs or bytes."""
    language: str | None = None
    """For transcribe: the code of the spoken language, such as en or de. Default: the model detects it."""
    image_access: ImageAccess = Field(default_factory=ImageAccess)
    """Where images and audio may be read from."""
    truncate: bool = False
    """For classify, embed and rerank: cut text that is too long, instead of failing its row."""
    tensors: Tensors = Field(default_factory=Tensors)
    """For predict: how columns become the model's inputs, and which outputs to keep."""
    ignore_fields: list[str] = Field(default_factory=list)
    """For raw: keys that are left out of the posted body."""
    body_column: str | None = None
    """For raw: the field that holds the body. Default: the whole line."""

    input_schema: dict[str, str] = Field(default_factory=dict)
    """Types of input columns: str, int, float, bool, date, datetime or json. A CSV cell is text unless declared."""
    input_options: InputOptions = Field(default_factory=InputOptions)
    """How to read the input, where Rowmill cannot tell by itself."""
    output_options: OutputOptions = Field(default_factory=OutputOptions)
    """How the output is written."""
    formatter: str | None = None
    """The shape of each output record: table, request-response, openai-batch, infer-py, or your module:function."""
    formatter_options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the formatter."""
    payload_log: Literal["off", "requests", "responses", "both"] = "off"
    """What to record of each request, as JSON Lines beside the output."""

    store: str | None = None
    """Where answers are kept between runs. Default: .rowmill beside the output."""
    storage_options: dict[str, Any] = Field(default_factory=dict)
    """fsspec options for remote paths. Name a secret as env:VARIABLE or block:NAME."""
    scratch: str | None = None
    """A local folder for the run's working files. Default: the system's temporary folder."""
    concurrency: int | None = Field(default=None, ge=1)
    """The most requests in flight. Default: by engine."""
    request_timeout: float = Field(default=600, gt=0)
    """Seconds to wait for an answer before trying again."""
    max_attempts: int = Field(default=5, ge=2)
    """How often a row is tried, while the server answers others, before it fails."""
    outage_timeout: float | None = Field(default=None, gt=0)
    """Seconds to wait for a server that answers nothing. Default: 600, or 30 if it was never reached."""
    requests_per_minute: float | None = Field(default=None, gt=0)
    """Send no more requests than this."""
    tokens_per_minute: float | None = Field(default=None, gt=0)
    """Use no more tokens than this, prompts and answers together."""
    flush_every: int | None = Field(default=None, ge=1)
    """Also checkpoint after this many answers, not only every few seconds."""
    chunk_rows: int | None = Field(default=None, ge=1)
    """Requests in each Prefect task. Default: 2000 (32 on a cluster), doubled until there are at most 50 (400)."""
    cluster: Cluster = Field(default_factory=Cluster)
    """A Ray cluster to spread the work over."""
    input_price: float | None = Field(default=None, ge=0)
    """The price of a million prompt tokens, for the estimate and the run's cost."""
    output_price: float | None = Field(default=None, ge=0)
    """The price of a million generated tokens, for the estimate and the run's cost."""
    max_cost: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Stop before the run costs more than this, at input_price and output_price. Its answers are kept."""

    _python_objects: dict[str, PythonObject] = PrivateAttr(default_factory=dict)

    @property
    def urls(self) -> list[str]:
        usual = [_ANTHROPIC] if self.engine == "anthropic" else []
        return [self.url] if isinstance(self.url, str) else self.url or usual

    @classmethod
    def from_file(cls, path: str | Path, **overrides: Any) -> "Job":
        """Reads a YAML job file, whose relative paths are relative to it. Raises BadJob."""
        from rowmill.job.job_file import load_job

        return load_job(str(path), overrides)

    def _python_object(self, field: str) -> PythonObject | None:
        """The object that a field's label stands for, unless the field has been set to something else since."""
        found = self._python_objects.get(field)
        return found if found and found.label == getattr(self, field) else None

    def _given(self, field: str) -> Any:
        """The field's value, or the object that it stands for."""
        return found.value if (found := self._python_object(field)) else getattr(self, field)

    @staticmethod
    def _has_effect(field: str, mode: str, engine: str) -> bool:
        return mode in _ONLY_IN_MODES.get(field, [mode]) or (engine == "python" and field in _ALSO_ON_PYTHON)

    def _is_set(self, field: str) -> bool:
        return getattr(self, field) != type(self).model_fields[field].get_default(call_default_factory=True)

    @model_validator(mode="before")
    @classmethod
    def _take_yaml_and_form_spellings(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        # An emptied form field or a bare `key:` means the default; YAML reads `off` as false and `2` as a number.
        given = {k: v for k, v in values.items() if k not in cls.model_fields or not _is_left_empty(v)}
        if given.get("payload_log") is False:
            given["payload_log"] = "off"
        if given.get("language") is False:
            given["language"] = "no"
        if type(given.get("revision")) is int or hasattr(given.get("revision"), "isoformat"):
            given["revision"] = str(given["revision"])
        if given.get("engine") == "python":
            given.setdefault("mode", "predict")
        if isinstance(given.get("select"), str):
            given["select"] = [given["select"]]
        return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        if self.steps:
            if name := next(filter(self._is_set, ONLY_IN_A_STEP), None):
                raise ValueError(f"{name} has no effect beside steps. Move it into a step.")
            steps_of(self)
            if self.batch and not any(one.batch for one in model_jobs(self)):
                raise ValueError("batch has no effect, since no step asks a provider with it. Remove it.")
        else:
            self._refuse_unfit_model_fields()
        if self.max_cost:
            refuse_unknown_costs(self)
        if self.select and self.formatter not in (None, "table"):
            raise ValueError("select and formatter both say what is published. Keep one.")
        if self.api_key_env and self.api_key_block:
            raise ValueError("api_key_env and api_key_block both name the key. Keep one.")
        if self.api_key_env and not self.api_key_env.isidentifier():
            raise ValueError("api_key_env takes the name of an environment variable, not the key itself.")
        if not all(url.startswith(("http://", "https://")) for url in self.urls):
            raise ValueError("url must start with http:// or https://, as in http://127.0.0.1:8000/v1.")
        if self.scratch and "://" in self.scratch:
            raise ValueError("scratch must be a local or mounted folder, not a URL.")
        return self

    def _refuse_unfit_model_fields(self) -> None:
        for name, modes in _ONLY_IN_MODES.items():
            if self._is_set(name) and not self._has_effect(name, self.mode, self.engine):
                raise ValueError(f"{name} has no effect in mode {self.mode}. Remove it, or use mode {modes[0]}.")
        if len(given := list(filter(self._is_set, ("prompt", "messages", "input_column")))) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both say what to send. Keep one.")
        self._refuse_unfit_inputs()
        if self.system and any(message.role == "system" for message in self.messages):
            raise ValueError("system and messages both have a system prompt. Keep one.")
        if self.messages and not any(message.role == "user" for message in self.messages):
            raise ValueError("messages has no turn of the user's. Add one, with role: user.")
        refuse_unknown_tool(self.tool_choice, self.tools)
        if self.choices:
            sampling = self.sampling.model_dump(exclude_defaults=True, exclude={"max_tokens"})
            if unfit := [*filter(self._is_set, NOT_WITH_CHOICES), *(f"sampling.{name}" for name in sampling)]:
                raise ValueError(f"{unfit[0]} has no effect beside choices, which takes the likeliest label. Keep one.")
        elif self.cascade.model:
            raise ValueError("cascade needs choices, the labels on which its two models are compared. Set choices.")
        if self.headers and not self.urls:
            raise ValueError("headers has no effect without a server. Set url, or remove headers.")
        if self.batch:
            self._refuse_what_a_batch_lacks()
        if self.engine == "anthropic" and not self.model:
            raise ValueError("there is no model. Set it to the name that Anthropic knows it by.")
        if self.engine == "python" and not self.model:
            raise ValueError("there is no model. Set it to module:function.")
        if not self.model and not self.url:
            raise ValueError("there is no model. Set model to a Hugging Face name or a folder, or url to a server.")
        cheap_job(self)

    def _refuse_unfit_inputs(self) -> None:
        if self.mode == "rerank" and not self.query:
            raise ValueError("mode rerank scores a text against a query. Set query to a template, as {{ question }}.")
        if self.mode == "transcribe" and not self.audio_column:
            raise ValueError("mode transcribe needs recordings. Set audio_column to their column.")
        if self.language and not re.fullmatch("[a-z]{2,3}", self.language):
            raise ValueError(f"language takes a code in lower case, not {self.language}. Write it as en, de or ja.")
        if self.image_column and self.mode != "generate" and (name := next(filter(self._is_set, OF_TEXT), None)):
            raise ValueError(f"{name} is for text, and with image_column mode {self.mode} takes only images. Keep one.")

    def _refuse_what_a_batch_lacks(self) -> None:
        if what := never_in_a_batch(self.mode, self.image_column):
            raise ValueError(f"batch: providers' Batch APIs do not take {what}. Remove batch.")
        if len(self.urls) != 1 or self.mode == "predict":
            raise ValueError("batch is for one provider, on engine openai or anthropic. Set one url, or remove batch.")
        if self.cluster.address:
            raise ValueError("batch leaves the work to the provider, so it has no use for a cluster. Keep one.")
        if self.payload_log != "off":
            raise ValueError("payload_log records each exchange, and a batch has none to record. Keep one.")

    # Defined last, so that it runs first.
    @model_validator(mode="wrap")
    @classmethod
    def _set_python_objects_aside(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, dict):
            return validate(values)
        objects = python_objects(values)
        if "model" in objects:
            if values.get("engine") not in (None, "auto", "python"):
                raise ValueError(f"model is a function, which engine {values['engine']} cannot call. Remove engine.")
            values = values | {"engine": "python"}
        job = validate(values | {name: found.label for name, found in objects.items()})
        job._python_objects = objects
        return job

    @field_validator("input", "output")
    @classmethod
    def _refuse_a_password_that_cannot_be_hidden(cls, given: str | None) -> str | None:
        if given and is_malformed_postgresql(given):
            raise ValueError(
                "write PostgreSQL's URL as postgresql://host:port/database. Name the password in storage_options, "
                "or percent-encode its characters such as # / ? @ [ ]."
            )
        return given

    @field_validator("output_schema", mode="before")
    @classmethod
    def _take_a_pydantic_class(cls, given: Any) -> Any:
        return json_schema_of(given) if isinstance(given, type) else given

    @field_validator("choices", mode="before")
    @classmethod
    def _take_labels_as_yaml_reads_them(cls, given: Any) -> Any:
        return as_labels(given)

    @field_validator("headers", mode="before")
    @classmethod
    def _take_headers_as_yaml_reads_them(cls, given: Any) -> Any:
        return as_headers(given)

    @field_validator("tools", mode="before")
    @classmethod
    def _take_tools_in_either_form(cls, given: Any) -> Any:
        return as_functions(given)

    @field_validator("messages", mode="before")
    @classmethod
    def _take_messages_as_text(cls, given: Any) -> Any:
        turns = [_as_plain(turn) for turn in given] if isinstance(given, list | tuple) else given
        return as_mappings(turns, '{role: user, content: "{{ text }}"}')

    @field_validator("steps", mode="before")
    @classmethod
    def _take_steps_as_text_or_objects(cls, given: Any) -> Any:
        steps = as_mappings(given, '{name: answer, prompt: "{{ text }}"}')
        return [{field: _plain_field(field, value) for field, value in step.items()} for step in steps]

    @field_serializer("steps", when_used="json")
    def _show_steps_as_the_job_is_shown(self, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
        def shown(field: str, value: Any) -> Any:
            if callable(value):
                return label_of(value)
            return redact_settings(value) if field in (*MAY_HOLD_CREDENTIALS, "image_access", "cascade") else value

        return [{field: shown(field, value) for field, value in step.items()} for step in steps]

    @field_serializer(*MAY_HOLD_CREDENTIALS, when_used="json")
    def _hide_credentials(self, value: Any) -> Any:
        # Manifests and Prefect's record of a run's parameters are both made from this form.
        return redact_settings(value)


def _is_left_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _plain_field(field: str, value: Any) -> Any:
    if _is_left_empty(value):
        return value
    return as_labels(value) if field == "choices" else as_functions(value) if field == "tools" else _as_plain(value)


def _as_plain(value: Any) -> Any:
    """What a Python caller puts into a step, as a file would have it. Functions stay."""
    if isinstance(value, BaseModel) and not callable(value):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, type):
        return json_schema_of(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
