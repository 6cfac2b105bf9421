"""What needs a start of real vLLM to itself: classification, embeddings, images and tools."""

import asyncio
import re

import numpy as np
import pytest

from rowmill import Job
from rowmill.job.settings import ImageSettings, InputSettings
from rowmill.media.images import ImageResolver
from rowmill.types import Model
from support.attachments import resolve
from support.models import SENTENCES, VISION, request, texts, tokenizer_of
from support.parts import engine_of
from support.pictures import COLOUR_QUESTION, picture
from support.rows import read_rows, write_rows
from support.vllm import CHAT_MODEL, OPTIONS, url_of

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("real_vllm")]

TEXTS = ["Superb.", "A dull, lifeless film that wastes its cast.", 'Café "crème", 世界']
LONG = "The river turns the wheel, and the wheel turns the stones. " * 60
EXACT = {"enforce_eager": True, "dtype": "float32"}


def engine(name, model, **fields):
    return engine_of(Job(**{"input": "unused.csv", "model": model} | fields), Model(name, model))


async def answers(running, requests):
    return await asyncio.gather(*map(running.infer, requests), return_exceptions=True)


def test_vllm_classifies_as_transformers_pipeline_does(tmp_path, flow):
    import torch
    import transformers

    # vLLM does not load DistilBERT, so this is a real BERT under a head that is untrained but fixed.
    torch.manual_seed(0)
    names = {0: "one", 1: "two", 2: "three"}
    auto_class = transformers.AutoModelForSequenceClassification
    auto_class.from_pretrained(SENTENCES, id2label=names, initializer_range=1.0).save_pretrained(tmp_path / "model")
    tokenizer_of(SENTENCES).save_pretrained(tmp_path / "model")
    source = write_rows(tmp_path / "in.jsonl", [{"input": text} for text in [*TEXTS, LONG]])
    job = {"mode": "classify", "engine": "vllm", "engine_options": EXACT, "checks": {"max_failed_fraction": 0.5}}
    flow(Job(input=source, output=tmp_path / "out.jsonl", model=tmp_path / "model", **job))

    *rows, overlong = read_rows(tmp_path / "out.jsonl")
    pipeline = transformers.pipeline("text-classification", model=str(tmp_path / "model"), top_k=None)
    assert [row["output"] for row in rows] == [scores[0]["label"] for scores in pipeline(TEXTS)]
    for column, function in (("output_logits", "none"), ("output_probabilities", "softmax")):
        for row, scores in zip(rows, pipeline(TEXTS, function_to_apply=function), strict=True):
            expected = {score["label"]: score["score"] for score in scores}
            assert dict(zip(names.values(), row[column], strict=True)) == pytest.approx(expected, abs=1e-3)
    assert overlong["output_error"].startswith("too long:")
    assert [row["output_prompt_tokens"] for row in rows] == list(map(len, tokenizer_of(SENTENCES)(TEXTS)["input_ids"]))


def test_vllm_and_a_server_embed_as_sentence_transformers_does(posted):
    from sentence_transformers import SentenceTransformer

    requests = [request({"text": text}) for text in [*TEXTS, LONG]]

    async def run():
        async with (
            engine("vllm", SENTENCES, mode="embed", truncate=True, engine_options=EXACT) as managed,
            url_of(managed) as url,
            engine("openai", SENTENCES, mode="embed", url=url) as server,
        ):
            return await answers(managed, requests), await answers(server, requests)

    truncated, (*served, overlong) = asyncio.run(run())
    expected = SentenceTransformer(SENTENCES).encode([*TEXTS, LONG])
    np.testing.assert_allclose([answer.output.vector for answer in truncated], expected, atol=1e-4)
    np.testing.assert_allclose([answer.output.vector for answer in served], expected[:-1], atol=1e-4)
    assert [answer.prompt_tokens for answer in truncated] == [*(answer.prompt_tokens for answer in served), 256]
    assert len(posted) < len(requests)
    assert str(overlong).startswith("too long:")


def test_smolvlm_names_colours_on_vllm_and_on_a_server(tmp_path):
    fields = {"input": tmp_path / "in.csv", "image_column": "image", "sampling": {"max_tokens": 4}}
    fields["input"].write_text("image\n")
    resolver = ImageResolver(ImageSettings(), InputSettings(str(fields["input"])), tmp_path)
    processor = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    options = {"enforce_eager": True, "max_model_len": 512, "mm_processor_kwargs": processor}

    def asking(colour, kind):
        [digest], attachments = resolve(resolver, picture(colour, kind))
        parts = [{"type": "image", "digest": digest}, {"type": "text", "text": COLOUR_QUESTION}]
        return request({"messages": [{"role": "user", "content": parts}]}, attachments=attachments)

    async def run():
        async with (
            engine("vllm", VISION, engine_options=options, **fields) as managed,
            url_of(managed) as url,
            engine("openai", VISION, url=url, **fields) as server,
            engine("openai", VISION, url=url, choices=["red", "green", "blue", "blue and red"], **fields) as chooser,
        ):
            first = await answers(managed, [asking("red", "PNG"), asking("blue", "JPEG")])
            written = first + await answers(server, [asking("green", "BMP")])
            return written, await answers(chooser, [asking("blue", "JPEG")])

    written, [chosen] = asyncio.run(run())
    assert [text.strip(" .").lower() for text in texts(written)] == ["red", "blue", "green"]
    assert chosen.output.label == "blue"
    assert 0 < chosen.output.probabilities[3] < 0.1


def test_a_tool_call_is_typed_its_cached_tokens_are_counted_and_the_context_fits_the_cache(run, caplog):
    parameters = {"type": "object", "properties": {"days": {"enum": [1, 2]}}, "required": ["days"]}
    tool = {"name": "forecast", "strict": True, "parameters": parameters | {"additionalProperties": False}}
    small_cache = {"max_model_len": None, "block_size": 128, "num_gpu_blocks_override": 9}
    job = {"url": None, "model": CHAT_MODEL, "engine_options": OPTIONS | small_cache | {"tool_call_parser": "hermes"}}
    rows = [{"text": f"{LONG[:800]} The forecast for {days}, please."} for days in ("1 day", "2 days")]
    run(rows, tools=[tool], tool_choice="forecast", token_details=True, concurrency=1, **job)
    for row in run.rows:
        [call] = row["output_tool_calls"]
        assert (call["name"], call["arguments"]["days"] in (1, 2)) == ("forecast", True)
    assert sorted(row["output_cached_tokens"] > 0 for row in run.rows) == [False, True]
    assert re.search(r"rows may take at most (1024|1152) tokens", caplog.text)
