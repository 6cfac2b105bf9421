"""vLLM's own ways through a file: `LLM.generate()`, `LLM.embed()` and `vllm run-batch`. Runs in vLLM's environment.

Once the engine is ready this listens on a Unix socket. Each connection brings one round's work as a line of JSON, and
is answered with the seconds that the work took.
"""

import asyncio
import importlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def rounds(path: str) -> Iterator[tuple[dict[str, Any], Callable[[float], None]]]:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{path}.new")
        listener.listen()
        os.rename(f"{path}.new", path)
        while True:
            with listener.accept()[0] as connection, connection.makefile("r") as lines:
                work = json.loads(lines.readline())
                yield work, lambda seconds, to=connection: to.sendall(b"%f\n" % seconds)
            if work["last"]:
                return


def generate(settings: dict[str, Any], path: str) -> None:
    from vllm import LLM, SamplingParams

    llm = LLM(settings["model"], **settings["options"])
    for work, reply in rounds(path):
        if not llm.reset_prefix_cache():
            sys.exit("vLLM kept its prefix cache.")
        bodies = [json.loads(line)["body"] for line in Path(work["input"]).read_text().splitlines()]
        prompts = [{"prompt_token_ids": body.pop("prompt")} for body in bodies]
        sampling = [SamplingParams(**body) for body in bodies]
        results, began = [], time.monotonic()
        for start in range(0, len(prompts), work["chunk"]):
            chunk = slice(start, start + work["chunk"])
            results += llm.generate(prompts[chunk], sampling[chunk], use_tqdm=False)
        seconds = time.monotonic() - began
        with open(work["output"], "w") as file:
            for result in results:
                answer = result.outputs[0]
                usage = {"prompt_tokens": len(result.prompt_token_ids), "completion_tokens": len(answer.token_ids)}
                print(json.dumps({"choices": [{"text": answer.text}], "usage": usage}), file=file)
        reply(seconds)


def embed(settings: dict[str, Any], path: str) -> None:
    import numpy as np
    from vllm import LLM

    llm = LLM(settings["model"], **settings["options"])
    cut = {"truncate_prompt_tokens": llm.model_config.max_model_len}
    for work, reply in rounds(path):
        if not llm.reset_prefix_cache():
            sys.exit("vLLM kept its prefix cache.")
        texts = [json.loads(line)["text"] for line in Path(work["input"]).read_text().splitlines()]
        began = time.monotonic()
        results = llm.embed(texts, use_tqdm=False, tokenization_kwargs=cut)
        seconds = time.monotonic() - began
        vectors = [result.outputs.embedding for result in results]
        np.savez(work["output"], vectors=vectors, tokens=[len(result.prompt_token_ids) for result in results])
        reply(seconds)


def run_batch(settings: dict[str, Any], path: str) -> None:
    """The real command, with a clock and a loop around the function that it calls once its engine is up."""
    from vllm.entrypoints.cli.main import main

    module: Any = importlib.import_module("vllm.entrypoints.launchers.run_batch")
    run_file, build_handlers = module.run_batch, module.build_endpoint_registry

    async def run_rounds(engine: Any, args: Any) -> None:
        # `vllm serve` builds these before it is ready, so they count as start-up here too.
        handlers = await build_handlers(engine_client=engine, args=args)
        module.build_endpoint_registry = lambda **_: asyncio.sleep(0, handlers)
        for work, reply in rounds(path):
            if await engine.reset_prefix_cache() is False:
                sys.exit("vLLM kept its prefix cache.")
            args.input_file, args.output_file, began = work["input"], work["output"], time.monotonic()
            await run_file(engine, args)
            reply(time.monotonic() - began)

    module.run_batch = run_rounds
    sys.argv = ["vllm", "run-batch", "-i", os.devnull, "-o", os.devnull, "--model", settings["model"]]
    sys.argv += settings["flags"]
    main()


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    {"generate": generate, "embed": embed, "run-batch": run_batch}[given["kind"]](given, sys.argv[2])
