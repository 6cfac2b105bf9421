"""Mode transcribe on transformers. espeak-ng spoke the clips."""

import json

import pytest

import rowmill
from rowmill import BadJob, Job
from rowmill.pipeline.tuning import tune_job
from support.models import SMALL, SPEECH
from support.sounds import CLIPS, SPOKEN, noise, samples_of, says, silence, wav

FIELDS = {"mode": "transcribe", "audio_column": "audio", "engine": "transformers"}
MEETING, MOUNTAIN = (samples_of((CLIPS / name).read_bytes()) for name in SPOKEN)


@pytest.fixture
def transcribe(tmp_path):
    def go(model, *recordings, **fields):
        fields = FIELDS | {"store": tmp_path / "store", "checks": {"max_failed_fraction": 1}} | fields
        return rowmill.run(
            input=[{"audio": one} for one in recordings], model=model, progress=False, **fields
        ).to_list()

    return go


@pytest.fixture(scope="module")
def ctc_model(tmp_path_factory):
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("ctc")
    (folder / "vocab.json").write_text(json.dumps({token: at for at, token in enumerate(["<pad>", "|", *"ABCDEF"])}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    torch.manual_seed(0)
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=8, conv_dim=[8] * 7, **SMALL)).save_pretrained(
        folder
    )
    return folder


def test_whisper_transcribes_the_example(tmp_path):
    result = rowmill.run(CLIPS.parent / "job.yaml", output=tmp_path / "out.csv", engine="transformers", progress=False)
    heard = {row["path"]: row["transcript"] for row in result.to_list()}
    assert all(says(heard[name], sentence) for name, sentence in SPOKEN.items()), heard


def test_a_recording_longer_than_the_window_keeps_its_tail(transcribe):
    [row] = transcribe(SPEECH, wav(MEETING, silence(8), MOUNTAIN, silence(18), MEETING))
    assert says(row["output"], *SPOKEN.values(), SPOKEN["meeting.ogg"]), row


def test_a_segment_whose_text_reaches_the_models_limit_is_asked_in_halves(transcribe, monkeypatch):
    import transformers

    generate, limits = transformers.WhisperForConditionalGeneration.generate, iter([3, 99, 99, 3])
    monkeypatch.setattr(
        transformers.WhisperForConditionalGeneration,
        "generate",
        lambda self, **inputs: generate(self, **inputs | {"max_new_tokens": next(limits)}),
    )
    [row] = transcribe(SPEECH, wav(MEETING, silence(1), MOUNTAIN), language="en", keep_warm=True)
    assert says(row["output"], *SPOKEN.values()), row
    [row] = transcribe(SPEECH, wav(MEETING), language="en", keep_warm=True)
    assert row["output_error"].startswith("cut off:")
    with pytest.raises(BadJob, match=r"does not know xx.*one of: af, am"):
        transcribe(SPEECH, wav(MEETING), language="xx")


def test_a_ctc_model_writes_what_transformers_pipeline_does(transcribe, ctc_model):
    import transformers

    recordings = [noise(1), noise(0.3, 1)]
    *rows, tiny = transcribe(ctc_model, *map(wav, recordings), wav(noise(0.001)))
    pipeline = transformers.pipeline("automatic-speech-recognition", model=str(ctc_model))
    assert [row["output"] for row in rows] == [pipeline(one.astype("float32") / 2**15)["text"] for one in recordings]
    assert rows[0]["output"] and tiny["output_error"] is None


def test_tune_times_segments(ctc_model, tmp_path):
    job = Job(input=[{"audio": wav(noise(1))}], model=ctc_model, output=tmp_path / "out.csv", **FIELDS)
    report = tune_job(job, max_batch_size=2, seconds=0)
    assert (report["longest_row_tokens"], [timing["batch_size"] for timing in report["timings"]]) == (50, [1, 2, None])


def test_what_a_model_cannot_do_is_refused(transcribe, ctc_model, encoder):
    with pytest.raises(BadJob, match="neither a Whisper nor a CTC model"):
        transcribe(encoder, wav(MEETING))
    with pytest.raises(BadJob, match="cannot be told one"):
        transcribe(ctc_model, wav(MEETING), language="en")
    with pytest.raises(BadJob, match="max_model_len is for text"):
        transcribe(ctc_model, wav(MEETING), engine_options={"max_model_len": 9})
