"""A request's text, messages or token ids, as the model's input."""

import json
from typing import Any, NamedTuple

import jinja2
import torch
import transformers

from rowmill.engines.transformers.checkpoint import Checkpoint
from rowmill.engines.transformers.options import Options
from rowmill.errors import BadJob, RowError
from rowmill.job.settings import ImageSettings, RequestSettings
from rowmill.media.images import load_image
from rowmill.types import TOO_LONG, ChatPrompt, PairPrompt, Request, TextPrompt

# Stands in for an image's tokens until it is loaded.
_IMAGE_TOKENS = 1024


class ImagePrompt(NamedTuple):
    """Pixels are large, so they are loaded only when the row's batch runs."""

    text: str
    images: list[dict[str, Any]]
    attachments: bytes | None


class TextPrompts:
    def __init__(self, checkpoint: Checkpoint, options: Options, requests: RequestSettings, pad_token: int) -> None:
        max_tokens = requests.sampling.token_limit
        self._continues = requests.continue_final_message
        self._template_settings = options.default_chat_template_kwargs
        self._checkpoint = checkpoint
        self._pad_token = pad_token
        self._templates = checkpoint.tokenizer
        self._vocabulary = checkpoint.network.get_input_embeddings().weight.shape[0]
        self._context = checkpoint.context_length(options.max_model_len)
        # An encoder-decoder's answer has a context of its own.
        self._reserved = 0 if checkpoint.config.is_encoder_decoder else max_tokens
        if self._reserved >= self._context or max_tokens > self._context:
            raise BadJob(
                f"sampling.max_tokens is {max_tokens}, which leaves no room for a prompt in "
                f"{checkpoint.name}'s context of {self._context} tokens. Lower it."
            )
        # The first call may change the tokenizer's settings, which is not safe once two threads use it.
        checkpoint.tokenizer("")

    def read(self, request: Request) -> tuple[Any, int]:
        """The prompt and its length. Raises RowError."""
        prompt = request.prompt()
        if isinstance(prompt, ChatPrompt):
            text = self._chat([_as_text(message) for message in prompt.messages])
            ids = self._checkpoint.tokenizer(text, add_special_tokens=False)["input_ids"]
        elif isinstance(prompt, TextPrompt):
            ids = self._checkpoint.tokenizer(prompt.text)["input_ids"]
        else:
            assert not isinstance(prompt, PairPrompt)
            ids = prompt.tokens
        if unknown := [token for token in ids if type(token) is not int or not 0 <= token < self._vocabulary]:
            raise RowError(
                "bad prompt", f"{unknown[0]!r} is not one of the model's token ids, 0 to {self._vocabulary - 1}."
            )
        self._check_length(len(ids))
        return ids, len(ids)

    def batch(self, prompts: list[Any]) -> tuple[dict[str, torch.Tensor], list[list[int]]]:
        """The model's inputs, and each prompt's tokens. Raises RowError if any of them is bad."""
        left = not self._checkpoint.config.is_encoder_decoder
        return self._checkpoint.pad(prompts, self._pad_token, left), prompts

    def _chat(self, messages: list[dict[str, Any]]) -> str:
        if not self._templates.chat_template:
            raise RowError(
                "bad prompt", f"{self._checkpoint.name} has no chat template. Send it text, with chat: false."
            )
        parsed = [_with_parsed_arguments(message) for message in messages]
        try:
            return self._render(parsed)
        except RowError:
            if parsed == messages:
                raise
            return self._render(messages)  # A few templates join the arguments as text.

    def _render(self, messages: list[dict[str, Any]]) -> str:
        continues = self._continues and bool(messages) and messages[-1].get("role") == "assistant"
        ending = {"continue_final_message": True} if continues else {"add_generation_prompt": True}
        try:
            return self._templates.apply_chat_template(messages, tokenize=False, **ending, **self._template_settings)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RowError("bad prompt", f"the model's chat template refuses these messages: {error}") from None

    def _check_length(self, length: int) -> None:
        if not length:
            raise RowError("empty prompt", "it has no tokens.")
        if length + self._reserved > self._context:
            answer = f" and max_tokens is {self._reserved}" if self._reserved else ""
            raise RowError(
                TOO_LONG,
                f"the prompt has {length} tokens{answer}, but the model's context is {self._context}. "
                f"Shorten the prompt{' or lower max_tokens' if self._reserved else ''}.",
            )


