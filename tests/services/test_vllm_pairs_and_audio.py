"""Rerank and transcribe on real vLLM, as Rowmill starts it and as a server."""

import asyncio
import subprocess

import av
import pytest

import rowmill
from rowmill import Job
from rowmill.job.settings import ImageSettings, InputSettings
from rowmill.media.audio import AudioResolver
from rowmill.types import Model
from support.attachments import resolve
from support.models import SCORER, SPEECH, request
from support.parts import engine_of
from support.sounds import CLIPS, SPOKEN, samples_of, says, silence, wav
from support.vllm import url_of

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("real_vllm")]

EXACT = {"enforce_eager": True, "dtype": "float32"}
LONG = "The river turns the wheel, and the wheel turns the stones. " * 60


def engine(name, model, **fields):
    return engine_of(Job(input="unused.csv", model=model, **fields), Model(name, model, chat=False))


def test_vllm_and_a_server_score_as_cross_encoder_does(posted):
    from sentence_transformers import CrossEncoder

    pairs = [("What turns the wheel?", LONG[:58]), ('Café "crème"', "世界"), ("What turns?", LONG), (LONG, LONG[9:])]
    requests = [request({"query": query, "text": text}) for query, text in pairs]
    fields = {"mode": "rerank", "query": "unused"}

    async def run():
        async with (
            engine("vllm", SCORER, truncate=True, engine_options=EXACT, **fields) as managed,
            url_of(managed) as url,
            engine("openai", SCORER, url=url, **fields) as server,
        ):
            return [
                await asyncio.gather(*map(one.infer, requests), return_exceptions=True) for one in (managed, server)
            ]

    truncated, (*served, overlong, _) = asyncio.run(run())
    expected = CrossEncoder(SCORER).predict(pairs)
    assert [reply.output.value for reply in truncated] == pytest.approx(expected, abs=1e-3)
    assert [reply.output.value for reply in served] == pytest.approx(expected[:2], abs=1e-3)
    assert [reply.prompt_tokens for reply in truncated] == [*(reply.prompt_tokens for reply in served), 512, 512]
    assert "/score" in posted
    assert len(posted) < len(requests)
    assert str(overlong).startswith("too long:")


def test_vllm_a_server_and_transformers_transcribe_what_espeak_says(tmp_path, monkeypatch):
    # As where vLLM shares Rowmill's environment, and so decodes with the PyAV of the audio extra.
    (tmp_path / "decoder").mkdir()
    (tmp_path / "decoder" / "av").symlink_to(av.__path__[0])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "decoder"))

    def spoken(text):
        return samples_of(subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "130", "--stdout", text]))

    first, last = "this is the best book that i have ever read", "our teacher asked a very difficult question"
    rows = [{"audio": wav(spoken(first), silence(28), spoken(last))}, {"audio": (CLIPS / "meeting.ogg").read_bytes()}]
    fields = {"mode": "transcribe", "audio_column": "audio"}

    def transcripts(**more):
        result = rowmill.run(input=rows, model=SPEECH, store=tmp_path / "store", progress=False, **fields | more)
        return [row["output"] for row in result.to_list()]

    resolver = AudioResolver(ImageSettings(), InputSettings("unused.csv"), tmp_path)
    [digest], attachments = resolve(resolver, rows[0]["audio"])

    async def run():
        async with engine("vllm", SPEECH, engine_options=EXACT, **fields) as managed, url_of(managed) as url:
            reply = await managed.infer(request({"audio": digest, "bytes": 1}, attachments=attachments))
            return reply.output.text, await asyncio.to_thread(transcripts, url=url, language="en")

    managed, served = asyncio.run(run())
    assert says(managed, first, last), managed
    for long, short in (served, transcripts(engine="transformers")):
        assert says(long, first, last) and says(short, SPOKEN["meeting.ogg"]), (long, short)
