"""What a row says to the model: the job's template filled in, one of its columns, or what a function returns."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import orjson
import pyarrow as pa

from rowmill._util import jsontext
from rowmill._util.humanize import count
from rowmill._util.user_code import describe_error, refuse_unfit_function
from rowmill.data import Partition, Table, match_column
from rowmill.data.nan import may_hold_nan, nan_as_null
from rowmill.engines.tokens import text_of
from rowmill.errors import BadJob, InputRefused, RowError, did_you_mean
from rowmill.job.settings import ModeSettings, PromptFunction
from rowmill.modes.nested_keys import KeyLog, KeyUse, holds_key, holds_path, why_no_type_has, why_type_lacks
from rowmill.modes.placeholders import corrections, instead, plain_texts, remedy_for_no_column
from rowmill.modes.prompt_limit import MOST_CHARACTERS, check_length
from rowmill.modes.template import Template
from rowmill.types import INVALID_INPUT

DEFAULT_COLUMN = "input"
_NUMBERS = (int, float)
_SURROGATES = re.compile("[\ud800-\udfff]")


def find_column(input_name: str, schema: pa.Schema, name: str, use: str, remedy: str = "") -> str:
    """The input's own spelling of a column. `use` says where the job names it."""
    found = match_column(name, schema.names)
    if found is None:
        hint = did_you_mean(name, schema.names) or f" {remedy or 'Name one of them.'}"
        raise InputRefused(f"{input_name}: {use}, but the columns are {', '.join(schema.names)}.{hint}")
    return found


def encode(body: Any) -> bytes:
    """Compact JSON. Half a surrogate pair, which no tokenizer takes, becomes U+FFFD."""
    try:
        return orjson.dumps(body)
    except TypeError:
        return jsontext.dumps(_without_surrogates(body))


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_surrogates(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_surrogates(inner) for inner in value]
    return _SURROGATES.sub("\ufffd", value) if isinstance(value, str) else value


class Prompter(ABC):
    """Turns a row into text, messages or token ids."""

    columns: list[str]
    """The columns that it reads, as the input spells them."""
    fixed_start = ""
    """Text that every row's prompt starts with."""
    whole_column: str | None = None
    """The column that is the whole prompt, if one is."""

    @abstractmethod
    def render(self, row: dict[str, Any]) -> str | list[Any] | None:
        """None when the row's columns are empty. A template's text may be blank all the same. Raises RowError."""

    def render_plain(self, partition: Partition) -> tuple[Sequence[int], Iterable[str]]:
        """The positions of some rows that cannot fail, and what `render` gives them."""
        return (), ()

    def render_blank(self) -> str | list[Any]:
        """What is left of the prompt when its columns are empty."""
        return ""

    def key_logs(self) -> list[KeyLog]:
        return []

    def review(self, table: Table) -> list[str]:
        """See `Mode.review`."""
        return []

    def refuse_unknown_keys(self, schema: pa.Schema) -> None:
        """See `Mode.refuse_unknown_keys`."""
        return


def create_prompter(settings: ModeSettings, schema: pa.Schema) -> Prompter:
    if callable(settings.prompt):
        return _FromFunction(settings.prompt, schema)
    if settings.messages:
        prompter: Prompter = _FromMessages(settings, schema)
    elif settings.prompt:
        prompter = _FromTemplate(Template(settings.prompt), settings, schema)
    else:
        return _FromColumn(settings, schema)
    if not (prompter.columns or settings.image_column or settings.query):
        field = "prompt" if settings.prompt else "messages"
        templates = [settings.prompt] if settings.prompt else [turn.content for turn in settings.messages]
        remedy = remedy_for_no_column(templates, schema.names)
        raise BadJob(f"{field}: it uses no column, so every row would ask the same. {remedy}")
    return prompter


def create_query_prompter(settings: ModeSettings, schema: pa.Schema) -> Prompter:
    return _FromTemplate(Template(settings.query or "", "query"), settings, schema, "the query")


def render_text(prompter: Prompter, row: dict[str, Any], mode: str) -> str | None:
    """For a mode that takes no messages. None when it is blank. Raises RowError."""
    text = prompter.render(row)
    if is_blank(text):
        return None
    if not isinstance(text, str):
        raise RowError(
            INVALID_INPUT, f"mode {mode} takes text, not a list. Give each item a row, as with an explode step."
        )
    return text


def prompt_columns(settings: ModeSettings) -> list[str]:
    """The columns that the prompt names, as the job spells them. Those of a function are not known."""
    if callable(settings.prompt):
        return []
    if settings.messages:
        return list(dict.fromkeys(name for template in _templates_of(settings) for name in template.names))
    return Template(settings.prompt).names if settings.prompt else [settings.input_column or DEFAULT_COLUMN]


