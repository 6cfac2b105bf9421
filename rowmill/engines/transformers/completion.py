"""One answer as it grows, and the rules that end it. They are vLLM's."""

from collections.abc import Callable, Collection, Sequence

import orjson

from rowmill.errors import RowError
from rowmill.job.sampling import Sampling
from rowmill.types import Answer

# A token's text depends on what stands before it: alone, many tokenizers drop its leading space.
_CONTEXT = 8


class Completion:
    result: Answer | RowError | None = None

    def __init__(
        self,
        sampling: Sampling,
        decode: Callable[[list[int]], str],
        end_tokens: Collection[int],
        prompt: Sequence[int],
        continues_prompt: bool,
    ) -> None:
        self.prompt = prompt
        self._sampling = sampling
        self._decode = decode
        self._end_tokens = () if sampling.ignore_eos else end_tokens
        self._context = list(prompt[-_CONTEXT:]) if continues_prompt else []
        self._tokens: list[int] = []
        self._protected = 0
        self._window = max((len(stop.encode()) for stop in sampling.stop), default=0) + _CONTEXT

    def add(self, token: int, completes_schema: bool = False) -> None:
        if token in self._end_tokens:
            text = self._text()
            self._tokens.append(token)
            self._finish(text, "stop")
            return
        self._tokens.append(token)
        if (cut := self._text_before_stop()) is not None:
            self._finish(cut, "stop")
        elif completes_schema:
            self._finish(self._text(), "stop")
        elif len(self._tokens) >= self._sampling.max_tokens:
            self._finish(self._text(), "length")

    def _text_before_stop(self) -> str | None:
        stops, least = self._sampling.stop, self._sampling.min_tokens
        if not stops or len(self._tokens) < least:
            return None
        if len(self._tokens) == least:
            self._protected = len(self._text().rstrip("\ufffd"))
            return None
        # Decoding all of it at each step would take quadratic time.
        tail = self._decode((self._context + self._tokens[-self._window :])[-self._window :])
        if not any(stop in tail for stop in stops):
            return None
        text = self._text()
        starts = {stop: text.find(stop, max(0, self._protected - len(stop) + 1)) for stop in stops}
        found = [stop for stop in stops if starts[stop] >= 0]
        return text[: starts[min(found, key=lambda stop: starts[stop] + len(stop))]] if found else None

    def _text(self) -> str:
        before = self._decode(self._context)
        whole = self._decode(self._context + self._tokens)
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._tokens)

    def _finish(self, text: str, reason: str) -> None:
        self.result = Answer(orjson.dumps([text]), reason, len(self.prompt), len(self._tokens))
