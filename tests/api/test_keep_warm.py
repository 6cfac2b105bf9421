"""`keep_warm`, against a stand-in that counts its starts. Real vLLM is in tests/services."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import rowmill
from support.fake_vllm import FakeVllm
from support.processes import wait_for
from support.rows import reviews
from support.slotted_vllm import model_folder


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    fake = FakeVllm(tmp_path / "fake")
    monkeypatch.setenv("ROWMILL_VLLM", fake.env["ROWMILL_VLLM"])
    return fake


@pytest.fixture
def ask(vllm, tmp_path):
    usual = {"input": reviews(8), "model": model_folder(tmp_path / "model"), "store": tmp_path / "store"}
    return lambda prompt, **fields: rowmill.run(prompt=prompt, **usual | fields).to_list()[0]["output"]


def test_one_vllm_serves_other_prompts_sampling_and_schemas_until_it_is_released(ask, vllm):
    assert ask("A {{ text }}", keep_warm=True, limit=5) == "echo A review 0"
    assert ask("B {{ text }}", keep_warm=True, max_tokens=2) == "echo B"
    ask("C {{ text }}", output_schema={"type": "string"}, max_failed_fraction=1)
    ask("A {{ text }}")
    assert (len(vllm.starts), len(vllm.living()), len(vllm.bodies)) == (1, 2, 24)
    rowmill.release()
    wait_for(lambda: not vllm.living(), 30)


def test_calls_that_overlap_take_turns_on_one_vllm(ask, vllm):
    with ThreadPoolExecutor() as threads:
        said = list(threads.map(lambda word: ask(word + " {{ text }}", keep_warm=True), "ABC"))
    assert (said, len(vllm.starts)) == (["echo A review 0", "echo B review 0", "echo C review 0"], 1)


def test_one_that_is_released_while_in_use_stops_with_its_call(ask, vllm, monkeypatch):
    monkeypatch.setenv("FAKE_VLLM_DELAY", "0.2")
    with ThreadPoolExecutor() as threads:
        call = threads.submit(ask, "{{ text }}", keep_warm=True, concurrency=1)
        wait_for(lambda: vllm.starts, 30)
        rowmill.release()
    assert call.result() == "echo review 0"
    wait_for(lambda: not vllm.living(), 30)


def test_without_it_none_is_left(ask, vllm):
    ask("{{ text }}")
    assert len(vllm.starts) == 1
    wait_for(lambda: not vllm.living(), 30)


def test_other_options_or_changed_weights_get_a_new_vllm_after_the_old_one_has_gone(ask, vllm, tmp_path):
    ask("A {{ text }}", keep_warm=True)
    ask("B {{ text }}", keep_warm=True, engine_options={"max_num_seqs": 4})
    (tmp_path / "model" / "model.safetensors").write_text("retrained")
    ask("B {{ text }}", keep_warm=True, engine_options={"max_num_seqs": 4})
    assert len(vllm.starts) == 3
    wait_for(lambda: vllm.living() == vllm.starts[-1]["pids"], 30)


def test_a_job_for_a_server_or_with_stored_answers_leaves_it_alone(ask, vllm, server):
    ask("{{ text }}", engine_options={"dtype": "float32"})
    ask("{{ text }}", keep_warm=True)
    ask("{{ text }}", engine_options={"dtype": "float32"})
    ask("{{ text }}", url=server.url, model="m")
    ask("Again {{ text }}")
    assert len(vllm.starts) == 2


def test_one_that_died_meanwhile_is_replaced(ask, vllm):
    ask("A {{ text }}", keep_warm=True)
    os.kill(vllm.starts[0]["pids"][0], signal.SIGKILL)
    wait_for(lambda: not vllm.living(), 30)
    assert (ask("B {{ text }}", keep_warm=True), len(vllm.starts)) == ("echo B review 0", 2)


def test_it_outlasts_a_run_that_fails(ask, vllm):
    with pytest.raises(rowmill.OutputRejected):
        ask("{{ text }}", keep_warm=True, output_schema={"type": "integer"})
    assert (ask("{{ text }}", keep_warm=True), len(vllm.starts)) == ("echo review 0", 1)
