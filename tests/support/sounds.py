"""Recordings for tests."""

import io
import re
import wave
from difflib import SequenceMatcher
from pathlib import Path

import av
import numpy as np

RATE = 16_000
CLIPS = Path(__file__).parents[2] / "examples" / "transcribe" / "recordings"
SPOKEN = {
    "meeting.ogg": "nobody knows why the meeting was cancelled",
    "mountain.mp3": "the mountain was covered with snow all winter",
}


def says(transcript, *sentences):
    """Whether it has them in order, and little else. A tiny model mishears a synthetic voice now and then."""
    heard, said = " ".join(re.findall(r"\w+", transcript.lower())), " ".join(sentences)
    return SequenceMatcher(None, heard, said, autojunk=False).ratio() > 0.9


def noise(seconds, seed=0):
    return np.random.default_rng(seed).integers(-3000, 3000, int(seconds * RATE), dtype=np.int16)


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.int16)


def wav(*parts):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.concatenate(parts).tobytes())
    return buffer.getvalue()


def samples_of(content):
    """Of a file in any format."""
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(io.BytesIO(content)) as file:
        frames = [out for frame in (*file.decode(audio=0), None) for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def encoded(content, container, codec, rate=48_000, layout="stereo"):
    buffer = io.BytesIO()
    with av.open(io.BytesIO(content)) as source, av.open(buffer, "w", format=container) as target:
        track = target.add_stream(codec, rate=rate, layout=layout)
        for frame in (*source.decode(audio=0), None):
            target.mux(track.encode(frame))
    return buffer.getvalue()
