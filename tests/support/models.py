"""Drives an engine directly, and builds the small models that its tests need."""

import asyncio
import functools
import json

import orjson

from rowmill.engines.transformers.engine import TransformersEngine
from rowmill.errors import RowError
from rowmill.job import Job
from rowmill.job.split import engine_settings
from rowmill.types import Model, Request

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = "distilbert/distilgpt2"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = "sentence-transformers/all-MiniLM-L6-v2"
SCORER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SPEECH = "openai/whisper-tiny"
IMAGE_LABELS = "google/vit-base-patch16-224"
IMAGE_VECTORS = "facebook/dinov2-small"
SMALL_TOKENIZER = "the first 2,048 tokens of CHAT"


def settings_for(model, keep_warm=False, **fields):
    """The engine's settings and its model, from a job's fields. `model` is a name, a folder or a Model."""
    model = model if isinstance(model, Model) else Model(engine="transformers", name=str(model))
    job = Job(**{"input": "unused.csv", "model": model.name} | fields)
    return engine_settings(job, keep_warm=keep_warm), model


def engine_for(model, **fields):
    return TransformersEngine(*settings_for(model, **fields))


def request(body, **fields):
    return Request(b"key", orjson.dumps(body), **fields)


def user(text):
    return {"messages": [{"role": "user", "content": text}]}


def ask(model, bodies, **fields):
    """A Reply or a RowError for each body or request, all asked at once."""

    async def run():
        async with engine_for(model, **fields) as engine:
            requests = [body if isinstance(body, Request) else request(body) for body in bodies]
            return await asyncio.gather(*map(engine.infer, requests), return_exceptions=True)

    results = asyncio.run(run())
    for result in results:
        if isinstance(result, Exception) and not isinstance(result, RowError):
            raise result
    return results


def texts(replies):
    return [sample.text for reply in replies for sample in reply.output]


@functools.cache
def tokenizer_of(name):
    import transformers

    if name != SMALL_TOKENIZER:
        return transformers.AutoTokenizer.from_pretrained(name)
    # A whole vocabulary takes longer to load than a tiny model takes to answer.
    whole = tokenizer_of(CHAT)
    bpe = json.loads(whole.backend_tokenizer.to_str())["model"]
    vocabulary = {token: number for token, number in bpe["vocab"].items() if number < 2048}
    merges = [(left, right) for left, right in bpe["merges"] if {left, right, left + right} <= vocabulary.keys()]
    special = {"eos_token": whole.eos_token, "pad_token": whole.pad_token, "chat_template": whole.chat_template}
    return transformers.GPT2Tokenizer(vocabulary, merges, **special)


def save_untrained(folder, family, auto_class="AutoModelForCausalLM", tokenizer=SMALL_TOKENIZER, **settings):
    """A tiny model of a real architecture. Its large random weights make each token depend on all before it."""
    import torch
    import transformers

    torch.manual_seed(0)
    tokens = tokenizer_of(tokenizer)
    special = {"eos_token_id": tokens.eos_token_id, "pad_token_id": tokens.pad_token_id, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokens), **special | settings)
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    tokens.save_pretrained(folder)
    return folder


SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,
}