class VisionPrompts(TextPrompts):
    """For a model that takes images. Its processor pads, so only the thread that runs batches may tokenise with it."""

    def __init__(
        self, checkpoint: Checkpoint, options: Options, requests: RequestSettings, pad_token: int, images: ImageSettings
    ) -> None:
        super().__init__(checkpoint, options, requests, pad_token)
        self._images = images
        settings = options.mm_processor_kwargs
        self._templates = self._processor = checkpoint.read(transformers.AutoProcessor, **settings)
        refuse_unknown_options(checkpoint.name, self._processor, settings)
        self._processor.tokenizer.padding_side = "right" if checkpoint.config.is_encoder_decoder else "left"

    def read(self, request: Request) -> tuple[Any, int]:
        prompt = request.prompt()
        if not isinstance(prompt, ChatPrompt):
            return super().read(request)
        images: list[dict[str, Any]] = []
        text = self._chat([_as_parts(message, images) for message in prompt.messages])
        length = len(self._checkpoint.tokenizer(text, add_special_tokens=False)["input_ids"])
        self._check_length(length)
        return ImagePrompt(text, images, request.attachments), length + _IMAGE_TOKENS * len(images)

    def batch(self, prompts: list[Any]) -> tuple[dict[str, torch.Tensor], list[list[int]]]:
        chats = sum(isinstance(prompt, ImagePrompt) for prompt in prompts)
        if not chats:
            return super().batch(prompts)
        if chats < len(prompts):
            raise RowError("bad prompt", "token ids and messages cannot share a batch.")
        images = [[load_image(part, prompt.attachments, self._images) for part in prompt.images] for prompt in prompts]
        texts = [prompt.text for prompt in prompts]
        start = self._processor.tokenizer.bos_token
        inputs = self._processor(
            text=texts,
            images=images if any(images) else None,
            padding=True,
            add_special_tokens=not (start and texts[0].startswith(start)),
            return_tensors="pt",
        )
        tokens = [ids[mask.bool()].tolist() for ids, mask in zip(inputs.input_ids, inputs.attention_mask, strict=True)]
        self._check_length(max(map(len, tokens)))
        return dict(inputs.to(self._checkpoint.device, dtype=self._checkpoint.network.dtype)), tokens


def refuse_unknown_options(model: str, processor: Any, settings: dict[str, Any]) -> None:
    """A processor drops those that it lacks. Raises BadJob."""
    if unknown := [name for name in settings if not _has_option(processor, name)]:
        raise BadJob(f"engine_options.mm_processor_kwargs: {model}'s processor has no option {unknown[0]}.")


def _has_option(processor: Any, name: str) -> bool:
    image_processor = getattr(processor, "image_processor", processor)
    declared = getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", {})
    return name in declared or hasattr(processor, name) or hasattr(image_processor, name)


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's format has a tool call's arguments as JSON text, and chat templates expect a mapping."""
    calls = message.get("tool_calls")
    if isinstance(calls, list) and calls:
        return message | {"tool_calls": [_parsed_call(call) for call in calls]}
    # Templates take a message that has the key for a call, even with no call in it.
    return {name: value for name, value in message.items() if name != "tool_calls" or value}


def _parsed_call(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _parsed_call(call["function"])}
    arguments = call.get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise RowError("bad prompt", f"the arguments of its call to {call.get('name')} are not a JSON object.")
    return call | {"arguments": parsed}


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("content"), list):
        return message | {"content": message.get("content") or ""}
    images: list[dict[str, Any]] = []
    parts = _as_parts(message, images)["content"]
    if images:
        raise RowError("bad prompt", "it holds an image, but the model was loaded for text. Use image_column.")
    return message | {"content": "\n".join(part["text"] for part in parts)}


def _as_parts(message: dict[str, Any], images: list[dict[str, Any]]) -> dict[str, Any]:
    """Moves the message's images to `images`. A processor would fetch any address that was left in it."""
    content = message.get("content") or ""
    parts = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        elif kind == "text":
            parts.append({"type": "text", "text": part.get("text") or ""})
        elif kind in ("image", "image_url"):
            images.append(part)
            parts.append({"type": "image"})
        else:
            raise RowError("bad prompt", f"the transformers engine takes text and images, not a part of type {kind}.")
    return message | {"content": parts}
