"""The managed engine's supervision, against a stand-in that can be made to die. Real vLLM is in tests/services."""

import asyncio
import os
import stat
from pathlib import Path

import pytest

from rowmill import BadJob, RowmillError
from rowmill.engines.http import HttpClient
from rowmill.errors import RetryLater
from support.fake_vllm import FakeVllm
from support.processes import start_rowmill, wait_for
from support.rows import reviews, write_rows


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    fake = FakeVllm(tmp_path / "fake")
    monkeypatch.setenv("ROWMILL_VLLM", fake.env["ROWMILL_VLLM"])
    yield fake
    wait_for(lambda: not fake.living(), 30, "every vLLM process to end")


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


@pytest.fixture
def managed(run, vllm, model):
    return lambda rows=None, **fields: run(rows, **{"url": None, "model": model} | fields)


def test_options_pass_through_and_a_stored_rerun_starts_nothing(managed, vllm, model, monkeypatch):
    monkeypatch.delenv("VLLM_NO_USAGE_STATS")
    options = {"tensor_parallel_size": 2, "enable_prefix_caching": False, "hf_overrides": {"a": 1}}
    options |= {"lora_modules": [f"tuned={model}"], "hf_token": "hf_secret_value"}
    assert managed(engine_options=options)["model"]["engine"] == "vllm"
    managed(engine_options=options | {"tensor_parallel_size": 4})
    (start,) = vllm.starts
    line = " ".join(start["argv"])
    for flag in ("--tensor-parallel-size 2", "--no-enable-prefix-caching", '--hf-overrides {"a": 1}', "--enable-lora"):
        assert flag in line
    assert ("hf_secret_value" in line, start["env"]["HF_TOKEN"]) == (False, "hf_secret_value")
    assert start["env"]["VLLM_NO_USAGE_STATS"] == "1"
    assert {body["model"] for body in vllm.bodies} == {"tuned"}


def test_a_local_model_and_an_adapter_are_known_by_their_content(managed, model, tmp_path):
    adapter = tmp_path / "adapter.safetensors"
    adapter.write_text("one")
    options = {"lora_modules": f"tuned={adapter}"}
    managed(engine_options=options)
    moved = model.rename(tmp_path / "moved")
    assert managed(model=moved, engine_options=options)["rows"]["inferred"] == 0
    for changed in (moved / "model.safetensors", adapter):
        changed.write_text("two")
        assert managed(model=moved, engine_options=options)["rows"]["inferred"] == 20


def test_a_hub_models_commit_is_pinned_until_fresh_moves_it(managed, vllm, monkeypatch):
    hub = {"commit": "aaa", "chat_template": True}
    monkeypatch.setattr("rowmill.engines.weights.look_up", lambda name, revision: hub)
    managed(model="someone/model")
    hub["commit"] = "bbb"
    assert managed(reviews(21), model="someone/model")["rows"]["inferred"] == 1
    assert managed(model="someone/model", fresh=True)["model"]["revision"] == "bbb"
    assert [start["argv"][start["argv"].index("--revision") + 1] for start in vllm.starts] == ["aaa", "aaa", "bbb"]


def test_the_cause_from_its_log_is_shown_when_it_will_not_start(managed):
    with pytest.raises(RowmillError, match=r"did not start(.|\n)*No available memory") as raised:
        managed(engine_options={"quantization": "awq"})
    assert "See root cause" not in str(raised.value)


def test_a_missing_vllm_names_the_extra(managed, monkeypatch):
    monkeypatch.setattr("rowmill.engines.vllm.server.find_vllm", lambda: None)
    with pytest.raises(BadJob, match=r"\[vllm\]"):
        managed(engine="vllm")


@pytest.mark.parametrize("fault", ["ONCE", "HANG"])
def test_a_crash_or_a_freeze_costs_a_restart_and_no_row(managed, vllm, fault):
    manifest = managed([*reviews(30), {"text": f"review 2 {fault}"}], request_timeout=3)
    assert (manifest["rows"]["inferred"], len(vllm.starts)) == (31, 2)


def test_a_row_that_kills_it_every_time_is_found_and_fails_alone(managed, run, vllm):
    rows = [*reviews(200), {"text": "review 11 POISON"}]
    assert managed(rows)["rows"]["failed"] == 1
    assert "illegal memory access" in run.rows[-1]["output_error"]
    assert len(vllm.starts) == 5


def test_a_request_on_a_client_that_a_restart_has_closed_is_only_retried(server):
    async def too_late():
        async with HttpClient([server.url]) as client:
            pass
        await client.send("/health")

    with pytest.raises(RetryLater):
        asyncio.run(too_late())


def test_restarts_are_bounded(managed, vllm):
    with pytest.raises(RowmillError, match="vLLM died 2 times"):
        managed([{"text": "POISON"}], engine_options={"max_restarts": 1})
    assert len(vllm.starts) == 2


def test_its_socket_is_private_and_it_dies_with_a_killed_run(vllm, model, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", reviews(20))
    args = ["run", "--input", source, "--input-column", "text", "--model", model, "--no-prefect"]
    with start_rowmill(*args, env={"FAKE_VLLM_DELAY": "600"}) as process:
        wait_for(lambda: vllm.bodies)
        argv = vllm.starts[0]["argv"]
        folder = Path(argv[argv.index("--uds") + 1]).parent
        assert (stat.S_IMODE(folder.stat().st_mode), folder.stat().st_uid) == (0o700, os.getuid())
        assert len(vllm.living()) == 2
        process.kill()
    wait_for(lambda: not vllm.living() and not folder.exists(), 30)
