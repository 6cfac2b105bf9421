"""Real vLLM on the CPU, as `scripts/install-service vllm` sets it up."""

import os

from support.processes import SERVICES

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXECUTABLE = os.environ.get("ROWMILL_TEST_VLLM") or str(SERVICES / "vllm" / "bin" / "vllm")
ENV = {
    "ROWMILL_VLLM": EXECUTABLE,
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "2",
}
# Other tests run meanwhile, and threads that wait for each other on busy cores are far slower than one.
TEST_ENV = ENV | {"OMP_NUM_THREADS": "1"}
# On a CPU without bfloat16 instructions, that type is several times slower.
OPTIONS = {"enforce_eager": True, "max_model_len": 1024, "dtype": "float32"}
