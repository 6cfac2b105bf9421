"""A stand-in for the `vllm` command, for faults. Like the real one it has a second process, the engine core.

Prompts steer it: POISON kills it, HANG freezes it, ONCE kills it the first time only, and SLOW is written
token by token for 3 s. Like the real one it counts tokens, and lowers max_tokens to what --max-model-len leaves.

FAKE_VLLM_DELAY slows each answer. With FAKE_VLLM_BACKLOG, its socket has that backlog and it accepts nothing for a
second after its first request. FAKE_VLLM_REFUSES lists the backends that take no schema. FAKE_VLLM_DOWNLOADS names a
file that it fills for 3 s before it listens. With FAKE_VLLM_SMALL, it starts only with its own batch size.
FAKE_VLLM_FITS is the context that its KV cache holds, for a --max-model-len of -1.

An embedding is the text's characters and words, and a word is a token. It refuses a request with a text that is BAD.
"""

import asyncio
import base64
import json
import math
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil
from aiohttp import web

from support.server import completion, error, prompt_of, saying


class FakeVllm:
    """Give a run `env`. The journal that the command keeps is the test's witness."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._journal = folder / "journal.jsonl"
        self._journal.touch()
        command = folder / "vllm"
        command.write_text(
            f"#!{sys.executable}\nimport sys\nsys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
            f"from support.fake_vllm import serve\nserve({str(self._journal)!r})\n"
        )
        command.chmod(0o755)
        self.env = {"ROWMILL_VLLM": str(command)}

    def _entries(self, name):
        lines = self._journal.read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if name in entry]

    @property
    def starts(self):
        """The `argv`, `env` and `pids` of each start."""
        return self._entries("argv")

    @property
    def bodies(self):
        """Without the one token with which Rowmill tries a schema before it sends rows."""
        return [entry["body"] for entry in self._entries("body") if entry["body"].get("prompt") != "JSON:"]

    @property
    def prompts(self):
        return [prompt_of(body) for body in self.bodies]

    def flags(self, name):
        """The flag's value at each start."""
        return [flag(start["argv"], name) for start in self.starts]

    def living(self):
        return [pid for start in self.starts for pid in start["pids"] if is_alive(pid)]


def flag(argv, name):
    return argv[argv.index(name) + 1] if name in argv else None


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def embedded(texts):
    if any("BAD" in text for text in texts):
        return error(400, "a text is bad")
    vectors = [[math.nan if "NAN" in text else len(text), len(text.split())] for text in texts]
    data = [
        {"index": index, "embedding": base64.b64encode(struct.pack("<2f", *vector)).decode()}
        for index, vector in enumerate(vectors)
    ]
    return web.json_response({"data": data[::-1], "usage": {"prompt_tokens": sum(words for _, words in vectors)}})


def serve(journal):
    def note(**entry):
        with open(journal, "a") as file:
            file.write(json.dumps(entry) + "\n")

    core = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 3600"])
    note(argv=sys.argv[1:], env=dict(os.environ), pids=[os.getpid(), core.pid])
    if flag(sys.argv, "--quantization") == "unknown":
        print("(EngineCore pid=7) ERROR [core.py:1] ValueError: No available memory for the cache blocks.")
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
    if os.environ.get("FAKE_VLLM_SMALL") and {"--performance-mode", "--max-num-batched-tokens"} & set(sys.argv):
        sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
    if download := os.environ.get("FAKE_VLLM_DOWNLOADS"):
        Path(download).parent.mkdir(parents=True, exist_ok=True)
        with open(download, "wb", buffering=0) as file:
            for _ in range(30):
                file.write(b"weights")
                time.sleep(0.1)
    frozen, stalled = asyncio.Event(), asyncio.Event()
    backlog = os.environ.get("FAKE_VLLM_BACKLOG")
    context = int(flag(sys.argv, "--max-model-len") or -1)
    if flag(sys.argv, "--max-model-len") == "-1" and (fits := os.environ.get("FAKE_VLLM_FITS")):
        context = int(fits)
        print(f"INFO Auto-fit max_model_len: reduced from 8192 to {fits} to fit in available KV cache memory")
    context = 8192 if context == -1 else context
    backend = json.loads(flag(sys.argv, "--structured-outputs-config") or "{}").get("backend", "auto")
    tokens = 0

    async def handle(request):
        nonlocal tokens
        if request.path == "/metrics":
            return web.Response(text=f'vllm:generation_tokens_total{{engine="0",model_name="a b"}} {tokens}.0\n')
        if request.path == "/v1/models":
            return web.json_response({"data": [{"max_model_len": context}]})
        if request.path == "/health":
            return web.Response()
        body = await request.json()
        note(body=body)
        if backlog and not stalled.is_set():
            stalled.set()
            time.sleep(1)
        if "response_format" in body:
            if backend in os.environ.get("FAKE_VLLM_REFUSES", ""):
                return error(400, f"Grammar error in {backend}")
            return saying("{}")
        prompt, marker = str(body.get("input") or prompt_of(body)), Path(f"{journal}.once")
        if "POISON" in prompt or ("ONCE" in prompt and not marker.exists()):
            marker.touch()
            print("RuntimeError: CUDA error: an illegal memory access was encountered", flush=True)
            os._exit(1)
        if "HANG" in prompt and not marker.exists():
            marker.touch()
            frozen.set()
        await asyncio.sleep(3600 if frozen.is_set() else float(os.environ.get("FAKE_VLLM_DELAY", 0.01)))
        for _ in range(30 if "SLOW" in prompt else 0):
            await asyncio.sleep(0.1)
            tokens += 1
        if request.path == "/v1/embeddings":
            return embedded(body["input"] if isinstance(body["input"], list) else [body["input"]])
        room = context - len(prompt.split(" "))
        return web.json_response(completion(body | {"max_tokens": min(body.get("max_tokens", room), room)}))

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, path=flag(sys.argv, "--uds"), print=None, shutdown_timeout=0.1, backlog=int(backlog or 2048))
