"""A stand-in for the `vllm` command, for faults. Like the real one it has a second process, the engine core.

Prompts steer it: POISON kills it, HANG freezes it, ONCE kills it the first time only.
FAKE_VLLM_DELAY slows each answer.
"""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
from aiohttp import web

from support.server import completion, prompt_of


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
        return [entry["body"] for entry in self._entries("body")]

    @property
    def prompts(self):
        return [prompt_of(body) for body in self.bodies]

    def living(self):
        return [pid for start in self.starts for pid in start["pids"] if is_alive(pid)]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def serve(journal):
    def note(**entry):
        with open(journal, "a") as file:
            file.write(json.dumps(entry) + "\n")

    core = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 3600"])
    note(argv=sys.argv[1:], env=dict(os.environ), pids=[os.getpid(), core.pid])
    if "--quantization" in sys.argv:
        print("(EngineCore pid=7) ERROR [core.py:1] ValueError: No available memory for the cache blocks.")
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
    frozen = asyncio.Event()

    async def handle(request):
        if request.path == "/health":
            return web.Response()
        body = await request.json()
        note(body=body)
        prompt, marker = str(prompt_of(body)), Path(f"{journal}.once")
        if "POISON" in prompt or ("ONCE" in prompt and not marker.exists()):
            marker.touch()
            print("RuntimeError: CUDA error: an illegal memory access was encountered", flush=True)
            os._exit(1)
        if "HANG" in prompt and not marker.exists():
            marker.touch()
            frozen.set()
        await asyncio.sleep(3600 if frozen.is_set() else float(os.environ.get("FAKE_VLLM_DELAY", 0.01)))
        return web.json_response(completion(body))

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, path=sys.argv[sys.argv.index("--uds") + 1], print=None, shutdown_timeout=0.1, backlog=2048)
