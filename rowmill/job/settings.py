"""The settings that each part of Rowmill takes. No part sees the job itself: `split.py` cuts it into these."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rowmill._util.secrets import redact
from rowmill.job.checks import Checks
from rowmill.job.cluster import Cluster
from rowmill.job.formats import InputOptions, OutputOptions
from rowmill.job.images import ImageAccess
from rowmill.job.messages import Message
from rowmill.job.python_objects import PythonObject
from rowmill.job.sampling import Sampling
from rowmill.job.tensors import Tensors

PromptFunction = Callable[[dict[str, Any]], Any]
CHOOSE = "choose"


@dataclass(frozen=True)
class InputSettings:
    """Where the rows are, and how to read them."""

    path: str
    """A file, folder or glob. For rows in memory it is only a label, such as `<pandas DataFrame>`."""
    in_memory: PythonObject | None = None
    options: InputOptions = field(default_factory=InputOptions)
    schema: dict[str, str] = field(default_factory=dict)
    mark_invalid: bool = False
    """Whether a broken record becomes a failed row, instead of refusing the input."""
    allow_empty: bool = False
    any_column_may_be_used: bool = False
    """Whether the job may read columns that it does not name, as a function can."""
    sends_whole_rows: bool = False
    """Whether a column that the job does not name would change its requests."""
    added_columns: tuple[str, ...] = ()
    """Those that the job's steps will add."""
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        """For messages."""
        return redact(self.path)


@dataclass(frozen=True)
class CheckSettings:
    checks: Checks
    output_column: str = "output"
    scratch: str | None = None
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    """For saved suites."""
    is_sample: bool = False
    """Whether the rows are only the first of the input, as with `limit`."""
    step_columns: tuple[str, ...] = ()
    """The columns that steps are named after."""
    saved_suites: dict[str, Any] = field(default_factory=dict, repr=False)
    """Those that have been read, by their paths. So a run reads each once, and a cluster's nodes need not have it."""


@dataclass(frozen=True)
class ImageSettings:
    """Where the images and the audio that rows name may be read from."""

    access: ImageAccess = field(default_factory=ImageAccess)
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    saved_in: str | None = None
    """A folder in a bucket, in place of scratch, for those that come from cells and from the web."""


