"""What passes between a mode, an engine and an executor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from rowmill._util import jsontext

if TYPE_CHECKING:
    import numpy as np


class Failure(NamedTuple):
    """Why a row has no answer. Its text is what the error column shows."""

    kind: str
    """A few words by which the manifest groups rows, such as `too long` or `HTTP 500`."""
    detail: str
    status: int | None = None
    """The HTTP status, when a server replied."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"

    @property
    def is_unanswered(self) -> bool:
        """Whether it is UNANSWERED, under any step's name."""
        return self.detail == UNANSWERED.detail

    def to_json(self) -> str:
        """For scratch files."""
        return jsontext.dumps(list(self)).decode(errors="replace")

    @classmethod
    def from_json(cls, text: str) -> "Failure":
        return cls(*jsontext.loads(text))


INVALID_INPUT = "invalid input"
TOO_LONG = "too long"
EMPTY = Failure("empty", "the row has nothing to ask")
"""Such a row has no answer, but does not count as failed."""
SKIPPED = Failure("skipped", "the step's condition does not hold")
"""Nor does this one."""
UNANSWERED = Failure("unanswered", "the store has no answer to it yet")
"""For a run that only looks at the store."""

CUT_OFF_REASONS = frozenset({"length", "max_tokens", "model_length"})
"""The finish reasons of a text that reached its limit."""
GOOD_FINISH_REASONS = CUT_OFF_REASONS | {
    *("stop", "tool_calls", "function_call"),
    # Other servers' words for those three.
    *("eos", "eos_token", "stop_sequence", "end_turn", "complete", "completed", "tool_call", "tool_use"),
}
"""In lower case. A reply that gives any other finish reason is no answer."""
MOST_TOKENS_OF_EMPTY_ANSWER = 8
"""An end-of-text token or a stop text takes a few. More went to reasoning that the server does not show."""
BYTES_PER_TOKEN = 4
"""For an estimate without a tokenizer."""


class ChatPrompt(NamedTuple):
    messages: list[dict[str, Any]]
    """In OpenAI's form."""


class TextPrompt(NamedTuple):
    text: str


class TokenPrompt(NamedTuple):
    tokens: list[int]


class PairPrompt(NamedTuple):
    query: str
    text: str


Prompt = ChatPrompt | TextPrompt | TokenPrompt | PairPrompt


class Request(NamedTuple):
    """One distinct thing to ask. What is the same for every row is in `RequestSettings`.

    `body` is compact JSON, and is what the key is made from. Its shape depends on the mode:

    - generate: `{"messages": [...]}`, or `{"prompt": text or token ids}`
    - classify and embed: `{"text": text}`, or `{"messages": [...]}` with an image as the only part
    - rerank: `{"query": text, "text": text}`
    - transcribe: `{"audio": digest, "bytes": size}`; for one segment of it, within an engine, a WAV file
    - predict: the Open Inference Protocol's request for this one row
    - predict on the python engine: the row's values, by column
    - raw: the user's body

    Engines take the first three through `prompt`.
    """

    key: bytes
    body: bytes
    route: str | None = None
    """The path to post to, when the row names one. Part of the key."""
    attachments: bytes | None = None
    """Where to load the images or the audio that `body` names by digest. Not part of the key."""
    seed: int | None = None
    """This request's own seed, when it is sampled. Raw bodies are sent without it."""
    round: int = 0
    """How often `--retry-invalid` has asked again."""

    def prompt(self) -> Prompt:
        """Decoded on each call: thousands of requests wait at once, and as objects they take many times the memory."""
        fields = jsontext.loads(self.body)
        if "messages" in fields:
            return ChatPrompt(fields["messages"])
        if "query" in fields:
            return PairPrompt(**fields)
        content = fields["text"] if "text" in fields else fields["prompt"]
        return TextPrompt(content) if isinstance(content, str) else TokenPrompt(content)


class ToolCall(NamedTuple):
    id: str | None
    name: str
    arguments: str
    """JSON text, as the model wrote it."""


class TokenLogprob(NamedTuple):
    token: str
    logprob: float | None
    top: tuple[tuple[str, float | None], ...] = ()
    """The likeliest tokens in its place, each with its log probability."""


class Sample(NamedTuple):
    """One generated text. The store keeps one finish reason for the whole reply, and no refusal."""

    text: str
    finish_reason: str | None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    refusal: str | None = None
    """What the model said in place of an answer, where the server tells that apart."""


class Choice(NamedTuple):
    """One of a job's `choices`."""

    label: str
    probabilities: list[float] | None
    """One for each of them, adding up to 1. None where the server gives no log probabilities."""
    mass: float | None = None
    """The share of the model's probability that the labels held together."""


class Classification(NamedTuple):
    label: str
    logits: "np.ndarray"
    probabilities: "np.ndarray | None"


class Embedding(NamedTuple):
    vector: "np.ndarray"
    """Little-endian float32."""


class Score(NamedTuple):
    value: float

    @property
    def json(self) -> bytes:
        """As the store keeps it."""
        return jsontext.dumps(self.value)


class Transcript(NamedTuple):
    text: str

    @property
    def json(self) -> bytes:
        """As the store keeps it."""
        return jsontext.dumps(self.text)


class JsonOutput(NamedTuple):
    """A raw request's reply as the server wrote it, or one row's tensors by name."""

    json: bytes
    finish_reason: str | None = None
    samples: Sequence[Sample] = ()
    """The generated texts in it, only to judge whether it is an answer."""


class Reply(NamedTuple):
    """What an engine gives for a request."""

    output: list[Sample] | Choice | Classification | Embedding | Score | Transcript | JsonOutput
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    """Of the prompt's, where the engine says."""
    reasoning_tokens: int | None = None
    """Of the completion's, where the engine says."""

    @property
    def finish_reason(self) -> str | None:
        """Of several samples, that of the first that did not end by itself."""
        if isinstance(self.output, list):
            for sample in self.output:
                if sample.finish_reason != "stop":
                    return sample.finish_reason
            return "stop"
        if isinstance(self.output, Choice):
            return "stop"
        return self.output.finish_reason if isinstance(self.output, JsonOutput) else None


@dataclass(frozen=True)
class Model:
    """The job's model, pinned down."""

    engine: str
    name: str | None
    """A hub name, an absolute folder or a server's name for it."""
    revision: str | None = None
    """A hub commit, a folder's digest, or for a server whatever the job says."""
    is_folder: bool = False
    chat: bool = True
    """Whether a text prompt is wrapped as a user's message."""
    identity: dict[str, Any] = field(default_factory=dict)
    """All about the model and the engine that can change an answer."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """What its server says about it: see `Engine.look_up`."""
    earlier_identity: dict[str, Any] | None = None
    """Set when the store holds this model's answers under an identity that an earlier release gave it."""

    @property
    def identity_in_keys(self) -> dict[str, Any]:
        return self.earlier_identity or self.identity

    @property
    def hub_revision(self) -> str | None:
        """What to pass as `revision` when loading it."""
        return None if self.is_folder else self.revision
