"""The last part of `make test-gpu`: those of the tests on real vLLM for which this machine has everything already."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from rowmill.engines.vllm.server import find_vllm
from support.models import CHAT, SCORER, SENTENCES, SPEECH, VISION

ROOT = Path(__file__).parents[2]

# A file of tests/services, an expression for pytest's -k, and the models, packages and commands that those tests need.
NEEDS = [
    ("test_vllm.py", "test_", [CHAT, SENTENCES, "prefect"]),
    ("test_vllm_batch.py", "not on_ogx", [CHAT, "prefect"]),
    ("test_vllm_models.py", "classifies", [SENTENCES, "prefect"]),
    ("test_vllm_models.py", "embed_as", [SENTENCES]),
    ("test_vllm_models.py", "names_colours", [VISION]),
    ("test_vllm_models.py", "tool_call", [CHAT]),
    ("test_vllm_pairs_and_audio.py", "score_as", [SCORER, "av"]),
    ("test_vllm_pairs_and_audio.py", "transcribe", [SPEECH, "av", "espeak-ng"]),
]


def is_here(need):
    if "/" in need:
        return isinstance(try_to_load_from_cache(need, "model.safetensors"), str)
    return bool(find_spec(need) or shutil.which(need))


def main(pytest_options):
    """Returns the exit code."""
    vllm = shutil.which(os.environ.get("ROWMILL_TEST_VLLM") or find_vllm() or "vllm")
    if not vllm:
        print("The tests on real vLLM are left out: there is no vllm command. ROWMILL_VLLM can name one.")
        return 0
    files, expressions = {}, []
    for file, expression, needs in NEEDS:
        if missing := [need for need in needs if not is_here(need)]:
            print(f"Left out for lack of {', '.join(missing)}: {file} -k '{expression}'", flush=True)
        else:
            files[f"tests/services/{file}"] = None
            expressions.append(f"({file} and {expression})")
    if not files:
        return 0
    command = [sys.executable, "-P", "-m", "pytest", "-m", "services", *files, "-k", " or ".join(expressions)]
    env = os.environ | {"ROWMILL_TEST_VLLM": os.path.abspath(vllm), "HF_HUB_OFFLINE": "1"}
    return subprocess.run([*command, *pytest_options], cwd=ROOT, env=env).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
