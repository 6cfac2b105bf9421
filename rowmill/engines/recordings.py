"""Has a recording transcribed segment by segment, in the same way on every engine.

Servers limit the size and the length of a file, and a model's answer has a limit too, past which the rest is lost.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from typing import cast

import numpy as np

from rowmill._util import jsontext
from rowmill.errors import RetryLater, Throttled
from rowmill.job.settings import ImageSettings
from rowmill.media.audio import is_silent, segments_of
from rowmill.media.audio_codec import to_wav
from rowmill.types import Reply, Request, Transcript

Infer = Callable[[Request], Awaitable[Reply]]

# For all recordings in flight. Each holds its file, and its decoded segments.
_MEMORY, _DECODED_BYTES = 2048 * 2**20, 8 * 2**20
_USUAL_PAUSE, _LONGEST_PAUSE = 0.5, 60
# Thai, Lao, Burmese, Khmer, Chinese and Japanese.
_WITHOUT_SPACES = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uff9f]{2}")


class Recordings:
    def __init__(self, settings: ImageSettings, segments_at_once: int) -> None:
        """The recordings in flight share `segments_at_once`, and each gets at least one."""
        self._settings = settings
        self._at_once = segments_at_once
        self._before_a_fault: dict[bytes, dict[int, Reply]] = {}
        """By body and position: the segments that a row's next attempt need not pay for again."""
        self._open = self._held = 0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def transcribe(self, request: Request, infer: Infer) -> Reply:
        """`infer` gets a request for each segment, whose body is a WAV file. Raises what it raises."""
        replies = self._before_a_fault.pop(request.body, {})
        answered_before = len(replies)

        async def ask(position: int, samples: np.ndarray) -> None:
            segment = segment_request(request, samples)
            reply = await (_with_second_try(infer, segment) if len(replies) > answered_before else infer(segment))
            # Speech models make words up for silence. It is sent all the same: a reply must mean that the engine works.
            replies[position] = reply._replace(output=Transcript("")) if is_silent(samples) else reply

        async with self._room(jsontext.loads(request.body)["bytes"] + _DECODED_BYTES):
            unanswered = (one for one in enumerate(segments_of(request, self._settings)) if one[0] not in replies)
            while some := await asyncio.to_thread(_next_few, unanswered, max(1, self._at_once // self._open)):
                outcomes = await asyncio.gather(*(ask(*one) for one in some), return_exceptions=True)
                if error := next(filter(None, outcomes), None):
                    if isinstance(error, RetryLater):
                        self._before_a_fault[request.body] = replies
                    raise error
        return joined([replies[position] for position in sorted(replies)])

    @asynccontextmanager
    async def _room(self, size: int) -> AsyncIterator[None]:
        async with self._turn:
            while self._held and self._held + size > _MEMORY:
                self._freed.clear()
                await self._freed.wait()
            self._open, self._held = self._open + 1, self._held + size
        try:
            yield
        finally:
            self._open, self._held = self._open - 1, self._held - size
            self._freed.set()


def segment_request(request: Request, samples: np.ndarray) -> Request:
    return request._replace(body=to_wav(samples), attachments=None)


def joined(replies: Sequence[Reply]) -> Reply:
    """The transcripts of segments that follow each other, as one."""
    whole = ""
    for text in filter(None, (cast(Transcript, reply.output).text.strip() for reply in replies)):
        whole += text if not whole or _WITHOUT_SPACES.match(whole[-1] + text[0]) else f" {text}"
    tokens_in, tokens_out = [reply.prompt_tokens for reply in replies], [reply.completion_tokens for reply in replies]
    return Reply(Transcript(whole), _total(tokens_in), _total(tokens_out))


async def _with_second_try(infer: Infer, segment: Request) -> Reply:
    """For a recording that is getting on. Otherwise the stray faults of its many segments would use up its attempts."""
    try:
        return await infer(segment)
    except RetryLater as error:
        pause = (error.seconds if isinstance(error, Throttled) else None) or _USUAL_PAUSE
        if pause > _LONGEST_PAUSE:
            raise
    await asyncio.sleep(pause)
    return await infer(segment)


def _next_few(segments: Iterator[tuple[int, np.ndarray]], most: int) -> list[tuple[int, np.ndarray]]:
    return list(islice(segments, most))


def _total(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
