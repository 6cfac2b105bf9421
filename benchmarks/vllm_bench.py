"""What the benchmarks on real vLLM share: their arguments, the engines' lifetimes and the comparison of answers."""

import argparse
import http.client
import json
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import harness

from rowmill._util.child import Child, private_folder
from rowmill.engines.vllm.launch import as_flags
from rowmill.engines.vllm.server import find_vllm
from support import vllm as cpu

METHOD = """
Steady state runs from the engine being ready until the last answer is in hand: returned or written by the peer, stored
by Rowmill. Start-up and end is the rest of the process. For Rowmill that includes reading, checking, planning,
merging, publishing and, without --no-prefect or PREFECT_API_URL, its embedded Prefect server on a migrated database.

Each round starts its own engine. With --keep-engines each contender's engine starts once instead, and its prefix cache
is emptied before each round. Rowmill is still a new process with a new store, and its vllm engine is handed the socket
of the kept `vllm serve`. The one start is then added to each round's start-up, and no shutdown is counted. Both
engines stay in memory, so on a GPU each gets 0.4 of it unless --engine-options says otherwise.
"""

# Stands in for `vllm serve MODEL --uds SOCKET ...`.
_HAND_OVER = '#!/bin/sh\nwhile [ "$1" != --uds ]; do shift; done\nln -s "$KEPT_SOCKET" "$2"\nexec sleep 1000000\n'


def arguments(description: str | None, width: int, model: str = cpu.CHAT_MODEL) -> argparse.ArgumentParser:
    parser = harness.arguments(f"{description}{METHOD}")
    parser.add_argument("--model", default=model, help="default: %(default)s")
    parser.add_argument("--vllm", help="the vllm command; default: Rowmill's, or that of scripts/install-service")
    parser.add_argument("--width", type=harness.positive, default=width, help="max_num_seqs; default: %(default)s")
    parser.add_argument("--engine-options", type=json.loads, default={}, metavar="JSON", help="for every contender")
    parser.add_argument("--keep-engines", action="store_true", help="start each contender's engine only once")
    harness.add_no_prefect(parser)
    return parser


class Engines(ExitStack):
    """The same vLLM with the same options, for Rowmill and for a peer."""

    def __init__(self, arguments: argparse.Namespace, **options: Any) -> None:
        super().__init__()
        self._model, self._keep, on_cpu = arguments.model, arguments.keep_engines, not harness.gpus()
        self._prefect = arguments.prefect
        named = arguments.vllm or find_vllm() or (cpu.EXECUTABLE if on_cpu else "vllm")
        if not (command := shutil.which(named)):
            sys.exit(f"There is no {named}. Give --vllm, or without a GPU run: scripts/install-service vllm")
        self._command = Path(command).absolute()
        self._python = self._command.resolve().with_name("python")
        self._env = {**(cpu.ENV if on_cpu else {}), **os.environ, "ROWMILL_VLLM": str(self._command)}
        self._env["PATH"] = os.pathsep.join([str(self._command.parent), os.environ["PATH"]])
        self.options = {
            **(cpu.OPTIONS if on_cpu else {"gpu_memory_utilization": 0.4} if self._keep else {}),
            # vLLM's defaults for these differ between `serve`, `run-batch` and LLM.
            "max_num_seqs": arguments.width,
            "max_num_batched_tokens": 2048 if on_cpu else 8192,
            "disable_log_stats": True,
            "generation_config": "vllm",
            "enable_prefix_caching": True,
            **options,
            **arguments.engine_options,
        }
        self._kept: dict[str, _Process] = {}

    def print_setting(self) -> None:
        harness.print_setting(harness.versions("vllm", "torch", python=self._python), prefect=self._prefect)

    def describe(self) -> str:
        lifetime = "Each engine started once" if self._keep else "Each round started its own engine"
        return f"{self._model} with `{' '.join(as_flags(self.options))}`. {lifetime}."

    def rowmill(self, folder: Path, job: Mapping[str, Any]) -> tuple[float, float]:
        """Returns the seconds of the steady state and of the whole."""
        env, start = self._env, 0.0
        if self._keep:
            server = self._kept.get("serve") or self._serve()
            harness.check(server.http("POST", "/reset_prefix_cache"), "vLLM kept its prefix cache")
            (folder / "vllm").write_text(_HAND_OVER)
            (folder / "vllm").chmod(0o700)
            env, start = env | {"ROWMILL_VLLM": str(folder / "vllm"), "KEPT_SOCKET": server.socket}, server.start
        engine = {"engine": "vllm", "model": self._model, "engine_options": self.options}
        run = harness.rowmill(folder, {**job, **engine}, env, prefect=self._prefect)
        return run.steady, start + run.process.seconds

    def peer(self, kind: str, **work: Any) -> tuple[float, float]:
        """The same for one of the kinds in peers/vllm_offline.py."""
        peer = self._kept.get(kind) or self._start_peer(kind)
        began = time.monotonic()
        with peer.connect() as connection, connection.makefile("r") as replies:
            connection.sendall(json.dumps(work | {"last": not self._keep}, default=str).encode() + b"\n")
            steady = float(replies.readline() or peer.fail())
        if self._keep:
            self._kept[kind] = peer
        else:
            while peer.child.running:
                time.sleep(0.02)
        return steady, peer.start + time.monotonic() - began

    def _serve(self) -> "_Process":
        flags = as_flags({"disable_uvicorn_access_log": True} | self.options)
        command = [self._command, "serve", self._model, *flags, "--uds"]
        # Only this mode has /reset_prefix_cache.
        env = self._env | {"VLLM_SERVER_DEV_MODE": "1"}
        self._kept["serve"] = _Process(self, command, env, lambda server: server.http("GET", "/health"))
        return self._kept["serve"]

    def _start_peer(self, kind: str) -> "_Process":
        settings = {"kind": kind, "model": self._model, "options": self.options, "flags": as_flags(self.options)}
        command = [self._python, harness.HERE / "peers" / "vllm_offline.py", json.dumps(settings)]
        return _Process(self, command, self._env, lambda peer: os.path.exists(peer.socket))


