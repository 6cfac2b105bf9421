"""The sizes that vLLM starts with where the job names none. They are in no key."""

import os
import re
import subprocess
from typing import Any

from rowmill.job.settings import CHOOSE, EngineSettings

# With these, vLLM's own choice has reasons that Rowmill cannot see. A flag would override a `config` file.
_DECIDE_THE_BATCH = {"max_num_batched_tokens", "performance_mode", "enable_expert_parallel", "config"}
_LARGE_GPU_MIB = 70 * 1024
_BLAMES_THE_BATCH = re.compile(
    r"max_num_batched_tokens|performance.mode|KV cache|out of memory|No available memory|not enough GPU memory"
)


def offline_batch_size(options: dict[str, Any]) -> dict[str, Any]:
    """The options that give `vllm serve`, which is tuned for latency, the batches of vLLM's `LLM` class. Blocks."""
    if not _DECIDE_THE_BATCH.isdisjoint(options):
        return {}
    if gpus := _nvidia_gpus():
        are_large = all(mib >= _LARGE_GPU_MIB and "a100" not in name.lower() for name, mib in gpus)
        return {"max_num_batched_tokens": 16_384 if are_large else 8192}
    # This doubles the server's sizes, which on a CPU gives exactly those of the class.
    return {"performance_mode": "throughput"}


def may_blame_batch_size(cause: str) -> bool:
    """Whether a vLLM that did not start for this cause might start with its own batch size."""
    return bool(_BLAMES_THE_BATCH.search(cause))


def fitted_context(settings: EngineSettings) -> dict[str, Any]:
    """With -1, vLLM takes the model's own context, or as much of it as the KV cache holds.

    Only where a shorter context fails a row, and cannot change an answer: a text that is cut to fit would depend on the
    GPU's memory, and so would the answer to a raw request without `max_tokens`.
    """
    options = settings.given_options
    extra = options.get("extra_body") or {}
    fills_the_context = "truncate_prompt_tokens" in extra or extra.get("max_tokens", 0) is None
    is_safe = settings.requests.kind in ("generate", CHOOSE) and not fills_the_context
    return {"max_model_len": -1} if is_safe and {"max_model_len", "config"}.isdisjoint(options) else {}


def _nvidia_gpus() -> list[tuple[str, int]]:
    """Each one's name, and its memory in MiB: 0 where it does not say."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return []
    command = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    lines = (line.rpartition(", ") for line in listed.splitlines())
    return [(name, int(mib) if mib.isdigit() else 0) for name, _, mib in lines]
