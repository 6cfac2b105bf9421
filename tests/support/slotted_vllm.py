"""Stands in for `vllm serve`: an engine of fixed capacity that waits instead of computing.

It runs `--max-num-seqs` requests at once, each for `--seconds`. Its diary, a file of JSON lines in `--diary`, is the
witness of what it was asked. A prompt with `hold` in it waits until that folder has a file named `go`.
"""

import argparse
import asyncio
import json
import os
import sys
import time
from pathlib import Path


def install(folder):
    """Returns the command, for ROWMILL_VLLM."""
    command = Path(folder) / "vllm"
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "$@"\n')
    command.chmod(0o755)
    return command


def model_folder(folder):
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    return folder


def diaries(folder):
    """What each engine was asked, by its process id."""
    return {
        int(path.stem): [json.loads(line) for line in path.read_text().split("\n")[:-1]]
        for path in Path(folder).glob("*.jsonl")
    }


def main():
    from aiohttp import web
    from server import completion, prompt_of

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--uds")
    parser.add_argument("--diary", type=Path)
    parser.add_argument("--seconds", type=float, default=0)
    parser.add_argument("--max-num-seqs", type=int, default=1024)
    options, _ = parser.parse_known_args()
    slots = asyncio.Semaphore(options.max_num_seqs)
    diary = (options.diary / f"{os.getpid()}.jsonl").open("w", buffering=1)
    place = {"node": os.environ.get("NODE_NAME"), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}

    async def handle(request):
        if request.method == "GET":
            return web.Response()
        body = await request.json()
        async with slots:
            diary.write(json.dumps({"prompt": prompt_of(body), "at": time.time(), **place}) + "\n")
            while "hold" in prompt_of(body) and not (options.diary / "go").exists():
                await asyncio.sleep(0.05)
            await asyncio.sleep(options.seconds)
        return web.json_response(completion(body))

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, path=options.uds, print=None, access_log=None, shutdown_timeout=0.01)


if __name__ == "__main__":
    main()
