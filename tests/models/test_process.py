"""Running a model leaves the caller's process as it was."""

import asyncio
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import utils as hub

from rowmill.errors import BadJob
from support.models import ask, engine_for, request

NEW_PROCESS = """
import os, sys, warnings
from support.models import ask, engine_for

generator, encoder, sentence_model = sys.argv[1:]
before = dict(os.environ), list(warnings.filters)
engine_for(generator)
assert "torch" not in sys.modules and "transformers" not in sys.modules
results = ask(generator, [{"prompt": "Hi"}, {"prompt": "a " * 9000}], sampling={"max_tokens": 2})
results += ask(encoder, [{"text": "Hi"}], mode="embed")
assert "sentence_transformers" not in sys.modules
results += ask(sentence_model, [{"text": "Hi"}], mode="embed")
assert dict(os.environ) == before[0], os.environ.items() ^ before[0].items()
assert warnings.filters == before[1], set(warnings.filters) ^ set(before[1])
print(*(type(result).__name__ for result in results))
"""


def test_the_libraries_are_imported_when_needed_print_nothing_and_leave_no_setting(tiny, encoder, sentence_model):
    # Importing the libraries has set most of these in this process.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "KMP_", "TORCH"))}
    command = [sys.executable, "-c", NEW_PROCESS, tiny, encoder, sentence_model]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=inherited, capture_output=True, text=True)
    assert (done.stderr, done.stdout) == ("", "Reply RowError Reply Reply\n")


def settings_of_the_libraries():
    loggers = [logging.getLogger(name) for name in (None, "transformers", "huggingface_hub", "sentence_transformers")]
    with ThreadPoolExecutor(1) as new_thread:
        threads = torch.get_num_threads(), new_thread.submit(torch.get_num_threads).result()
    return {
        "logging": [(list(logger.handlers), logger.propagate, logger.level) for logger in loggers],
        "progress bars": (transformers.logging.is_progress_bar_enabled(), hub.are_progress_bars_disabled()),
        "threads": threads,
        "random state": torch.get_rng_state().tolist(),
    }


@pytest.fixture
def other_threads():
    return {"threads": torch.get_num_threads() + 1}


def test_runs_that_overlap_leave_the_libraries_settings_as_they_were(tiny, sentence_model, other_threads):
    async def run():
        sampling = {"max_tokens": 2, "temperature": 1.0}
        first = await engine_for(tiny, sampling=sampling, engine_options=other_threads).__aenter__()
        async with engine_for(sentence_model, mode="embed", engine_options=other_threads) as second:
            await first.infer(request({"prompt": "Hi"}))
            await first.__aexit__()
            await second.infer(request({"text": "Hi"}))

    before = settings_of_the_libraries()
    asyncio.run(run())
    assert settings_of_the_libraries() == before


def test_a_refused_model_leaves_them_as_they_were_too(encoder, other_threads):
    with hub.disable_progress_bars():
        before = settings_of_the_libraries()
        with pytest.raises(BadJob, match="was not trained"):
            ask(encoder, [], mode="classify", engine_options=other_threads)
        assert settings_of_the_libraries() == before


def test_the_model_runs_on_as_many_threads_as_the_job_says(tiny, before_each_pass, other_threads):
    seen = []
    before_each_pass(lambda ids: seen.append(torch.get_num_threads()))
    ask(tiny, [{"prompt": "Hi"}], sampling={"max_tokens": 1}, engine_options=other_threads)
    assert seen == [other_threads["threads"]]
