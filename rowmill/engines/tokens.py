"""Counts prompt tokens with a model's tokenizer alone: no weights, and no torch."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rowmill._util.secrets import reveal
from rowmill.engines.model_files import hub_token, is_gguf, model_file, model_json, separate_tokenizer
from rowmill.errors import BadJob
from rowmill.job.settings import EngineSettings
from rowmill.job.tools import as_openai_tools
from rowmill.types import ChatPrompt, Model, PairPrompt, Prompt, TextPrompt, TokenPrompt

log = logging.getLogger(__name__)

_TOKENS_PER_MESSAGE = 4
_LENGTH_FIELDS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len")


class TokenCounter:
    """An estimate: images are not counted, and a chat template that needs transformers is approximated."""

    def __init__(
        self,
        tokenizer: Path,
        settings: dict[str, Any],
        template: Path | None,
        context: int | None,
        tools: Sequence[Any] = (),
    ) -> None:
        from tokenizers import Tokenizer

        try:
            self._tokenizer = Tokenizer.from_file(str(tokenizer))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{tokenizer}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        source = template.read_text() if template else settings.get("chat_template")
        self._template = _compiled(source) if isinstance(source, str) else None
        self._special = {name: token for name, token in settings.items() if name.endswith("_token")}
        self._special = {name: t.get("content") if isinstance(t, dict) else t for name, t in self._special.items()}
        self._tools = as_openai_tools(tools)
        self.context = context

    @classmethod
    def find(cls, settings: EngineSettings, model: Model, length_file: str | None = None) -> "TokenCounter | None":
        """A server's name for a model is tried as a hub name, if it looks like one."""
        if "/" not in (model.name or ""):
            return None
        if settings.server.urls:  # Its `revision` is the user's own word, and means nothing to the hub.
            model = replace(model, revision=None)
        try:
            token, files = hub_token(settings), separate_tokenizer(settings, model) or model
            tokenizer = model_file(files, "tokenizer.json", token)
            if tokenizer is None:
                return None
            given_length = str(reveal(settings.given_options.get("max_model_len")))
            context = context_length(
                model_json(files if is_gguf(str(model.name)) else model, "config.json", token),
                int(given_length) if given_length.isdigit() else None,
                model_json(model, length_file, token).get("max_seq_length") if length_file else None,
            )
            template = model_file(files, "chat_template.jinja", token)
            return cls(
                tokenizer, model_json(files, "tokenizer_config.json", token), template, context, settings.requests.tools
            )
        except (OSError, ValueError, BadJob) as error:
            log.debug("No tokenizer for %s: %s", model.name, error)
            return None

    def count(self, prompts: list[Prompt]) -> list[int]:
        encodings = self._tokenizer.encode_batch_fast(list(map(self._text, prompts)), add_special_tokens=False)
        special = self._tokenizer.num_special_tokens_to_add(False)
        counts = []
        for prompt, encoding in zip(prompts, encodings, strict=True):
            if isinstance(prompt, TokenPrompt):
                counts.append(len(prompt.tokens))
            elif isinstance(prompt, PairPrompt):
                counts.append(len(encoding) + self._tokenizer.num_special_tokens_to_add(True))
            else:  # A chat template writes its own special tokens.
                counts.append(len(encoding) + (special if isinstance(prompt, TextPrompt) else 0))
        return counts

    def _text(self, prompt: Prompt) -> str | tuple[str, str]:
        if isinstance(prompt, PairPrompt):
            return prompt.query, prompt.text
        if isinstance(prompt, ChatPrompt):
            return self._chat(prompt.messages)
        return prompt.text if isinstance(prompt, TextPrompt) else ""

    def _chat(self, messages: list[dict[str, Any]]) -> str:
        messages = [message | {"content": text_of(message)} for message in messages]
        if self._template:
            try:
                return self._template.render(
                    messages=messages, tools=self._tools or None, add_generation_prompt=True, **self._special
                )
            except (jinja2.TemplateError, TypeError, ValueError):
                pass
        return "".join(" x" * _TOKENS_PER_MESSAGE + message["content"] for message in messages)


def context_length(config: dict[str, Any], *overrides: Any) -> int | None:
    """The first of the overrides that is a length, or else what a model's config.json says."""
    lengths = [*overrides, *map((config.get("text_config") or config).get, _LENGTH_FIELDS)]
    return next((length for length in lengths if type(length) is int and length > 0), None)


def text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else str(content)


def _compiled(source: str) -> jinja2.Template | None:
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    try:
        return jinja.from_string(source, {"strftime_now": datetime.now().strftime})
    except jinja2.TemplateError:
        return None