def _templates_of(settings: ModeSettings) -> list[Template]:
    return [Template(turn.content, f"messages, turn {number}") for number, turn in enumerate(settings.messages, 1)]


def describe_prompt(body: bytes) -> list[tuple[str, str]]:
    fields = jsontext.loads(body)
    if "messages" in fields:
        return [(message["role"], text_of(message)) for message in fields["messages"]]
    return [(name, str(value)) for name, value in fields.items()]


class _FromColumn(Prompter):
    def __init__(self, settings: ModeSettings, schema: pa.Schema) -> None:
        name = settings.input_column or DEFAULT_COLUMN
        use = f"input_column is {name}" if settings.input_column else f"with no prompt, the column {name} is sent"
        remedy = "Set input_column to one of them, or write a prompt."
        self.whole_column = find_column(settings.input.name, schema, name, use, remedy)
        self.columns = [self.whole_column]
        self._may_hold_nan = may_hold_nan(schema.field(self.whole_column).type)

    def render(self, row: dict[str, Any]) -> str | list[Any] | None:
        value = row.get(self.columns[0])
        if self._may_hold_nan:
            value = nan_as_null(value)
        if is_blank(value):
            return None
        if isinstance(value, dict | bytes):
            raise RowError(INVALID_INPUT, f"{self.columns[0]} is not text, a list of messages or a list of token ids")
        prompt = value if isinstance(value, str | list) else str(value)
        check_length(len(prompt))
        return prompt

    def render_plain(self, partition: Partition) -> tuple[Sequence[int], Iterable[str]]:
        return _fill_plain_rows(partition, self.columns, str, MOST_CHARACTERS)


class _FromTemplate(Prompter):
    def __init__(self, template: Template, settings: ModeSettings, schema: pa.Schema, what: str = "the prompt") -> None:
        self._what = what
        self._template = template
        self._settings = settings
        self._input_columns = schema.names
        self.fixed_start = self._template.fixed_start
        self.columns = [
            find_column(settings.input.name, schema, name, f"{what} uses {{{{ {name} }}}}")
            for name in self._template.names
        ]
        self._may_hold_nan = [at for at, name in enumerate(self.columns) if may_hold_nan(schema.field(name).type)]
        if self._template.fill and [part for part in self._template.outline() if str(part).strip()] == [0]:
            self.whole_column = self.columns[0]

    def render(self, row: dict[str, Any]) -> str | None:
        values = self.values(row)
        return None if values and all(map(self.is_empty, values)) else self._template.render(values)

    def is_empty(self, value: Any) -> bool:
        """Collect gives a list of nulls for a row whose parts were all skipped."""
        if self._settings.is_one_of_steps and isinstance(value, list):
            return all(map(self.is_empty, value))
        return is_blank(value)

    def values(self, row: dict[str, Any]) -> list[Any]:
        values = [row.get(name) for name in self.columns]
        for at in self._may_hold_nan:
            values[at] = nan_as_null(values[at])
        return values

    def render_plain(self, partition: Partition) -> tuple[Sequence[int], Iterable[str]]:
        if self._template.fill is None or not self.columns:
            return (), ()
        return _fill_plain_rows(partition, self.columns, self._template.fill, self._template.longest_value)

    def render_blank(self) -> str:
        return self._template.render([None] * len(self.columns))

    def key_logs(self) -> list[KeyLog]:
        return [self._template.keys]

    def review(self, table: Table) -> list[str]:
        keys, warnings = self._template.keys, self._warn_of_other_placeholders()
        for spelling in keys.never_found():
            use = keys.uses[spelling]
            if use.is_conditional and self._any_row_holds(table, use):
                continue
            message = f"{self._settings.input.name}: {keys.describe(spelling)}"
            if self._settings.is_sample:
                warnings.append(f"{message} Only {count(table.rows, 'row')} of the input had been read.")
            elif use.is_optional:
                warnings.append(message)
            else:
                raise InputRefused(message)
        return warnings

    def refuse_unknown_keys(self, schema: pa.Schema) -> None:
        types = {name: schema.field(one).type for name, one in zip(self._template.names, self.columns, strict=True)}
        for spelling, use in self._template.keys.uses.items():
            cause = None
            if use.path and use.path[0] in types:
                cause = why_type_lacks(types[use.path[0]], use.path)
            elif spelling == use.key:  # A filter's attribute.
                cause = why_no_type_has(types.values(), use.key)
            if cause and not use.is_optional:
                raise InputRefused(f"{self._settings.input.name}: {self._what} uses {{{{ {spelling} }}}}, {cause}")

    def _warn_of_other_placeholders(self) -> list[str]:
        if not (corrected := corrections(plain_texts(self._template.source), self._input_columns)):
            return []
        step = f"step {self._settings.output_column}: " if self._settings.is_one_of_steps else ""
        return [
            f"{step}{self._template.field}: every row is sent {' and '.join(corrected)} as plain text. To fill in the "
            f"row's value, write {instead(corrected)}. To keep the text, put it inside {{% raw %}} and {{% endraw %}}."
        ]

    def _any_row_holds(self, table: Table, use: KeyUse) -> bool:
        if use.path and use.path[0] in self._template.names:
            column = self.columns[self._template.names.index(use.path[0])]
            values = (value for partition in table.partitions([column]) for value in partition.values(column))
            return any(holds_path(value, use.path[1:]) for value in values)
        partitions = table.partitions(self.columns)
        return any(holds_key(partition.values(name), use.key) for partition in partitions for name in self.columns)