class _Process:
    """A command that takes a Unix socket as its last argument, and dies with the benchmark."""

    def __init__(
        self, stack: ExitStack, command: list[Any], env: Mapping[str, str], ready: Callable[["_Process"], bool]
    ) -> None:
        folder, began = private_folder(), time.monotonic()
        self.socket = str(folder / "socket")
        self.child = Child([*map(str, command), self.socket], env, folder)
        stack.callback(self.child.stop)
        while not ready(self):
            if not self.child.running:
                self.fail()
            time.sleep(0.1)
        self.start = time.monotonic() - began

    def connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(self.socket)
        return connection

    def http(self, method: str, path: str) -> bool:
        try:
            with closing(http.client.HTTPConnection("localhost")) as connection:
                connection.sock = self.connect()
                connection.request(method, path)
                reply = connection.getresponse()
                return reply.status == 200 and b"false" not in reply.read()
        except OSError:
            return False

    def fail(self) -> str:
        time.sleep(1)
        sys.exit(f"{self.child.log.read_text(errors='replace')[-6000:]}\nvLLM failed.")


class Answers:
    """Compares each run's texts with the first run's.

    Batches of another make-up round differently, so greedy answers may part ways. Answers in the wrong rows, or to
    other prompts, would differ from their start.
    """

    def __init__(self) -> None:
        self._first: list[str] = []
        self._equal: list[int] = []

    def add(self, texts: list[str]) -> None:
        if not self._first:
            self._first = texts
            return
        pairs = list(zip(self._first, texts, strict=True))
        alike = sum(one[:8] == other[:8] for one, other in pairs)
        harness.check(alike >= len(pairs) / 2, f"only {alike} of {len(pairs)} answers start as in the first run")
        self._equal.append(sum(one == other for one, other in pairs))

    def describe(self) -> str:
        return f"In later runs, at least {min(self._equal):,} of {len(self._first):,} answers equal the first run's."


def compare_on_workload(arguments: argparse.Namespace, peer: str, chunk: int, **shape: Any) -> None:
    """Rowmill beside one blocking `generate()` for each `chunk` lines of a `rowmill workload`."""
    shape |= {name: getattr(arguments, name) for name in ("model", "requests", "input_length", "output_length")}
    context = arguments.input_length + shape.get("max_output_length", arguments.output_length)
    with harness.workspace(arguments.prefect) as workspace, Engines(arguments, max_model_len=context) as engines:
        engines.print_setting()
        file, answers = workspace / "workload.jsonl", Answers()
        harness.run([harness.ROWMILL, "workload", *as_flags(shape), "--temperature", 0, "--output", file])
        lengths = [line["output_length"] for line in harness.read_lines(file)]

        def sample(seconds: tuple[float, float], replies: list[dict[str, Any]]) -> harness.Sample:
            counts = [(reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) for reply in replies]
            harness.check(counts == [(arguments.input_length, n) for n in lengths], "the token counts are wrong")
            answers.add([reply["choices"][0]["text"] for reply in replies])
            return harness.timed(*seconds, sum(lengths), "output tokens")

        def ours(folder: Path) -> harness.Sample:
            job = {"input": file, "output": folder / "out.jsonl", "mode": "raw", "body_column": "body"}
            seconds = engines.rowmill(folder, job | {"checks": harness.usual_checks("source_index")})
            return sample(seconds, [row["output"] for row in harness.read_lines(folder / "out.jsonl")])

        def theirs(folder: Path) -> harness.Sample:
            seconds = engines.peer("generate", input=file, output=folder / "out.jsonl", chunk=chunk)
            return sample(seconds, list(harness.read_lines(folder / "out.jsonl")))

        results = harness.alternate({"Rowmill": ours, peer: theirs}, arguments.rounds)
        out = f"{min(lengths)} to {max(lengths)} out, {sum(lengths):,} in all" if len(set(lengths)) > 1 else ""
        title = f"{len(lengths):,} requests, {arguments.input_length:,} tokens in, {out or f'{lengths[0]} out'}."
        harness.print_table(f"{title} {engines.describe()} {answers.describe()}", results, harness.GAINS)
