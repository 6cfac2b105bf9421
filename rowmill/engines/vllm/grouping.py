"""Many texts in one request to vLLM, whose server spends as long on a request as a small model does on a text."""

import asyncio
import logging

from rowmill.engines.batcher import Batcher
from rowmill.engines.codec import GroupCodec, Send
from rowmill.engines.tokens import TokenCounter
from rowmill.errors import RowError
from rowmill.types import Reply, Request

log = logging.getLogger(__name__)

_MOST_ROWS = 64
# Beside the model's work on a longer text, a request costs nothing.
_MOST_BYTES = 8192
# So that vLLM has the next requests in its queue while one is answered.
_LEAST_IN_FLIGHT = 4


class Grouper:
    """Serves one life of one vLLM.

    A reply has only the sum of its texts' tokens. Each text is therefore counted here with the model's tokenizer, and
    those counts are kept only if they add up to vLLM's. Once they do not, every text goes alone, and vLLM counts it.
    """

    def __init__(self, codec: GroupCodec, send: Send, counter: TokenCounter, cut_at: int | None, width: int) -> None:
        """vLLM cuts each text to `cut_at` tokens. At most about `width` rows are asked at once."""
        self._codec, self._send, self._counter, self._cut_at = codec, send, counter, cut_at
        size = max(1, min(_MOST_ROWS, width // _LEAST_IN_FLIGHT))
        self._batcher: Batcher[Request, Reply | None] = Batcher(self._ask_together, size=size, wait=0.005, lanes=width)
        self._counts_agree = True

    async def ask(self, request: Request) -> Reply:
        may_join = self._counts_agree and len(request.body) <= _MOST_BYTES
        reply = await self._batcher.submit(request) if may_join else None
        return reply or await self._codec.ask(request, self._send)

    async def close(self) -> None:
        await self._batcher.close()

    async def _ask_together(self, requests: list[Request]) -> list[Reply | RowError | None]:
        """None for a request that is still to be asked alone."""
        if len(requests) == 1 or not self._counts_agree:
            return [None] * len(requests)
        prompts = [request.prompt() for request in requests]
        body = await self._send(*self._codec.encode_group(prompts))
        replies, total = self._codec.decode_group(body, len(prompts))
        counts = await asyncio.to_thread(self._counter.count, prompts)
        counts = [min(count, self._cut_at or count) for count in counts]
        if sum(counts) != total:
            if self._counts_agree:
                log.info("vLLM counts tokens otherwise than the model's tokenizer.json, so it gets one text a request.")
            self._counts_agree = False
            return [None] * len(requests)
        return [
            reply if isinstance(reply, RowError) else reply._replace(prompt_tokens=count)
            for reply, count in zip(replies, counts, strict=True)
        ]