class _FromMessages(Prompter):
    def __init__(self, settings: ModeSettings, schema: pa.Schema) -> None:
        self._roles = [turn.role for turn in settings.messages]
        self._templates = _templates_of(settings)
        self._turns = [_FromTemplate(template, settings, schema) for template in self._templates]
        self._question = max(at for at, role in enumerate(self._roles) if role == "user")
        self.columns = list(dict.fromkeys(column for turn in self._turns for column in turn.columns))

    def render(self, row: dict[str, Any]) -> list[dict[str, str]] | None:
        values = [turn.values(row) for turn in self._turns]
        if self.columns and all(self._turns[0].is_empty(value) for of_turn in values for value in of_turn):
            return None
        messages = self._messages(values)
        return None if is_blank(messages[self._question]["content"]) else _without_blank_instructions(messages)

    def render_blank(self) -> list[dict[str, str]]:
        return _without_blank_instructions(self._messages([turn.values({}) for turn in self._turns]))

    def key_logs(self) -> list[KeyLog]:
        return [log for turn in self._turns for log in turn.key_logs()]

    def review(self, table: Table) -> list[str]:
        return [warning for turn in self._turns for warning in turn.review(table)]

    def refuse_unknown_keys(self, schema: pa.Schema) -> None:
        for turn in self._turns:
            turn.refuse_unknown_keys(schema)

    def _messages(self, values: list[list[Any]]) -> list[dict[str, str]]:
        turns = zip(self._roles, self._templates, values, strict=True)
        return [{"role": role, "content": template.render(of_turn)} for role, template, of_turn in turns]


def _without_blank_instructions(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    return [turn for turn in messages if turn["role"] in ("user", "assistant") or not is_blank(turn["content"])]


class _FromFunction(Prompter):
    """The key is made from what the function returns, so its code needs no digest."""

    def __init__(self, function: PromptFunction, schema: pa.Schema) -> None:
        self._function = function
        self.columns = schema.names
        refuse_unfit_function("prompt", function, ["row"], {}, "It is called as function(row), with a dict.")

    def render(self, row: dict[str, Any]) -> str | list[Any] | None:
        try:
            prompt = nan_as_null(self._function({name: row.get(name) for name in self.columns}))
        except Exception as error:  # The user's code.
            raise RowError("prompt function", describe_error(error)) from None
        if not isinstance(prompt, str | list | None):
            wanted = "not text, a list of messages or a list of token ids"
            raise RowError("prompt function", f"returned {type(prompt).__name__}, {wanted}")
        if isinstance(prompt, str):
            prompt = str.__str__(prompt)  # A subclass, such as NumPy's, as plain text.
        elif prompt:
            prompt = _as_json_values(prompt)
        check_length(len(prompt or ""))
        return None if is_blank(prompt) else prompt


def _as_json_values(prompt: list[Any]) -> list[Any]:
    try:
        return jsontext.loads(jsontext.dumps(prompt))
    except TypeError as error:
        raise RowError("prompt function", f"returned a list that cannot be sent: {error}") from None


def is_blank(value: Any) -> bool:
    return not value or value.isspace() if type(value) is str else value is None or value == []


def _fill_plain_rows(
    partition: Partition, names: list[str], fill: Callable[..., str], longest: int
) -> tuple[Sequence[int], Iterable[str]]:
    """For the rows that have not failed, and whose columns all hold a number, or text of at most `longest`."""
    if any(pa.types.is_nested(partition.schema.field(name).type) for name in names):
        return (), ()  # Messages and token ids are left to `render`, and are costly to convert twice.
    columns = [partition.values(name) for name in names]
    positions = [at for at in range(len(partition)) if at not in partition.failures]
    for column in columns:
        # `is_blank` and `is_nan` are written out, since this runs for every cell.
        positions = [
            at
            for at in positions
            if (
                0 < len(value) <= longest and not value.isspace()
                if type(value := column[at]) is str
                else type(value) in _NUMBERS and value == value
            )
        ]
    return positions, map(fill, *([column[at] for at in positions] for column in columns))
