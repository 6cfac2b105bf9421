"""Bodies that the user wrote, posted as they are. OpenAI Batch files are such bodies, each with a path."""

import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from rowmill._util import jsontext
from rowmill._util.secrets import server_names
from rowmill.data import JSON, Partition
from rowmill.data.nan import is_nan
from rowmill.engines.openai import routes
from rowmill.errors import RowError
from rowmill.job.settings import ModeSettings
from rowmill.modes.absent import own_records, without_nan
from rowmill.modes.base import Mode, RenderedRequest
from rowmill.modes.prompt import find_column
from rowmill.store import Answer
from rowmill.types import INVALID_INPUT, Model

_BATCH_COLUMNS = ["method", "url", "body"]
_PROMPTS = {routes.CHAT: re.compile(rb'"messages":.*?"content":'), routes.COMPLETIONS: re.compile(b'"prompt":')}
_NO_LIMIT = 64


class Raw(Mode):
    def __init__(self, settings: ModeSettings, model: Model, schema: pa.Schema, scratch: Path) -> None:
        super().__init__(settings, model, schema, scratch)
        self._is_batch = settings.body_column in (None, "body") and {"custom_id", *_BATCH_COLUMNS} <= set(schema.names)
        self._body_column = self.columns = None
        if self._is_batch:
            self._body_column, self.columns, self.default_formatter = "body", _BATCH_COLUMNS, "openai-batch"
        elif name := settings.body_column:
            self._body_column = find_column(settings.input.name, schema, name, f"body_column is {name}")
            self.columns = [self._body_column]
        self._ignored = frozenset(settings.ignore_fields)
        self._route = routes.address_of(settings.urls).route
        self.fields = [pa.field(settings.output_column, JSON)]

        addresses = map(routes.Address.of, settings.urls)
        servers = server_names([address.base for address in addresses])
        # A server is trusted to mean the same by a model's name, so its host counts only where there is no name.
        self._unnamed_scope = "" if settings.model else " ".join(servers)
        paths = {_after_host(server) for server in servers} - {""}
        self.key_settings = {"paths": sorted(paths)} if paths else {}

    @classmethod
    def wanted_columns(cls, settings: ModeSettings) -> list[str]:
        return [settings.body_column] if settings.body_column else []

    @classmethod
    def reads_only_wanted_columns(cls, settings: ModeSettings) -> bool:
        return bool(settings.body_column)

    def records(self, partition: Partition) -> list[dict[str, Any]]:
        return own_records(partition)

    def render(self, row: dict[str, Any]) -> RenderedRequest | None:
        body = row if self._body_column is None else self._body(row)
        if self._ignored:
            body = {name: value for name, value in body.items() if name not in self._ignored}
        try:
            text = jsontext.dumps(body)
            if b'"NaN"' in text:  # As `dumps` spells it.
                body = without_nan(body)
                text = jsontext.dumps(body)
        except TypeError as error:
            raise RowError(INVALID_INPUT, f"{error}") from None
        if not body:
            return None
        if body.get("stream"):
            raise RowError(INVALID_INPUT, "a streamed reply cannot be stored; put stream in ignore_fields")
        inferred = routes.route_for(body)
        before_prompt = _PROMPTS[inferred].search(text) if inferred in _PROMPTS else None
        return RenderedRequest(
            text,
            route=_named_route(row) if self._is_batch else self._plain_route(inferred),
            sampled=body.get("temperature") != 0,
            rank=_rank(body),
            scope="" if body.get("model") else self._unnamed_scope,
            shared_bytes=before_prompt.end() if before_prompt else 0,
        )

    def read(self, payload: bytes) -> tuple[Any, ...]:
        return (payload,)

    @classmethod
    def logged_response(cls, answer: Answer) -> Any:
        return jsontext.loads(answer.payload)

    def response(self, answer: dict[str, Any]) -> Any:
        return answer["output"]

    def _body(self, row: dict[str, Any]) -> dict[str, Any]:
        body = row.get(self._body_column or "")
        if type(body) is dict:
            return body
        if body is None or body == "" or is_nan(body):
            return {}
        try:  # A CSV cell holds its JSON as text.
            if isinstance(body, str) and type(parsed := jsontext.loads(body)) is dict:
                return parsed
        except ValueError:
            pass
        raise RowError(INVALID_INPUT, f"{self._body_column} is not a JSON object")

    def _plain_route(self, inferred: str | None) -> str | None:
        if self._route != routes.V1:
            return self._route
        if inferred is None and not self.settings.urls:
            raise RowError(
                "invalid input",
                "the body has no messages, prompt, input or query, so its path is not known; "
                "if it stands in a field of the line, set body_column",
            )
        return inferred or routes.V1


def _rank(body: dict[str, Any]) -> int:
    """Long answers go first, so that none is left running alone at the end.

    Limits within a factor of two share a rank, which keeps most shared prefixes together.
    """
    limit = body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens")
    return -(limit - 1).bit_length() if type(limit) is int else -_NO_LIMIT


def _named_route(line: dict[str, Any]) -> str:
    method, url = line.get("method"), line.get("url")
    if method != "POST" and str(method).upper() != "POST":
        raise RowError(INVALID_INPUT, f"method is {str(method)[:20]}, and only POST is sent")
    if type(url) is not str or url not in routes.SPELLINGS:
        raise RowError(
            "invalid input", f"url is {str(url)[:100]}, but a line may name only {', '.join(routes.ALLOWED)}"
        )
    return routes.SPELLINGS[url]


def _after_host(url: str) -> str:
    address, mark, query = url.partition("?")
    return "/".join(address.split("/")[3:]).rstrip("/") + mark + query
