"""Speech to text. A row is one segment of a recording: see `engines/recordings.py`."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers

from rowmill.engines.labels import OVERFLOW
from rowmill.engines.languages import refuse_unknown_language
from rowmill.engines.model_files import model_json
from rowmill.engines.recordings import joined
from rowmill.engines.transformers.checkpoint import Checkpoint
from rowmill.engines.transformers.encoders import tokens_in_one_pass
from rowmill.engines.transformers.options import Options
from rowmill.engines.transformers.runner import OnReply, Row, Runner
from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.errors import BadJob, RowError
from rowmill.job.settings import ImageSettings, RequestSettings
from rowmill.media.audio import cut_once
from rowmill.media.audio_codec import RATE, from_wav
from rowmill.types import Model, Reply, Request, Transcript

_MAX_ROWS = {"cpu": 4, "mps": 8, "cuda": 32}
# Both families read 50 frames a second.
_SAMPLES_PER_TOKEN = RATE // 50
_SHORTEST_TO_SPLIT = 4 * RATE


class Transcriber(Runner):
    def __init__(
        self, checkpoint: Checkpoint, requests: RequestSettings, options: Options, images: ImageSettings
    ) -> None:
        super().__init__(checkpoint, requests, options, images)
        self._extractor = checkpoint.read(transformers.AutoFeatureExtractor)
        if self._extractor.sampling_rate != RATE:
            raise BadJob(
                f"{checkpoint.name} takes audio at {self._extractor.sampling_rate} Hz, and mode transcribe gives "
                f"{RATE}. Choose another model."
            )

    @classmethod
    def for_model(cls, model: Model) -> type[Runner]:
        config = model_json(model, "config.json")
        if config.get("model_type") == "whisper":
            return WhisperTranscriber
        if any(name.endswith("ForCTC") for name in config.get("architectures") or ()):
            return CtcTranscriber
        raise BadJob(
            f"{model.name} is neither a Whisper nor a CTC model, which are what the transformers engine transcribes "
            "with. Choose one, such as openai/whisper-small, or set engine to vllm."
        )

    def tokens_that_fit(self) -> int:
        return tokens_in_one_pass(self.checkpoint)

    def limits(self) -> BatchLimits:
        return BatchLimits(_MAX_ROWS.get(self.checkpoint.device.type, 4), self.tokens_that_fit())

    def prepare(self, requests: list[Request]) -> Sequence[list[Row] | RowError]:
        segments = (from_wav(request.body) for request in requests)
        return [[Row(self._length(samples), samples)] for samples in segments]

    def _length(self, samples: np.ndarray) -> int:
        return _frames(samples)

    def _inputs(self, segments: list[np.ndarray]) -> dict[str, torch.Tensor]:
        return self.checkpoint.on_device(self._extractor(segments, sampling_rate=RATE, return_tensors="pt"))


class WhisperTranscriber(Transcriber):
    def __init__(
        self, checkpoint: Checkpoint, requests: RequestSettings, options: Options, images: ImageSettings
    ) -> None:
        super().__init__(checkpoint, requests, options, images)
        own = checkpoint.generation_config.to_dict()
        refuse_unknown_language(checkpoint.name, requests.language, own)
        # A model for English alone takes neither.
        self._task = {"task": "transcribe", "language": requests.language} if own.get("is_multilingual") else {}
        # Less the tokens that start a transcript.
        self._max_tokens = checkpoint.config.max_target_positions - 4

    @classmethod
    def load(cls, model: Model, options: Options, requests: RequestSettings) -> Checkpoint:
        checkpoint = Checkpoint(model, options)
        checkpoint.load(transformers.AutoModelForSpeechSeq2Seq, "transcribe")
        return checkpoint

    def tokens_that_fit(self) -> int:
        # Each decoder layer keeps keys and values for all frames.
        cache, activations = self.checkpoint.cache_bytes(), self.checkpoint.activation_bytes()
        return max(1, super().tokens_that_fit() * activations // (activations + cache))

    def run(self, rows: list[Row], on_reply: OnReply) -> Sequence[Reply | RowError]:
        return self._transcribe([row.prompt for row in rows])

    def _length(self, samples: np.ndarray) -> int:
        """Every segment is padded to the whole window."""
        return self.checkpoint.config.max_source_positions + self._max_tokens

    def _transcribe(self, segments: list[np.ndarray]) -> list[Reply | RowError]:
        tokenizer = self.checkpoint.tokenizer
        written = self.checkpoint.network.generate(
            **self._inputs(segments),
            **self._task,
            max_new_tokens=self._max_tokens,
            num_beams=1,
            return_timestamps=False,
            force_unique_generate_call=True,
        )
        special = set(tokenizer.all_special_ids)
        results: list[Reply | RowError] = []
        for samples, ids in zip(segments, written.tolist(), strict=True):
            if tokenizer.eos_token_id in ids:
                tokens = [token for token in ids[: ids.index(tokenizer.eos_token_id)] if token not in special]
                text = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
                results.append(Reply(Transcript(text), _frames(samples), len(tokens)))
            else:
                results.append(self._in_two(samples))
        return results

    def _in_two(self, samples: np.ndarray) -> Reply | RowError:
        """For a segment whose text did not end: some scripts take many tokens, and Whisper can get stuck in a loop."""
        if len(samples) < _SHORTEST_TO_SPLIT:
            return RowError(
                "cut off",
                f"the model's text for {len(samples) / RATE:.1f} s of audio does not end, as when it repeats itself. "
                "Set language, or use a larger model.",
            )
        replies = []
        for half in cut_once(samples, len(samples) // 3, len(samples) * 2 // 3):
            [result] = self._transcribe([half])
            if isinstance(result, RowError):
                return result
            replies.append(result)
        return joined(replies)


class CtcTranscriber(Transcriber):
    def __init__(
        self, checkpoint: Checkpoint, requests: RequestSettings, options: Options, images: ImageSettings
    ) -> None:
        super().__init__(checkpoint, requests, options, images)
        if requests.language:
            raise BadJob(f"language: {checkpoint.name} is a CTC model, which cannot be told one. Remove language.")

    @classmethod
    def load(cls, model: Model, options: Options, requests: RequestSettings) -> Checkpoint:
        checkpoint = Checkpoint(model, options)
        # That weight stands in for masked frames, in training only.
        unused = (f"{checkpoint.config.model_type.replace('-', '_')}.masked_spec_embed",)
        checkpoint.load(transformers.AutoModelForCTC, "transcribe", unused)
        return checkpoint

    def run(self, rows: list[Row], on_reply: OnReply) -> Sequence[Reply | RowError]:
        # One at a time: many of these models take no mask, so padding would change their text.
        return [self._transcribe(row.prompt) for row in rows]

    def _transcribe(self, samples: np.ndarray) -> Reply | RowError:
        # Its convolutions need a few frames.
        padded = np.pad(samples, (0, max(0, RATE // 10 - len(samples))))
        [logits] = self.checkpoint.network(**self._inputs([padded])).logits
        if not logits.isfinite().all():
            return RowError(*OVERFLOW)
        return Reply(Transcript(self.checkpoint.tokenizer.decode(logits.argmax(dim=-1).tolist())), _frames(samples))


def _frames(samples: np.ndarray) -> int:
    return max(1, len(samples) // _SAMPLES_PER_TOKEN)
