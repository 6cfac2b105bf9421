"""Drives an engine directly, and builds the small models that its tests need."""

import asyncio
import functools
import json

import orjson

from rowmill.engines.transformers import TransformersEngine
from rowmill.errors import RowError
from rowmill.job import Job
from rowmill.types import Model, Request

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = "distilbert/distilgpt2"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = "sentence-transformers/all-MiniLM-L6-v2"
SCORER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def engine_for(model, **fields):
    job = Job(**{"input": "unused.csv", "model": str(model)} | fields)
    return TransformersEngine(job, Model(engine="transformers", name=str(model)))


def request(body, **fields):
    return Request(b"key", orjson.dumps(body), **fields)


def user(text):
    return {"messages": [{"role": "user", "content": text}]}


def ask(model, bodies, **fields):
    """An answer or a RowError for each body or request, all asked at once."""

    async def run():
        async with engine_for(model, **fields) as engine:
            requests = [body if isinstance(body, Request) else request(body) for body in bodies]
            return await asyncio.gather(*map(engine.infer, requests), return_exceptions=True)

    results = asyncio.run(run())
    for result in results:
        if isinstance(result, Exception) and not isinstance(result, RowError):
            raise result
    return results


def texts(answers):
    return [text for answer in answers for text in json.loads(answer.payload)]


@functools.cache
def tokenizer_of(name):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name)


def save_untrained(folder, family, auto_class="AutoModelForCausalLM", tokenizer=CHAT, **settings):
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
