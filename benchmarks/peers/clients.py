"""The peers of overhead.py, each run by its own environment's Python: clients.py NAME INPUT FOLDER URL CONCURRENCY.

All get uvloop and the same concurrency. Those that checkpoint do so, in pieces large enough to cost them little.
"""

import asyncio
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import uvloop

MODEL = "instant"
SAMPLING = {"max_tokens": 16, "temperature": 0}
CHECKPOINT_ROWS = 5000


def body(text: str) -> dict[str, Any]:
    return {"model": MODEL, "messages": [{"role": "user", "content": f"Review: {text}"}], **SAMPLING}


def bare(source: str, folder: str, url: str, concurrency: int) -> None:
    import aiohttp
    import orjson

    async def lane(session: aiohttp.ClientSession, lines: Any) -> None:
        for line in lines:
            row = orjson.loads(line)
            async with session.post(f"{url}/chat/completions", data=orjson.dumps(body(row["text"]))) as reply:
                if orjson.loads(await reply.read())["choices"][0]["message"]["content"] != row["id"]:
                    sys.exit(f"{row['id']} got another row's answer.")

    async def ask_all() -> None:
        connector, headers = aiohttp.TCPConnector(limit=0), {"content-type": "application/json"}
        async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
            with open(source, "rb") as lines:
                await asyncio.gather(*(lane(session, lines) for _ in range(concurrency)))

    asyncio.run(ask_all())


def saturate(source: str, folder: str, url: str, concurrency: int) -> None:
    from saturate import Fixed, pump

    with open(source) as lines:
        pump(
            map(json.loads, lines),
            to_request=lambda row: body(row["text"]),
            parse=lambda row, reply: {"text": row["text"], "output": reply["choices"][0]["message"]["content"]},
            endpoint=url,
            output=f"{folder}/out",
            window=Fixed(concurrency),
            flush_every=CHECKPOINT_ROWS,
            id_key="id",
            signal_source="none",
        )


def datatrove(source: str, folder: str, url: str, concurrency: int) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.inference.run_inference import InferenceConfig, InferenceRunner
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    async def rollout(document: Any, generate: Any) -> str:
        return (await generate(body(document.text))).text

    config = InferenceConfig(
        "endpoint", MODEL, endpoint_url=url.removesuffix("/v1"), max_concurrent_generations=concurrency
    )
    writer = JsonlWriter(f"{folder}/out", "${rank}_${chunk_index}.jsonl", compression=None)
    steps = [
        JsonlReader(str(Path(source).parent), glob_pattern=Path(source).name, add_file_path=False),
        InferenceRunner(
            rollout, config, writer, checkpoints_local_dir=f"{folder}/checkpoints", records_per_chunk=CHECKPOINT_ROWS
        ),
    ]
    LocalPipelineExecutor(steps, tasks=1, logging_dir=f"{folder}/logs").run()


def curator(source: str, folder: str, url: str, concurrency: int) -> None:
    litellm = Path(str(getattr(find_spec("litellm"), "origin", None))).parent
    os.environ.update(
        TELEMETRY_ENABLED="false",
        CURATOR_VIEWER="0",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        TIKTOKEN_CACHE_DIR=str(litellm / "litellm_core_utils" / "tokenizers"),
        HF_HUB_OFFLINE="1",
        HF_DATASETS_CACHE=f"{folder}/datasets",
        CURATOR_CACHE_DIR=f"{folder}/cache",
        CURATOR_DISABLE_RICH_DISPLAY="1",
    )
    from bespokelabs.curator import LLM
    from datasets import Dataset

    class Reviewer(LLM):
        def prompt(self, input: dict[str, Any]) -> str:
            return f"Review: {input['text']}"

        def parse(self, input: dict[str, Any], response: str) -> dict[str, Any]:
            return {**input, "output": response}

    backend = {
        "base_url": url,
        "api_key": "none",
        "max_concurrent_requests": concurrency,
        "max_requests_per_minute": 10**9,
        "max_tokens_per_minute": 10**13,
    }
    reviewer = Reviewer(MODEL, backend="openai", backend_params=backend, generation_params=dict(SAMPLING))
    reviewer(Dataset.from_json(source)).dataset.to_parquet(f"{folder}/out/part-0.parquet")


if __name__ == "__main__":
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    name, *places, width = sys.argv[1:]
    {"bare": bare, "saturate": saturate, "datatrove": datatrove, "curator": curator}[name](*places, int(width))
