"""What a mode is: how a row becomes a request, and how an answer becomes columns."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from rowmill._util import jsontext
from rowmill.data import Partition, Table
from rowmill.job.settings import ModeSettings, RequestSettings
from rowmill.modes.nested_keys import KeyLog
from rowmill.store import Answer
from rowmill.store.index import Wanted
from rowmill.types import Model, Request


class RenderedRequest(NamedTuple):
    """A row's request before it has a key. See `Request` for the first three fields."""

    body: bytes
    route: str | None = None
    attachments: bytes | None = None
    sampled: bool = False
    """Equal sampled requests are asked separately."""
    rank: int = 0
    """Requests go out by rank, lowest first, and then by body, which keeps shared prefixes together."""
    scope: str = ""
    """More that is part of this row's key, but is not sent. One line."""
    shared_bytes: int = 0
    """How much of the body's start is the same for every row, and so does not count for the order."""


class PlainRequests(NamedTuple):
    """Requests with no route, attachments or scope, for some rows of a partition."""

    positions: Sequence[int] = ()
    bodies: Iterable[tuple[bytes, int]] = ()
    """A body and its rank for each position. Lazy, since a long template makes them far larger than their rows."""
    sampled: bool = False
    shared_bytes: int = 0


class Observations(NamedTuple):
    """What a mode has noticed of the rows that it rendered and the answers that it read, for its warnings."""

    counts: Counter[str]
    key_logs: list[KeyLog]
    """One for each of its templates."""

    def add(self, later: "Observations") -> None:
        """Takes in what the same mode noticed of later rows."""
        self.counts.update(later.counts)
        for own, other in zip(self.key_logs, later.key_logs, strict=True):
            own.add(other)


class Mode(ABC):
    """One kind of job, bound to a table's columns. Cheap to construct.

    Constructing one raises InputRefused when the table lacks a column that the job uses.
    """

    has_prompts = False
    """Whether its requests have a `Request.prompt`, whose tokens can be counted."""
    length_file: ClassVar[str | None] = None
    """A file of the model whose `max_seq_length` is its limit in this mode."""

    columns: list[str] | None
    """The input columns that `render` reads; None for all."""
    key_settings: dict[str, Any]
    """All in the job that can change an answer and is in neither a request nor the model's identity."""
    fields: list[pa.Field]
    """The columns that `read` fills, named after `output_column`. The first is `output_column` itself."""
    max_tokens = 0
    """Set when an answer that ended by itself also serves any higher limit. It is then left out of `key_settings`."""
    health_check: bytes | None = None
    """A cheap body that any working engine answers: it tells an outage from rows that keep failing."""
    default_formatter = "table"

    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        self.settings = settings
        self.model = model
        self.schema = schema
        self.observed = Observations(Counter(), [])
        self._scratch = scratch

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled templates cannot be pickled, so it is constructed again, with the types that it has settled."""
        return type(self), (self.settings, self.model, self.schema, self._scratch), {"fields": self.fields}

    @classmethod
    def wanted_columns(cls, settings: ModeSettings) -> list[str]:
        """The columns that the job names, as it spells them. They help a reader to find a file's header."""
        return []

    @classmethod
    def more_fields(cls, settings: ModeSettings) -> list[str]:
        """The endings of the names of `fields`, but for the first."""
        return []

    @classmethod
    def reads_only_wanted_columns(cls, settings: ModeSettings) -> bool:
        """If so, the other columns may hold Python objects that no request could."""
        return False

    @classmethod
    def tokens_per_sample(cls, requests: RequestSettings) -> int:
        """The most tokens that the model may write for one sample."""
        return 0

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.max_tokens)

    def render_plain(self, partition: Partition) -> PlainRequests:
        """What `render` would give, but faster, for any rows that cannot fail. `render` gets the others."""
        return PlainRequests()

    def records(self, partition: Partition) -> list[dict[str, Any]]:
        """The rows as `render` takes them."""
        return partition.records()

    def read_ahead(self, rows: list[dict[str, Any]]) -> None:  # noqa: B027
        """Told of the rows that `render` gets next, so that it can read what they name all at once."""

    @abstractmethod
    def render(self, row: dict[str, Any]) -> RenderedRequest | None:
        """None when the row has nothing to ask. Raises RowError when it cannot be asked."""

    def review(self, table: Table) -> list[str]:
        """Warnings about the table's requests, once all are rendered. Raises InputRefused when they cannot be meant."""
        return []

    def refuse_unknown_keys(self) -> None:  # noqa: B027
        """What `review` would refuse and the columns' types already show, for a step whose rows are not made yet."""

    def settle_types(self, payloads: Iterable[list[bytes]]) -> None:  # noqa: B027
        """Given all the answers before `read` gets any, if the types of `fields` depend on them. They come lazily."""

    @abstractmethod
    def read(self, payload: bytes) -> tuple[Any, ...]:
        """One value for each of `fields`. Raises RowError when the answer is not of the kind that the job wants."""

    def read_plain(self, payloads: list[bytes]) -> list[pa.Array] | None:
        """The columns of `fields`, faster than `read` gives them, if these answers are such that none can fail."""
        return None

    def read_cut_off(self, payload: bytes) -> tuple[Any, ...]:
        """The same, for an answer that reached its limit of tokens."""
        return self.read(payload)

    def token_details(self, payload: bytes) -> dict[str, Any]:
        """A mapping with those of TOKEN_DETAILS that the answer has."""
        return {}

    def answer_warnings(self) -> list[str]:
        """About the answers that `read` has been given."""
        return []

    def _set_fields(self, output: pa.DataType, more: dict[str, pa.DataType]) -> None:
        """`more` has at least the types of `more_fields`."""
        name, endings = self.settings.output_column, self.more_fields(self.settings)
        self.fields = [pa.field(name, output), *(pa.field(f"{name}_{ending}", more[ending]) for ending in endings)]

    # What `rowmill check`, the report, the payload log and the built-in formatters show.

    @property
    def summarised_columns(self) -> list[str]:
        """Those whose values the report sums up."""
        return [field.name for field in self.fields]

    @classmethod
    def describe_model(cls, model: Model) -> str | None:
        """What a user should know about how this model will be asked."""
        return None

    def describe_request(self, body: bytes) -> list[tuple[str, str]]:
        """Its parts, each with a label."""
        return [("body", body.decode())]

    def advice(self, table: Table) -> str | None:
        """How the job could be cheaper, if there is a way."""
        return None

    @classmethod
    def logged_request(cls, requests: RequestSettings, request: Request) -> Any:
        return jsontext.loads(request.body)

    @classmethod
    def logged_response(cls, answer: Answer) -> Any:
        return {"output": cls._logged_output(answer.payload)} | _without(answer._asdict(), "payload")

    @classmethod
    def _logged_output(cls, payload: bytes) -> Any:
        return jsontext.loads(payload)

    def response(self, answer: dict[str, Any]) -> Any:
        """A row's added columns, by their short names, as one value."""
        return {name: value for name, value in _without(answer, "error").items() if value is not None}

    def openai_response(self, answer: dict[str, Any]) -> Any:
        """The same, as the body that OpenAI's API would have given."""
        return self.response(answer)


def openai_usage(answer: dict[str, Any]) -> dict[str, int]:
    counts = {name: answer[name] for name in ("prompt_tokens", "completion_tokens") if answer[name] is not None}
    return counts | {"total_tokens": sum(counts.values())} if counts else {}


def _without(values: dict[str, Any], left_out: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name != left_out}
