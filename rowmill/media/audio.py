"""A row's recording, in segments that a speech model takes whole."""

from collections.abc import Iterable, Iterator

import numpy as np

from rowmill._util import jsontext
from rowmill.job.settings import ImageSettings
from rowmill.media.audio_codec import RATE, decode, opened
from rowmill.media.medium import AUDIO
from rowmill.media.resolver import Resolver, read_again
from rowmill.types import Request

# In samples. The longest is Whisper's window. A short segment gives a model too little to tell the language by.
_LONGEST, _SHORTEST, _SHORTEST_LAST = 30 * RATE, 15 * RATE, 10 * RATE
_PAUSE = RATE * 2 // 5
_SILENT_PEAK = 8


class AudioResolver(Resolver):
    medium = AUDIO

    def _check(self, content: bytes, name: str) -> None:
        with opened(content, name):
            pass


def segments_of(request: Request, settings: ImageSettings) -> Iterator[np.ndarray]:
    """Each step blocks, and may raise RowError or EngineDown. A request that names no audio is a second of silence."""
    if digest := jsontext.loads(request.body)["audio"]:
        yield from cut_at_pauses(decode(*read_again(digest, request.attachments, settings, AUDIO)))
    else:
        yield np.zeros(RATE, np.int16)


def cut_at_pauses(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Every sample is in one segment, and only about one segment is in memory."""
    waiting: list[np.ndarray] = []
    length = 0
    for frame in frames:
        waiting.append(frame)
        length += len(frame)
        while length >= _LONGEST + _SHORTEST_LAST:
            segment, rest = cut_once(np.concatenate(waiting), _SHORTEST, _LONGEST)
            yield segment
            waiting, length = [rest], len(rest)
    if length > _LONGEST:
        yield from cut_once(np.concatenate(waiting), _SHORTEST, length - _SHORTEST_LAST)
    elif length:
        yield np.concatenate(waiting)


def cut_once(samples: np.ndarray, earliest: int, latest: int) -> tuple[np.ndarray, np.ndarray]:
    """In the middle of the quietest moment between two positions; of equally quiet ones, the last."""
    energy = np.cumsum(samples[earliest:latest].astype(np.float64) ** 2)
    of_pauses = energy[_PAUSE:] - energy[:-_PAUSE]
    at = latest - int(of_pauses[::-1].argmin()) - _PAUSE // 2
    return samples[:at], samples[at:]


def is_silent(samples: np.ndarray) -> bool:
    """As on a muted track: far below the noise of any microphone."""
    return bool(samples.min() >= -_SILENT_PEAK and samples.max() <= _SILENT_PEAK)
