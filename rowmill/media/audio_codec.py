"""A recording's bytes, as samples of one channel at 16 kHz, and samples as a WAV file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from rowmill.errors import RowError
from rowmill.media.medium import AUDIO, shown

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

RATE = 16_000

# FFmpeg also reads playlists, whose entries could name files and addresses that `image_access` forbids.
_DEMUXERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,mov,matroska,asf,amr,nistsphere"
_FORMATS = "WAV, AIFF, CAF, AU, FLAC, MP3, AAC, Ogg, MP4, WebM, WMA, AMR or SPHERE"
# For the other formats, FFmpeg works the length out from the file's size.
_STATE_THEIR_LENGTH = {"aiff", "flac", "mov", "matroska"}
_SLACK_SECONDS, _SLACK_BYTES = 1.0, 1024
# A program that writes WAV to a pipe does not know the size, and gives about 2 or 4 GB.
_UNKNOWN_WAV_SIZE = 0x7F00_0000
_TAGS, _MOST_AFTER_A_WAV = (b"ID3", b"TAG", b"APETAGEX"), 64 * 1024
# Half a second at 128 kbit/s.
_MOST_SKIPPED_BYTES = 8 * 1024
_LEAST_ENERGY_OF_A_MIX = 0.01


@contextmanager
def opened(content: bytes, name: str) -> Iterator["InputContainer"]:
    """Reads only the header. A failure to decode the rest, inside the block, is a RowError too."""
    import av

    if content.startswith(b"RIFF"):
        _check_wav_size(content, name)
    try:
        container = av.open(io.BytesIO(content), "r", options={"format_whitelist": _DEMUXERS}, metadata_errors="ignore")
    except (av.FFmpegError, ValueError, OSError):
        raise _broken(name, f"is not a whole file of {_FORMATS}") from None
    with container:
        if not container.streams.audio:
            raise _broken(name, "has no sound track")
        try:
            yield container
        except (av.FFmpegError, ValueError, OSError) as error:
            raise _broken(name, f"is damaged: {getattr(error, 'strerror', None) or error}") from None


def decode(content: bytes, name: str) -> Iterator[np.ndarray]:
    """The first sound track as int16, a little at a time. Raises RowError, which may be after the last samples."""
    import av

    with opened(content, name) as container:
        seconds = end = 0.0
        frames = _frames(container)
        # A resampler takes one kind of frame, and files that were joined may have several.
        for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
            # FFmpeg's own mix takes channels for a cinema's, and so drops the third of three or the fourth of six.
            resampler = av.AudioResampler("s16", rate=RATE)
            for frame in alike:
                length = frame.samples / frame.sample_rate
                seconds += length
                end = max(seconds, (frame.time or 0) + length)
                yield from map(_mixed, resampler.resample(frame))
            yield from map(_mixed, resampler.resample(None))
        if not seconds:
            raise _broken(name, "holds no samples")
        if end + _SLACK_SECONDS < (stated := _stated_seconds(container, content)):
            raise _broken(name, f"is cut short: it has {end:.1f} of its {stated:.1f} seconds")


def to_wav(samples: np.ndarray) -> bytes:
    """Of floats: a vLLM that decodes with PyAV leaves integers unscaled, so its model would hear them far too loud."""
    from scipy.io import wavfile

    buffer = io.BytesIO()
    wavfile.write(buffer, RATE, samples / np.float32(2**15))
    return buffer.getvalue()


def from_wav(content: bytes) -> np.ndarray:
    """The floats that `to_wav` wrote."""
    from scipy.io import wavfile

    return wavfile.read(io.BytesIO(content))[1]


def _check_wav_size(content: bytes, name: str) -> None:
    """FFmpeg reads up to the end of the file or to the size in its header, and says nothing if the two differ."""
    stated = int.from_bytes(content[4:8], "little") + 8
    if not _SLACK_BYTES < stated < _UNKNOWN_WAV_SIZE:
        return
    if len(content) + _SLACK_BYTES < stated:
        raise _broken(name, f"is cut short: it has {len(content):,} of its {stated:,} bytes")
    after = content[stated : stated + _MOST_AFTER_A_WAV].lstrip(b"\0")
    if len(content) > stated + _MOST_AFTER_A_WAV and after and not after.startswith(_TAGS):
        raise _broken(name, f"has {len(content):,} bytes, but its header counts only {stated:,}")


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    """Passes over a little that is not sound in an MP3, such as padding, or the tags between files that were joined."""
    import av

    may_skip = _MOST_SKIPPED_BYTES if container.format.name == "mp3" else 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (may_skip := may_skip - packet.size) <= 0:
                raise


def _mixed(frame: "AudioFrame") -> np.ndarray:
    """The mean of its channels, or the loudest where they cancel out, as with a microphone wired the wrong way."""
    interleaved = frame.to_ndarray()[0]
    if frame.layout.nb_channels == 1:
        return interleaved
    channels = interleaved.reshape(-1, frame.layout.nb_channels).T.astype(np.float32, order="C")
    mix, energies = channels.mean(axis=0), (channels**2).sum(axis=1)
    if mix @ mix < _LEAST_ENERGY_OF_A_MIX * energies.mean():
        mix = channels[energies.argmax()]
    return mix.round().astype(np.int16)


def _stated_seconds(container: "InputContainer", content: bytes) -> float:
    """0 where the file does not say."""
    kind, track = container.format.name.partition(",")[0], container.streams.audio[0]
    if kind not in _STATE_THEIR_LENGTH and not (kind == "mp3" and _has_frame_count(content)):
        return 0
    if track.duration and track.time_base:
        return float(track.duration * track.time_base)
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0


def _has_frame_count(mp3: bytes) -> bool:
    """It is in the first frame, after any ID3 tag, whose size has seven bits to the byte."""
    tag = sum(byte << 7 * at for at, byte in enumerate(reversed(mp3[6:10]))) if mp3.startswith(b"ID3") else 0
    return any(mark in mp3[tag : tag + 64] for mark in (b"Xing", b"Info", b"VBRI"))


def _broken(name: str, fault: str) -> RowError:
    return AUDIO.error("broken", f"{shown(name)} {fault}. Replace it, or leave its row out.")