@dataclass(frozen=True)
class RequestSettings:
    """What all of a step's requests have in common."""

    mode: str = "generate"
    sampling: Sampling = field(default_factory=Sampling)
    output_schema: dict[str, Any] | None = None
    truncate: bool = False
    has_images: bool = False
    language: str | None = None
    continue_final_message: bool = False
    """Applies only to the requests whose last message is the assistant's."""
    choices: tuple[str, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    tool_choice: str = "auto"
    shared_start: tuple[str, ...] = ()
    """The texts of the turns that every request starts with. The last may be only the start of its turn."""

    @property
    def kind(self) -> str:
        """The mode, or `choose` where mode generate has choices. Modes, codecs and runners are looked up by this."""
        return CHOOSE if self.choices else self.mode

    @property
    def has_audio(self) -> bool:
        return self.mode == "transcribe"

    def describe_limit(self) -> str:
        limit = self.sampling.max_tokens
        return f"sampling.max_tokens ({limit:,})" if limit else "the server's own limit, as sampling.max_tokens is null"

    def with_max_tokens(self, max_tokens: int) -> "RequestSettings":
        return replace(self, sampling=self.sampling.model_copy(update={"max_tokens": max_tokens}))


@dataclass(frozen=True)
class ModeSettings:
    """How a row becomes a request, and what the answer's column is called."""

    input: InputSettings
    requests: RequestSettings
    model: str | None = None
    """As the job spells it."""
    output_column: str = "output"
    prompt: str | PromptFunction | None = None
    query: str | None = None
    messages: tuple[Message, ...] = ()
    input_column: str | None = None
    system: str | None = None
    image_column: str | None = None
    audio_column: str | None = None
    images: ImageSettings = field(default_factory=ImageSettings)
    tensors: Tensors = field(default_factory=Tensors)
    body_column: str | None = None
    ignore_fields: tuple[str, ...] = ()
    urls: tuple[str, ...] = field(default=(), repr=False)
    is_sample: bool = False
    """Whether the rows are only the first of the input, so that a later one may have a key that they lack."""
    is_one_of_steps: bool = False
    reasoning: bool = False
    token_details: bool = False
    has_cascade: bool = False


@dataclass(frozen=True)
class CascadeSettings:
    agreement: float = 0.95
    confidence: float = 0.95


@dataclass(frozen=True)
class ServerSettings:
    """How to reach a server, and how patient to be with it."""

    urls: tuple[str, ...] = field(default=(), repr=False)
    api_key_env: str | None = None
    api_key_block: str | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    request_timeout: float = 600
    outage_timeout: float | None = None
    max_attempts: int = 5


@dataclass(frozen=True)
class Hold:
    """Keeps a model loaded after its step, because several steps of one run use it."""

    run: str
    model: str


@dataclass(frozen=True)
class EngineSettings:
    """The model, as the job names it, and what is to run it."""

    engine: str
    model: str | None
    requests: RequestSettings
    revision: str | None = None
    chat: bool | None = None
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    server: ServerSettings = field(default_factory=ServerSettings)
    images: ImageSettings = field(default_factory=ImageSettings)
    tensors: Tensors = field(default_factory=Tensors)
    function: PythonObject | None = None
    """What `model` stands for, when a Python caller gave a function."""
    keep_warm: bool = False
    held_for: Hold | None = None

    @property
    def most_completion_tokens(self) -> int:
        """For one request. 0 where the job does not say."""
        if self.requests.mode != "generate":
            return 0
        sampling, extra = self.requests.sampling, self.options.get("extra_body")
        fields = {"max_tokens": sampling.max_tokens, "n": sampling.n} | (extra if isinstance(extra, dict) else {})
        numbers = {name: value for name, value in fields.items() if type(value) is int}
        return max(numbers.get("max_tokens", 0), numbers.get("max_completion_tokens", 0)) * numbers.get("n", 1)

    @property
    def given_options(self) -> dict[str, Any]:
        """The options that have a value, with `_` for each `-` in their names."""
        return {name.replace("-", "_"): value for name, value in self.options.items() if value is not None}


@dataclass(frozen=True)
class PlanSettings:
    chunk_rows: int | None = None
    on_cluster: bool = False
    max_failed_fraction: float = 0.01
    retry_invalid: bool = False
    is_one_of_steps: bool = False
    """Then it may have few rows to ask, or none."""
    in_parts: bool = False
    """Whether `part_of` is to be used on its plan."""
    may_fail: bool = False
    """Whether its failed rows are another model's to answer, and so no part of the failure budget."""


@dataclass(frozen=True)
class Prices:
    """Of a million tokens."""

    input: float | None = None
    output: float | None = None

    def __bool__(self) -> bool:
        return self.input is not None or self.output is not None

    def of(self, prompt_tokens: float, completion_tokens: float) -> float:
        return (prompt_tokens * (self.input or 0) + completion_tokens * (self.output or 0)) / 1e6


@dataclass(frozen=True)
class ExecutorSettings:
    """How requests are paced, spread and recorded. None of this can change an answer."""

    concurrency: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    flush_every: int | None = None
    payload_log: Literal["off", "requests", "responses", "both"] = "off"
    cluster: Cluster = field(default_factory=Cluster)
    scratch: str | None = None
    """As the job gives it: on a cluster, each node makes a folder of its own there."""
    prices: Prices = field(default_factory=Prices)
    batch: bool = False
    wait: bool = True
    """Whether to wait for a provider's batches."""


@dataclass(frozen=True)
class OutputSettings:
    """Where the output and the store go, and what the output's records look like."""

    path: str | None
    store: str | None = None
    options: OutputOptions = field(default_factory=OutputOptions)
    select: tuple[str, ...] = ()
    metrics: dict[str, str] = field(default_factory=dict)
    formatter: str | Callable[..., Any] | None = None
    formatter_options: dict[str, Any] = field(default_factory=dict)
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
