"""What passes between a mode, an engine and the store."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Failure(NamedTuple):
    """Why a row has no answer. Its text is what the error column shows."""

    kind: str
    """A few words by which the manifest groups rows, such as `too long` or `HTTP 500`."""
    detail: str
    status: int | None = None
    """The HTTP status, when a server replied."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


INVALID_INPUT = "invalid input"
EMPTY = Failure("empty", "the row has nothing to ask")
"""Such a row has no answer, but does not count as failed."""


class Request(NamedTuple):
    """One distinct thing to ask. Settings that are the same for every row stay in the job.

    `body` is compact JSON whose shape depends on the mode:

    - generate: `{"messages": [...]}` in OpenAI's form, or `{"prompt": text or token ids}`
    - classify and embed: `{"text": text}`
    - predict: the Open Inference Protocol's request for this one row
    - raw: the user's body
    """

    key: bytes
    body: bytes
    route: str | None = None
    """The path to post to, when the row names one. Part of the key."""
    attachments: bytes | None = None
    """Where to load the images that `body` names by digest. Not part of the key."""
    seed: int | None = None
    """This request's own seed, when it is sampled. Raw bodies are sent without it."""
    round: int = 0
    """How often `--retry-invalid` has asked again."""


class Answer(NamedTuple):
    """What the store keeps for a key. `payload` depends on the mode, and is the same on every engine:

    - generate: a JSON array of `n` texts
    - classify: JSON, `{"label": text, "logits": [...], "probabilities": [...]}`
    - embed: little-endian float32 values
    - predict: JSON, `{output name: this row's value, ...}`
    - raw: the server's JSON reply
    """

    payload: bytes
    finish_reason: str | None = None
    """`length` when any of the texts was cut off."""
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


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

    @property
    def hub_revision(self) -> str | None:
        """What to pass as `revision` when loading it."""
        return None if self.is_folder else self.revision
